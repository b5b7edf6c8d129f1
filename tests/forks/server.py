"""`server.py DESCRIPTOR` imports the libraries, then forks for each launcher until its own input closes."""

import gc
import hashlib
import logging
import marshal
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from threading import Thread, get_ident

# The variable that names a folder, which is new for each run of the tests.
ANSWERS = "TESTS_ACCOUNTING"
PRELOADED = (
    *(
        "fedgen.cli",
        "fedgen.api.simulation.running",
        "fedgen.api.client",
        "fedgen.api.server",
        "fedgen.api.trained",
    ),
    *(
        "fedgen.api.adapt",
        "fedgen.privacy.accounting.distributions",
        "torch._dynamo",
        "torch.onnx",
        "onnx",
        "opacus",
        "diffusers.schedulers.scheduling_ddim",
    ),
    *("diffusers.models.unets.unet_2d", "transformers.models.vit.modeling_vit"),
)


def await_launcher(listener):
    """Return a launcher's connection, in a new process for each."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def supervise(pid, connection):
    """Pass signals down and the status up. Neither the fork nor its children outlive the launcher."""

    def pass_signals():
        with suppress(OSError):
            while number := connection.recv(1):
                os.kill(pid, number[0])
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)

    Thread(target=pass_signals, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    with suppress(OSError):
        connection.send(str(status).encode())
    os._exit(0)


def become(streams, words, environment, folder):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = words
    sys.path[:0] = [str(Path(words[0]).parent), *filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep))]
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()


def remember_accounting():
    """A calibration takes a second or two, and most tests repeat one that another process has made."""
    folder = Path(os.environ[ANSWERS])
    composition = import_module("fedgen.privacy.accounting.composition")
    compose = composition._composed

    def remembered(*question):
        path = folder / hashlib.sha256(repr(question).encode()).hexdigest()
        if not path.exists():
            own = path.with_suffix(f".{os.getpid()}-{get_ident()}")
            own.write_text(repr(float(compose(*question))))
            own.replace(path)
        return float(path.read_text())

    composition._composed = remembered


def main():
    gc.disable()
    for name in PRELOADED:
        import_module(name)
    assert "ray" not in sys.modules, "Ray reads the variables that keep it on loopback while it is imported"
    remember_accounting()
    import_module("fedgen.api.server")._LINGER_SECONDS = 5  # as in conftest.py
    logging.root.handlers.clear()  # Opacus adds one, and most commands never import it.
    gc.freeze()
    gc.enable()

    connection = await_launcher(socket.socket(fileno=int(sys.argv[1])))
    length, streams, *_ = socket.recv_fds(connection, 4, 3)
    request = marshal.loads(connection.recv(int.from_bytes(length), socket.MSG_WAITALL))
    if pid := os.fork():
        supervise(pid, connection)
    connection.close()
    become(streams, *request)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
