"""Real processes that skip the seconds of imports: each is a fork of a server that has done them.

`launcher.py` stands in for a program. The fork gets its words, environment, folder, standard streams and
signals, and gives it its exit status. A variable that a library reads while it is imported has no effect on
a fork, so a test of one needs a new interpreter.
"""

import atexit
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
SCRIPTS = Path(sys.executable).parent
PROGRAMS = ("fedgen", "flwr-clientapp", "flwr-serverapp")


@cache
def _folder():
    """Start the server, which ends with this process."""
    # A socket needs a short path.
    folder = Path(tempfile.mkdtemp(prefix="fedgen-forks-", dir="/tmp"))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-P", HERE / "server.py", str(listener.fileno())],
            env=os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    for name in PROGRAMS:
        words = shlex.join([*_launcher(folder), str(SCRIPTS / name)])
        (folder / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (folder / name).chmod(0o700)
    return folder


def _launcher(folder):
    return [sys.executable, "-IS", str(HERE / "launcher.py"), str(folder / "socket")]


def forked(script, *arguments):
    """The words that run a Python script in a fork. A bare name is one of this environment's programs."""
    return [*_launcher(_folder()), str(SCRIPTS / script), *map(str, arguments)]


def search_path():
    """A PATH as if this environment were active, on which `PROGRAMS` are forks."""
    return os.pathsep.join([str(_folder()), str(SCRIPTS), os.environ["PATH"]])


class Fork(subprocess.Popen):
    """For the words of `forked`. SIGKILL goes to the fork, so that it is gone when `wait` returns."""

    def send_signal(self, number):
        super().send_signal(signal.SIGUSR1 if number == signal.SIGKILL else number)
