"""Starting, joining and leaving Ray."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import fedgen
from fedgen.config.running import RaySettings
from fedgen.errors import FedgenError
from fedgen.federation.grids import ray_runtime
from fedgen.federation.grids.local import LocalGrid
from fedgen.federation.grids.ray import RayGrid
from tests.helpers import LIGHT, write_stripes
from tests.ports import demands_a_token, listening_ports, sockets

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

DRIVER = """
import json, os, signal, sys, time
from pathlib import Path

import ray  # before fedgen, so that Ray has read its variables already
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

from fedgen.config.running import RaySettings
from fedgen.federation.grids.ray import RayGrid
from flwr.app import Message, RecordDict

def busy(message, context):
    Path("token").write_text(os.environ.get("RAY_AUTH_TOKEN", ""))
    Path("partial").write_text(str(Path.home()))
    Path("partial").rename("busy")
    time.sleep(600)

def state():
    return dict(os.environ), signal.getsignal(signal.SIGTERM), get_auth_headers_if_auth_enabled({})

signal.signal(signal.SIGINT, signal.default_int_handler)
before = state()
try:
    with RayGrid({"a": busy}, RaySettings()) as grid:
        grid.send_and_receive([Message(RecordDict(), grid.get_node_ids()[0], "train")])
except KeyboardInterrupt:
    print(json.dumps(before == state()), flush=True)
    sys.stdin.read()
"""


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)


def session(driver):
    """The live processes of the driver's session, itself included."""
    members = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, session_id = stat.read_text().rpartition(")")[2].split()[:4]
            if int(session_id) == driver.pid and state != "Z":
                members.add(int(stat.parent.name))
    return members


def command_line(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


@contextmanager
def busy_driver(folder):
    """Yield a program whose private Ray is in the middle of a task, and that Ray's home."""
    (folder / "home").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", DRIVER],
        cwd=folder,
        env=os.environ | {"HOME": str(folder / "home"), "RAY_ADDRESS": "127.0.0.1:1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as driver:
        try:
            wait_for(lambda: (folder / "busy").exists() or driver.poll() is not None)
            assert driver.poll() is None, driver.stdout.read()
            assert len(session(driver)) > 3
            yield driver, Path((folder / "busy").read_text())
        finally:
            for pid in session(driver):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


@linux_only
def test_a_private_ray_stays_on_loopback_demands_its_token_and_ctrl_c_leaves_no_trace(tmp_path):
    loopback = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}
    with busy_driver(tmp_path) as (driver, ray_home):
        addresses = {address for address, _, _ in sockets(session(driver))}
        assert addresses
        assert addresses <= loopback
        assert {demands_a_token(port) for port in listening_ports(session(driver))} == {True}
        token = (tmp_path / "token").read_bytes()
        assert len(token) >= 32
        assert token not in b"".join(map(command_line, session(driver)))
        assert ray_home.stat().st_mode & 0o077 == 0
        os.killpg(driver.pid, signal.SIGINT)
        assert json.loads(driver.stdout.readline()) is True
        wait_for(lambda: session(driver) == {driver.pid})
        assert driver.communicate()[0] == ""
    assert not ray_home.exists()
    assert list((tmp_path / "home").iterdir()) == []


@linux_only
def test_a_killed_driver_leaves_no_process_and_the_next_run_deletes_its_folder(tmp_path):
    with busy_driver(tmp_path) as (driver, ray_home):
        LocalGrid({})
        assert list(ray_home.rglob("raylet"))
        driver.kill()
        wait_for(lambda: not session(driver))
    config = LIGHT | {"data.source": write_stripes(tmp_path / "data.npz"), "partition.clients": 1}
    fedgen.run(config, out=tmp_path / "run")
    assert not ray_home.exists()


@pytest.mark.parametrize("listening", [False, True])
def test_an_address_where_no_ray_answers_is_refused(monkeypatch, listening):
    monkeypatch.setattr(ray_runtime, "CONNECT_SECONDS", 0.3)
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        if listening:
            other.listen()
        address = f"127.0.0.1:{other.getsockname()[1]}"
        with (
            pytest.raises(FedgenError, match=f"^No Ray cluster answers at {address};"),
            RayGrid({}, RaySettings(address=address)),
        ):
            pass


@pytest.mark.parametrize("address", ["", "local", "localhost", "ray://127.0.0.1:10001"])
def test_an_address_that_is_not_host_and_port_is_refused(address):
    with pytest.raises(FedgenError, match="as host:port"), RayGrid({}, RaySettings(address=address)):
        pass
