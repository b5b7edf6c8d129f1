"""Programs that start others, run so that none of them outlives a test. It reads /proc."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.forks import search_path

ROOT = Path(__file__).parents[2]
PATIENCE = 300
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def active_environment():
    """As if this Python's environment were active, with one thread for each of the many processes."""
    return os.environ | {"PATH": search_path(), "OMP_NUM_THREADS": "1"}


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class Tree:
    def __init__(self, arguments, log, **options):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A shell starts background jobs with Ctrl-C ignored, and the child would inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                **options,
            )
        self._sessions = {self.process.pid}

    def output(self):
        return self._log.read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.poll() is None, self.output()
            assert time.monotonic() < deadline, self.output()
            time.sleep(0.2)

    def finish(self):
        assert self.process.wait(PATIENCE) == 0, self.output()
        self.kill()
        return self.output()

    def members(self):
        """The live processes in its session, and in the sessions that those have begun."""
        table = {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, parent, _, session = stat.read_text().rpartition(")")[2].split()[:4]
                if state != "Z":
                    table[int(stat.parent.name)] = int(parent), int(session)
        while True:
            members = {pid for pid, (_, session) in table.items() if session in self._sessions}
            begun = {session for parent, session in table.values() if parent in members}
            if begun <= self._sessions:
                return members
            self._sessions |= begun

    def kill(self):
        while members := self.members():
            for pid in members:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)
        self.process.wait()
        self._sessions.clear()  # their ids are now free for others' processes


@contextmanager
def running(arguments, log, **options):
    tree = Tree(arguments, log, **options)
    try:
        yield tree
    finally:
        tree.kill()
