"""The conversation between a site and the server."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedgen.errors import FedgenError
from fedgen.federation.transport import Answer, Code, Hub, Outcome, Task
from fedgen.federation.transport.server import listen_address
from fedgen.federation.transport.stubs import hub_pb2 as pb
from fedgen.progress import Notice, Step
from tests.federation.relay import free_port
from tests.federation.test_transport_support import MB, TASK, Federation, until


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path)


def test_a_site_passes_through_every_stage(federation):
    file, events, task = federation.file(MB + 1), [], Task("big", bytes(8 * MB))
    with Hub(federation.server, federation.uploads, max_upload=MB + 1) as hub:
        site = federation.site(progress=events.append)
        assert hub.tasks.stage("a") == hub.tasks.stage("b") == "absent"
        hub.tasks.post("a", task)
        assert (site.peek(), hub.tasks.stage("a")) == (task, "connected")
        assert (site.poll(), hub.tasks.stage("a")) == (task, "working")
        site.upload("big", file)
        site.upload("big", file)
        assert hub.tasks.stage("a") == "uploaded"
        (answer,) = hub.tasks.take(0)
        assert (answer.site, answer.task) == ("a", "big")
        assert answer.content.read_bytes() == file.read_bytes()
        assert events[-1] == Step("Uploading", MB + 1, MB + 1)
        start = time.monotonic()
        assert site.poll() is None and time.monotonic() - start > 0.9
        hub.tasks.post("a", Outcome.STORED)
        assert (site.peek(), hub.tasks.stage("a")) == (Outcome.STORED, "uploaded")
        assert (site.poll(), hub.tasks.stage("a")) == (Outcome.STORED, "told")
        hub.tasks.post("a", TASK)
        assert (site.poll(), hub.tasks.take(0)) == (TASK, [])


def test_a_code_arrives_once_and_leaves_the_task_in_place(federation):
    with federation.hub() as hub, federation.site() as site, federation.raw() as stub:
        for code in Code:
            site.answer(TASK.id, Code.UNIT)
            site.answer(TASK.id, code)
            assert hub.tasks.take(0) == [Answer("a", TASK.id, code)]
        site.answer("another-job", Code.UNIT)
        assert (hub.tasks.take(0), site.poll()) == ([], TASK)
        stub.Decline(pb.Refusal(task=TASK.id, code=99))
        assert hub.tasks.take(0)[0].content is Code.FAILED


def test_closing_straight_after_told_does_not_cut_the_reply_off(federation):
    with ThreadPoolExecutor(1) as pool:
        for outcome in list(Outcome) * 3:
            with federation.site(patience=0) as site:
                with federation.hub() as hub:
                    hub.tasks.post("a", outcome)
                    reply = pool.submit(site.poll)
                    while hub.tasks.stage("a") != "told" and not reply.done():
                        time.sleep(0)
                assert reply.result() is outcome


def test_a_site_may_start_first_and_hears_of_the_outage_once(federation):
    events = []
    with ThreadPoolExecutor(1) as pool, federation.site(progress=events.append) as site:
        reply = pool.submit(site.poll)
        until(lambda: events)
        time.sleep(0.4)
        with federation.hub():
            assert reply.result() == TASK
        with federation.hub():
            assert site.poll() == TASK
    assert events == [Notice(f"The server at localhost:{federation.port} does not answer; trying again.")]


def test_patience_ends(federation):
    start = time.monotonic()
    with pytest.raises(FedgenError, match=f"No server answered at localhost:{federation.port} for"):
        federation.site(patience=0.4).poll()
    assert time.monotonic() - start >= 0.4


def test_a_second_server_on_the_port_is_refused(federation):
    with federation.hub(), pytest.raises(FedgenError, match="Cannot listen on 127"):
        federation.hub(bind="localhost").__enter__()


def test_a_proxy_does_not_divert_loopback(federation, monkeypatch):
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    with federation.hub(), federation.site(patience=0) as site:
        assert site.poll() == TASK


@pytest.mark.parametrize(
    ("hosts", "bind", "expected"),
    [
        (["localhost", "::1"], None, "127.0.0.1"),
        (["::1"], None, "::1"),
        (["localhost", "hub.example"], None, "::"),
        (["hub.example"], "[::1]", "::1"),
    ],
)
def test_the_server_stays_on_loopback_if_its_sites_do(tmp_path, hosts, bind, expected):
    federation = Federation(tmp_path, hosts=hosts)
    assert listen_address(federation.server, bind) == (expected, federation.port)


@pytest.mark.parametrize("host", ["hub.example", "192.0.2.7", "2001:db8::7"])
def test_another_address_can_be_dialled(tmp_path, host):
    federation = Federation(tmp_path, hosts=[host])
    with federation.hub(bind="127.0.0.1:0") as hub, federation.site(address=hub.address, patience=0) as site:
        assert site.poll() == TASK


def test_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    federation = Federation(tmp_path, hosts=["::1"])
    with federation.hub(), federation.site(patience=0) as site:
        assert site.poll() == TASK


def test_a_hundred_sites_at_once(tmp_path):
    federation = Federation(tmp_path, [f"site-{index}" for index in range(100)])
    names = federation.server.sites()

    def take_part(name):
        with federation.site(name) as site:
            while not isinstance(found := site.poll(), Outcome):
                if found:
                    site.upload(found.id, federation.file(100_000, name))
            return found

    with ThreadPoolExecutor(100) as pool, federation.hub() as hub:
        outcomes, answers = pool.map(take_part, names), []
        until(lambda: answers.extend(hub.tasks.take(0.1)) or len(answers) == 100, 60)
        for answer in answers:
            assert answer.content.read_bytes() == (tmp_path / answer.site).read_bytes()
            hub.tasks.post(answer.site, Outcome.STORED)
        assert list(outcomes) == [Outcome.STORED] * 100


def test_neither_torch_nor_flower_is_imported():
    code = "import sys, fedgen.federation.transport; print({'torch', 'flwr', 'grpc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'grpc'}"
