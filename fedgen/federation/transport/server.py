"""The server's end: the RPCs of `fedgen.v1.Hub`, each behind authentication."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import grpc

from fedgen.config.data import MAX_SITES
from fedgen.errors import FedgenError
from fedgen.federation.kits import ServerKit
from fedgen.federation.kits.addresses import ip_address, is_loopback, join, split
from fedgen.federation.kits.certificates import pem
from fedgen.federation.transport.auth import CALLS_PER_SITE, Authenticator, Call
from fedgen.federation.transport.downloads import Downloads
from fedgen.federation.transport.protocol import (
    CHUNK,
    CODES,
    SERVICE,
    Code,
    Task,
    grpc_options,
)
from fedgen.federation.transport.stubs import hub_pb2 as pb
from fedgen.federation.transport.tasks import TaskTable
from fedgen.federation.transport.uploads import UploadStore

_GRACE_SECONDS = 3.0
_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_concurrent_streams", 2 * CALLS_PER_SITE),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 60_000),
    ("grpc.http2.max_ping_strikes", 0),
    # A fixed window bounds what each upload holds in memory; gRPC's own grows when the server is busy.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2 * 2**20),
]


def listen_address(kit: ServerKit, bind: str | None) -> tuple[str, int]:
    if bind is not None:
        host, port = split(bind, kit.port)
    else:
        host = kit.hosts[0] if all(map(is_loopback, kit.hosts)) else "::"
        port = kit.port
    # `localhost` is two addresses, and gRPC would be content with whichever another server left free.
    return "127.0.0.1" if is_loopback(host) and not ip_address(host) else host, port


class Hub:
    """Listens while open, and opens once. Its `tasks` and `downloads` are thread-safe.

    They also work before it opens: post first, and a site that waited out a restart finds its task.
    """

    def __init__(self, kit: ServerKit, uploads: Path, *, bind: str | None = None, max_upload: int) -> None:
        self._kit = kit
        self._auth = Authenticator(kit)
        self.tasks = TaskTable()
        self.downloads = Downloads()
        self._uploads = UploadStore(uploads, self.tasks, max_upload)
        self._host, self._port = listen_address(kit, bind)
        self._open = ExitStack()

    @property
    def address(self) -> str:
        """Where it listens. Port 0 in `bind` becomes a free port on opening."""
        return join(self._host, self._port)

    def __enter__(self) -> Self:
        own = self._kit.credentials.own
        authority = self._kit.credentials.authority
        credentials = grpc.ssl_server_credentials(
            [(own.key_pem(), pem(own.certificate))], pem(authority), require_client_auth=True
        )
        with ExitStack() as opening:
            # Threads start only as they are needed, and the authenticator bounds each site's share.
            threads = opening.enter_context(ThreadPoolExecutor(MAX_SITES * CALLS_PER_SITE, "fedgen-hub"))
            handler = self._service()
            server = grpc.server(threads, [handler], options=[*grpc_options(CHUNK), *_OPTIONS])
            try:
                self._port = server.add_secure_port(self.address, credentials)
            except RuntimeError:
                raise FedgenError(
                    f"Cannot listen on {self.address}: the port is in use or not allowed, or the address "
                    "is not this machine's; stop the other server, or choose another address with --bind."
                ) from None
            opening.callback(self._stop, server)
            server.start()
            self._open = opening.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()
        for site in self.tasks.settled():
            with suppress(OSError):
                self._uploads.discard(site)

    def _stop(self, server: grpc.Server) -> None:
        """Replies on their way get time to arrive. Transfers do not, as they can resume."""
        stopped = server.stop(_GRACE_SECONDS)
        self.tasks.close()
        self._auth.cancel_transfers()
        stopped.wait()

    def _service(self) -> grpc.GenericRpcHandler:
        behaviours: dict[str, Callable[[Call, Any], Any]] = {
            "Poll": partial(_poll, self.tasks),
            "Decline": partial(_decline, self.tasks),
            "Upload": self._uploads.receive,
            "Describe": self.downloads.describe,
            "Fetch": self.downloads.fetch,
            "Confirm": self.downloads.confirm,
        }
        handlers = {
            name: _guarded(name, behaviour, self._auth, self.tasks) for name, behaviour in behaviours.items()
        }
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


def _guarded(
    name: str, behaviour: Callable[[Call, Any], Any], auth: Authenticator, tasks: TaskTable
) -> grpc.RpcMethodHandler:
    method = SERVICE.methods_by_name[name]

    def replies(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        with auth.admit(name, context) as call:
            tasks.greet(call.site)
            request = requests if name == "Upload" else next(requests, None)
            if request is None:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "")
            call.check()
            reply = behaviour(call, request)
            yield from reply if name == "Fetch" else [reply]

    return grpc.stream_stream_rpc_method_handler(
        replies, getattr(pb, method.input_type.name).FromString, lambda reply: reply.SerializeToString()
    )


def _poll(tasks: TaskTable, call: Call, request: pb.PollRequest) -> pb.PollReply:
    found = tasks.next(call.site, wait=not request.peek)
    call.check()
    if found is None:
        return pb.PollReply()
    if not request.peek and call.context.is_active():
        tasks.delivered(call.site, found)
    if isinstance(found, Task):
        return pb.PollReply(task=pb.Task(id=found.id, body=found.body))
    return pb.PollReply(outcome=f"OUTCOME_{found.name}")


def _decline(tasks: TaskTable, call: Call, refusal: pb.Refusal) -> pb.Empty:
    tasks.decline(call.site, refusal.task, CODES.get(refusal.code, Code.FAILED))
    return pb.Empty()
