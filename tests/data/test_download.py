import gzip
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from fedgen import download
from fedgen.data.readers.named import Remote, fetch
from fedgen.files import cache_folder
from fedgen.progress import Step, silent
from tests.data.helpers import pixels, refused

UNPACKED = pixels(700_000).tobytes()
CONTENT = gzip.compress(UNPACKED, mtime=0)
REMOTE = Remote(
    "http://127.0.0.1/published/file.gz?download=1", f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"
)


@pytest.fixture
def cached():
    return cache_folder() / "datasets" / "toy" / "file.gz"


@pytest.fixture
def server(mirror):
    mirror.files["/toy/file.gz"] = CONTENT
    return mirror


@pytest.fixture
def busy(server, monkeypatch):
    """It answers with the `refusals` first, each a status and a Retry-After. `waits` are noted, not spent."""

    class Busy(server.RequestHandlerClass):
        def do_GET(self):
            server.agents.append(self.headers["User-Agent"])
            if not server.refusals:
                super().do_GET()
                return
            status, seconds = server.refusals.pop(0)
            self.send_response(status)
            if seconds:
                self.send_header("Retry-After", seconds)
            self.end_headers()

    server.RequestHandlerClass, server.refusals, server.agents, server.waits = Busy, [], [], []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(time=time.time, sleep=server.waits.append))
    return server


def kept(cached):
    return [path.name for path in cached.parent.iterdir()]


def test_a_file_is_downloaded_once_with_progress(server, cached):
    steps = []
    assert fetch("toy", REMOTE, steps.append) == fetch("toy", REMOTE, steps.append) == cached
    assert cached.read_bytes() == CONTENT
    assert server.requests == ["/toy/file.gz"]
    assert 0 < steps[0].done < steps[0].total == len(CONTENT)
    assert steps[-1] == Step("Downloading file.gz", len(CONTENT), len(CONTENT))


def test_without_a_mirror_the_published_address_is_used(mirror, monkeypatch):
    monkeypatch.delenv("FEDGEN_MIRROR")
    mirror.files["/published/file.gz?download=1"] = CONTENT
    remote = replace(REMOTE, url=f"{mirror.url}/published/file.gz?download=1")
    assert fetch("toy", remote, silent).read_bytes() == CONTENT


def test_a_file_of_unknown_length_is_downloaded(server):
    server.fault, steps = "no length", []
    assert fetch("toy", REMOTE, steps.append).read_bytes() == CONTENT
    assert steps[0].total is None


def test_simultaneous_runs_each_get_the_whole_file(server):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: fetch("toy", REMOTE, silent).read_bytes(), range(4))) == {CONTENT}


def test_a_wrong_checksum_leaves_nothing(server, cached):
    server.files["/toy/file.gz"] = CONTENT[::-1]
    with refused("wrong checksum"):
        fetch("toy", REMOTE, silent)
    assert (kept(cached), len(server.requests)) == ([], 1)


@pytest.mark.parametrize(("fault", "message"), [("cut", "Connection broken"), ("stall", "timed out")])
def test_a_broken_transfer_leaves_nothing_and_can_be_repeated(server, cached, monkeypatch, fault, message):
    server.fault = fault
    with monkeypatch.context() as patch, refused(message):
        patch.setattr(download, "TIMEOUT_SECONDS", 0.2 if fault == "stall" else 30)
        fetch("toy", REMOTE, silent)
    assert kept(cached) == []
    server.fault = None
    assert fetch("toy", REMOTE, silent).read_bytes() == CONTENT


def test_a_busy_server_is_asked_again_when_it_says_but_within_a_minute(busy):
    busy.refusals = [(429, 7), (503, 86400), (500, None), (504, None)]
    assert fetch("toy", REMOTE, silent).read_bytes() == CONTENT
    assert busy.waits == [7, 60, 8, 16]
    assert busy.agents == [f"fedgen/{version('fedgen')}"] * 5


def test_a_server_that_stays_busy_is_given_up(busy, cached):
    busy.refusals = [(502, None)] * 9
    with refused("502 .*try again"):
        fetch("toy", REMOTE, silent)
    assert (len(busy.agents), kept(cached)) == (5, [])


def test_a_file_that_the_server_lacks(mirror):
    with refused("404 .* .*/toy/file.gz"):
        fetch("toy", REMOTE, silent)
    assert len(mirror.requests) == 1


def test_no_server_listening():
    with refused("Cannot download .*FEDGEN_MIRROR.*put a copy at .*file.gz"):
        fetch("toy", REMOTE, silent)


@pytest.mark.parametrize("address", ["127.0.0.1/data", "http://name:secret@127.0.0.1"])
def test_an_unusable_mirror_address(monkeypatch, address):
    monkeypatch.setenv("FEDGEN_MIRROR", address)
    with refused("^FEDGEN_MIRROR is not a plain web address"):
        fetch("toy", REMOTE, silent)


def test_a_cache_that_cannot_be_written(server):
    cache_folder().write_text("a file where a folder should be")
    with refused("Not a directory"):
        fetch("toy", REMOTE, silent)


def test_a_damaged_cache_is_replaced(server, cached):
    cached.parent.mkdir(parents=True)
    cached.write_bytes(CONTENT[:-1])
    assert fetch("toy", REMOTE, silent).read_bytes() == CONTENT
    assert kept(cached) == ["file.gz"]


def test_a_recompressed_system_copy_is_used_unless_it_is_damaged(server, cached, tmp_path):
    installed = tmp_path / "file.gz"
    remote = replace(REMOTE, installed=installed, unpacked=f"sha256:{hashlib.sha256(UNPACKED).hexdigest()}")
    installed.write_bytes(gzip.compress(UNPACKED, mtime=1))
    assert fetch("toy", remote, silent) == installed
    assert server.requests == []
    for damaged in (CONTENT[:-100], gzip.compress(b"something else")):
        installed.write_bytes(damaged)
        assert fetch("toy", remote, silent) == cached
        cached.unlink()
