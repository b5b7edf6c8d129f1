"""What the ports of a test's own processes say to a client that has no token. It reads /proc."""

import http.client
from contextlib import closing, suppress
from pathlib import Path

import grpc

PATIENCE = 60
LISTENING = "0A"
# A harmless call to each of Ray's servers: its head, a node, a node's objects, a worker and an agent.
CALLS = (
    "InternalKVGcsService/InternalKVExists",
    "NodeManagerService/GetSystemConfig",
    "ObjectManagerService/FreeObjects",
    "CoreWorkerService/NumPendingTasks",
    "ReporterService/GetProfilingStats",
)


def sockets(pids):
    """The local address, as /proc spells it, the port and the state of these processes' TCP sockets."""
    links = set()
    for pid in pids:
        with suppress(OSError):
            for descriptor in list(Path(f"/proc/{pid}/fd").iterdir()):
                with suppress(OSError):
                    links.add(str(descriptor.readlink()))
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()]
    own = [(*row[1].split(":"), row[3]) for row in rows if f"socket:[{row[9]}]" in links]
    return {(address, int(port, 16), state) for address, port, state in own}


def listening_ports(pids):
    return {port for _, port, state in sockets(pids) if state == LISTENING}


def demands_a_token(port):
    """None if nothing answers, as when the server is stopping."""
    with (
        closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection,
        suppress(OSError, http.client.HTTPException),
    ):
        connection.request("GET", "/")
        return connection.getresponse().status == http.HTTPStatus.UNAUTHORIZED
    with grpc.insecure_channel(f"127.0.0.1:{port}", options=[("grpc.enable_http_proxy", 0)]) as channel:
        codes = {_code(channel, call) for call in CALLS}
    if codes & {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED}:
        return None
    return codes - {grpc.StatusCode.UNIMPLEMENTED} == {grpc.StatusCode.UNAUTHENTICATED}


def _code(channel, call):
    try:
        channel.unary_unary(f"/ray.rpc.{call}")(b"", timeout=PATIENCE)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK
