"""Files in both directions, over links and disks that fail."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedgen.errors import FedgenError
from fedgen.federation.transport import Outcome, UploadTooLarge, protocol, uploads
from fedgen.federation.transport.stubs import hub_pb2 as pb
from fedgen.files import WriteError
from fedgen.progress import Notice
from tests.federation.relay import Relay
from tests.federation.test_transport_support import MB, TASK, Federation, announce, open_upload, until


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path)


@pytest.fixture
def relay(federation):
    with Relay(federation.port) as relay:
        yield relay


def arrived(hub):
    (answer,) = hub.tasks.take(0)
    return answer.content.read_bytes()


def test_a_cut_upload_resumes_from_its_offset(federation, relay):
    file, events = federation.file(24 * MB), []
    relay.cut_after(20 * MB)
    with federation.hub() as hub, federation.site(address=relay.address, progress=events.append) as site:
        site.upload(TASK.id, file)
        assert arrived(hub) == file.read_bytes()
    assert relay.tripped.is_set() and relay.passed["up"] < 40 * MB
    assert sum(isinstance(event, Notice) for event in events) == 1


def test_pings_find_a_silent_link(federation, relay, monkeypatch):
    file = federation.file(4 * MB)
    relay.stall_after(2 * MB)
    with federation.hub() as hub, federation.site(address=relay.address) as site:
        monkeypatch.setattr(protocol, "PING_SECONDS", 0.5)
        monkeypatch.setattr(protocol, "PING_TIMEOUT_SECONDS", 0.5)
        site.upload(TASK.id, file)
        assert relay.tripped.is_set() and arrived(hub) == file.read_bytes()
        relay.cut()


def test_a_returning_site_takes_over_from_its_old_stream(federation):
    file = federation.file(1000)
    content = file.read_bytes()
    with (
        federation.hub() as hub,
        federation.raw() as stub,
        open_upload(stub, announce(content), pb.Piece(data=content[:400])) as (old, _),
    ):
        until(lambda: sum(federation.spooled()) == 400)
        federation.site(patience=0).upload(TASK.id, file)
        assert arrived(hub) == content
        until(old.done)


def test_an_upload_resumes_after_the_server_restarts(federation, relay):
    file = federation.file(8 * MB)
    relay.stall_after(6 * MB)
    with ThreadPoolExecutor(1) as pool, federation.site(address=relay.address) as site:
        with federation.hub() as hub:
            upload = pool.submit(site.upload, TASK.id, file)
            until(lambda: sum(federation.spooled()) > 5 * MB)
        assert not upload.done()
        relay.cut()
        with federation.hub() as hub:
            upload.result()
            assert arrived(hub) == file.read_bytes()
    assert relay.passed["up"] < 10 * MB


def test_a_whole_file_that_was_never_moved_away_is_not_sent_again(federation, relay):
    file = federation.file(MB)
    for _ in range(2):
        with federation.hub() as hub, federation.site(address=relay.address) as site:
            site.upload(TASK.id, file)
            assert arrived(hub) == file.read_bytes()
    assert relay.passed["up"] < 1.1 * MB and federation.spooled() == [MB]


def test_a_damaged_partial_is_discarded_and_sent_again(federation):
    file = federation.file(1000)
    with federation.hub() as hub, federation.raw() as stub:
        stub.Upload(iter([announce(file.read_bytes()), pb.Piece(data=bytes(400))]))
        assert federation.spooled() == [400]
        federation.site().upload(TASK.id, file)
        assert arrived(hub) == file.read_bytes()


def test_a_checksum_that_stays_wrong_ends_the_upload(federation, monkeypatch):
    monkeypatch.setattr(uploads, "measure", lambda path: (1000, bytes(32)))
    with federation.hub() as hub:
        with pytest.raises(FedgenError, match="wrong checksum 3 times"):
            federation.site().upload(TASK.id, federation.file(1000))
        assert (hub.tasks.take(0), federation.spooled()) == ([], [])


def test_a_site_cannot_fill_the_disk(federation):
    with federation.hub(max_upload=1000) as hub, federation.raw() as stub:
        with pytest.raises(UploadTooLarge, match=r"has 2\.0 kB, and the server takes at most 1\.0 kB"):
            federation.site().upload(TASK.id, federation.file(2000))
        assert federation.spooled() == []
        overlong = [announce(b"12"), pb.Piece(data=b"12"), pb.Piece(data=b"3")]
        assert stub.Upload(iter(overlong)).status == pb.Receipt.CORRUPT
        assert federation.spooled() == []
        for size in (998, 999, 1000):
            stub.Upload(iter([announce(bytes(size)), pb.Piece(data=bytes(size - 1))]))
        assert (hub.tasks.take(0), federation.spooled()) == ([], [999])


def test_settling_ends_an_upload_under_way(federation):
    with federation.hub() as hub, federation.raw() as stub:
        with open_upload(stub, announce(b"12"), pb.Piece(data=b"12")) as (call, _):
            until(lambda: sum(federation.spooled()) == 2)
            hub.tasks.post("a", Outcome.CLOSED)
        assert call.exception(20)
        federation.site().upload(TASK.id, federation.file(2))
        assert hub.tasks.take(0) == []
    assert federation.spooled() == []


def test_a_full_disk_is_the_servers_fault(federation, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = federation.file(1000)
    with federation.hub() as hub, ThreadPoolExecutor(1) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            upload = pool.submit(federation.site().upload, TASK.id, file)
            with pytest.raises(WriteError, match="The disk is full"):
                hub.tasks.take(20)
        upload.result()
        assert arrived(hub) == file.read_bytes()


def test_a_cut_download_resumes(federation, relay):
    file, target = federation.file(24 * MB), federation.folder / "copy"
    relay.cut_after(20 * MB, "down")
    with federation.hub() as hub, federation.site(address=relay.address) as site:
        assert not site.fetch("model", target, 24 * MB) and not target.exists()
        hub.downloads.offer("model", file)
        with pytest.raises(FedgenError, match="this site takes at most"):
            site.fetch("model", target, 24 * MB - 1)
        assert hub.downloads.wanted()
        assert site.fetch("model", target, 24 * MB) and target.read_bytes() == file.read_bytes()
        assert not hub.downloads.wanted()
    assert relay.tripped.is_set() and relay.passed["down"] < 40 * MB


def test_a_damaged_download_leaves_the_target_alone(federation):
    file, target = federation.file(1000), federation.file(5, "copy")
    with federation.hub() as hub:
        hub.downloads.offer("model", file)
        file.write_bytes(bytes(1000))
        with pytest.raises(FedgenError, match="wrong checksum"):
            federation.site().fetch("model", target, MB)
        assert hub.downloads.wanted() and target.stat().st_size == 5
