"""A small federation on loopback, driven through the commands."""

import time
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Event, Thread

from typer.testing import CliRunner

from fedgen.api.server import serve
from fedgen.cli import app
from fedgen.data.readers.npz import write_npz
from fedgen.privacy.ledger import Ledger
from fedgen.progress import Notice
from tests.federation.relay import free_port
from tests.forks import Fork, forked
from tests.helpers import CLASSES, QUICK, stripes, words


def invoke(*arguments):
    """Run a command in this process, and return what it printed. Its errors are raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


class Federation:
    def __init__(self, root, sites=("a", "b", "c"), changes=()):
        self.root, self.kits, self.notices, self.processes = root, root / "kits", [], []
        self.port = free_port()
        write_npz(root / "test.npz", stripes((30, 30, 30), seed=99))
        facts = {"data.classes": ",".join(CLASSES), "data.size": "9x8", "data.channels": 1}
        settings = QUICK | facts | {"data.test": root / "test.npz"} | dict(changes)
        address = ("--host", "127.0.0.1", "--port", self.port)
        invoke("provision", self.kits, *words(settings), *address, "--sites", ",".join(sites))

    def kit(self, name):
        return self.kits / "sites" / name

    def ledger(self, name):
        return Ledger(self.root / f"state-{name}")

    def client_words(self, name, *more, cap=10):
        data = self.root / f"{name}.npz"
        if not data.exists():
            write_npz(data, stripes(seed=sum(name.encode())))
        own = ("--data", data, "--state", self.ledger(name).folder, "--max-epsilon", cap)
        return ["client", self.kit(name), *own, *more]

    def client(self, name, *more, cap=10):
        return invoke(*self.client_words(name, "--timeout", 60, *more, cap=cap))

    @contextmanager
    def serving(self, *overrides, out="run"):
        """Give the future result of a server in a thread. Leaving the block stops it, as Ctrl-C would."""
        outcome, stop = Future(), Event()

        def progress(event):
            if stop.is_set():
                raise KeyboardInterrupt
            if isinstance(event, Notice):
                self.notices.append(event.text)

        def work():
            try:
                kit, run = self.kits / "server", self.root / out
                outcome.set_result(serve(kit, run, overrides, progress, bind=None, stay=False))
            except BaseException as error:
                outcome.set_exception(error)

        thread = Thread(target=work, daemon=True)
        thread.start()
        try:
            yield outcome
        finally:
            stop.set()
            thread.join(60)

    def start(self, *arguments):
        """A real process. `process.log()` gives what it has printed so far."""
        log = self.root / f"{len(self.processes)}.log"
        with log.open("w") as file:
            process = Fork(forked("fedgen", *arguments), stdout=file, stderr=file)
        process.log = log.read_text
        self.processes.append(process)
        return process

    def end_processes(self):
        for process in self.processes:
            process.kill()
            process.wait()
