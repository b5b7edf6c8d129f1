"""Whom each end refuses."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import grpc
import pytest

from fedgen.errors import FedgenError
from fedgen.federation.kits import add_sites, revoke_sites
from fedgen.federation.kits.certificates import issue_site, pem
from fedgen.federation.kits.credentials import read_identity
from fedgen.federation.transport import Code, Connection, Hub, Outcome, Task
from fedgen.federation.transport.auth import CALLS_PER_SITE
from fedgen.federation.transport.stubs import hub_pb2 as pb
from tests.federation.test_transport_support import MB, TASK, Federation, announce, open_upload, until


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path / "ours")


def handlers(methods):
    kinds = {"Upload": "stream_unary", "Fetch": "unary_stream"}
    return {
        name: getattr(grpc, f"{kinds.get(name, 'unary_unary')}_rpc_method_handler")(
            lambda request, context, method=method: method(None, request, context),
            response_serializer=lambda reply: reply.SerializeToString(),
        )
        for name, method in methods.items()
    }


@contextmanager
def impostor(federation, **methods):
    """A server with the right certificate that answers as it likes."""
    own, server = federation.server.credentials.own, grpc.server(ThreadPoolExecutor(2))
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("fedgen.v1.Hub", handlers(methods))]
    )
    credentials = grpc.ssl_server_credentials([(own.key_pem(), pem(own.certificate))])
    server.add_secure_port(f"127.0.0.1:{federation.port}", credentials)
    server.start()
    try:
        yield
    finally:
        server.stop(0).wait()


def test_only_a_listed_certificate_is_served(federation, tmp_path):
    identities = {
        "none": None,
        "another federation's": Federation(tmp_path / "theirs").kit().credentials.own,
        "the server's": federation.server.credentials.own,
        "unlisted": issue_site(read_identity(federation.folder / "authority", "ca"), "a"),
    }
    with federation.hub() as hub:
        for kind, identity in identities.items():
            with federation.stub(identity) as stub, pytest.raises(grpc.RpcError) as caught:
                stub.Poll(pb.PollRequest(), timeout=20)
            assert caught.value.code().name == ("PERMISSION_DENIED" if kind == "unlisted" else "UNAVAILABLE")
        assert set(map(hub.tasks.stage, "ab")) == {"absent"}
        assert federation.site().poll() == TASK


def test_revoking_and_adding_act_on_a_running_server(federation):
    file = federation.file(10)
    with federation.hub() as hub, federation.site() as old:
        hub.downloads.offer("model", file)
        assert old.poll() == TASK
        revoke_sites(federation.folder, ["a"])
        add_sites(federation.folder, ["a", "c"])
        for call in (
            old.poll,
            old.peek,
            lambda: old.upload(TASK.id, file),
            lambda: old.answer(TASK.id, Code.FAILED),
            lambda: old.fetch("model", file.with_name("copy"), 10),
        ):
            with pytest.raises(FedgenError, match="refuses the certificate of the site 'a'"):
                call()
        hub.tasks.post("c", TASK)
        assert [federation.site(name).poll() for name in "abc"] == [TASK] * 3


def test_revoking_ends_an_upload_under_way(federation):
    with (
        federation.hub() as hub,
        federation.raw() as stub,
        open_upload(stub, announce(b"12"), pb.Piece(data=b"1")) as (call, send),
    ):
        until(lambda: sum(federation.spooled()) == 1)
        revoke_sites(federation.folder, ["a"])
        send(pb.Piece(data=b"2"))
        assert call.exception(20).code() == grpc.StatusCode.PERMISSION_DENIED
        assert (hub.tasks.take(0), federation.spooled()) == ([], [1])


def test_a_damaged_list_admits_nobody_and_revokes_nobody(federation):
    allow_list = federation.server.folder / "sites.json"
    with federation.hub(), federation.site(patience=0) as site:
        good = allow_list.read_bytes()
        allow_list.write_bytes(good[:20])
        with pytest.raises(FedgenError, match="No server answered"):
            site.poll()
        allow_list.write_bytes(good)
        assert site.poll() == TASK


def test_a_wrong_server_is_told_from_an_absent_one(tmp_path, capfd):
    ours, theirs = Federation(tmp_path / "ours", ["localhost"]), Federation(tmp_path / "theirs")
    kit = ours.kit("localhost")
    for server, client, fault in (
        (theirs.server, kit, "does not belong to this kit's federation"),
        (ours.server, replace(kit, host="hub.example"), "has no certificate for the name hub.example"),
        (replace(ours.server, credentials=kit.credentials), kit, "not a server's"),
    ):
        with Hub(server, ours.uploads, max_upload=1) as hub, pytest.raises(FedgenError, match=fault):
            Connection(client, address=hub.address, patience=20).poll()
    assert capfd.readouterr().err == ""


def test_a_server_without_tls_is_named(federation):
    def serve():
        for _ in range(2):
            with listener.accept()[0] as caller:
                caller.recv(MB)
                caller.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", federation.port)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        with pytest.raises(FedgenError, match="is not a fedgen server"):
            federation.site().poll()


def test_a_site_cannot_touch_anothers_task_or_upload(federation):
    with federation.hub() as hub, federation.raw("a") as a, federation.raw("b") as b:
        hub.tasks.post("a", Task("only-a", b""))
        a.Upload(iter([announce(b"12", task="only-a"), pb.Piece(data=b"1")]))
        rest = [announce(b"12", task="only-a", offset=1), pb.Piece(data=b"2")]
        assert b.Upload(iter(rest)).status == pb.Receipt.NOT_WANTED
        b.Decline(pb.Refusal(task="only-a"))
        assert b.Poll(pb.PollRequest()).task.id == TASK.id
        hub.tasks.post("b", Task("only-a", b""))
        assert b.Upload(iter(rest)) == pb.Receipt(status=pb.Receipt.INCOMPLETE, offset=0)
        assert (hub.tasks.take(0), federation.spooled()) == ([], [1, 0])


def test_one_site_holds_only_a_few_calls_open(federation):
    never, method = threading.Event(), "/fedgen.v1.Hub/Poll"
    own, authority = federation.kit().credentials.own, federation.server.credentials.authority
    credentials = grpc.ssl_channel_credentials(pem(authority), own.key_pem(), pem(own.certificate))
    with federation.hub() as hub, ExitStack() as stack:
        calls, options = [], [("grpc.use_local_subchannel_pool", 1)]
        for _ in range(4):
            channel = stack.enter_context(
                grpc.secure_channel(hub.address.replace("127.0.0.1", "localhost"), credentials, options)
            )
            calls += [channel.stream_unary(method).future(iter(never.wait, True)) for _ in range(10)]
        stack.callback(never.set)
        until(lambda: sum(not call.done() for call in calls) <= CALLS_PER_SITE)
        assert federation.site("b", patience=0).poll() == federation.site("a").poll() == TASK


@pytest.mark.parametrize(
    "reply",
    [
        pb.PollReply(task=pb.Task(id="../SECRET")),
        pb.PollReply(task=pb.Task(id="job", body=bytes(8 * MB + 1))),
        pb.PollReply(task=pb.Task(id="job", body=bytes(9 * MB))),
        pb.PollReply(outcome=len(Outcome) + 1),
        None,
    ],
    ids=["id", "body", "message", "outcome", "status"],
)
def test_a_reply_outside_the_protocol_is_refused_and_not_shown(federation, reply):
    def poll(self, request, context):
        return reply or context.abort(grpc.StatusCode.INVALID_ARGUMENT, "SECRET")

    with impostor(federation, Poll=poll), pytest.raises(FedgenError, match="does not follow") as caught:
        federation.site().poll()
    assert "SECRET" not in str(caught.value)


def test_a_download_longer_than_described_is_refused(federation):
    target = federation.folder / "models" / "model"
    methods = {
        "Describe": lambda *_: pb.FileFacts(offered=True, size=5),
        "Fetch": lambda *_: iter([pb.Chunk(data=b"1234")] * 2),
    }
    with impostor(federation, **methods), pytest.raises(FedgenError, match="does not follow"):
        federation.site().fetch("model", target, 5)
    assert not list(target.parent.iterdir())
