"""A TCP relay on loopback that can break the link after a number of bytes."""

import socket
import threading
from contextlib import suppress


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Relay:
    """Forwards `address` to a loopback port. `passed` counts the bytes that went "up" to it and "down".

    `cut_after` and `stall_after` each break one connection, once, and then set `tripped`. A cut closes both
    sides. A stall leaves them open and silent until `cut`. Later connections pass.
    """

    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.passed = {"up": 0, "down": 0}
        self.tripped = threading.Event()
        self._lock = threading.Lock()
        self._fault = None
        self._sockets = []

    def cut_after(self, count, direction="up"):
        self._arm(count, direction, stall=False)

    def stall_after(self, count, direction="up"):
        self._arm(count, direction, stall=True)

    def cut(self):
        """Close every connection now, stalled ones too."""
        _end(*self._sockets)

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _end(self._listener)
        self.cut()

    def _arm(self, count, direction, stall):
        with self._lock:
            self.tripped.clear()
            self._fault = direction, self.passed[direction] + count, stall

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    _end(near)
                    continue
                self._sockets += [near, far]
                stalled = threading.Event()
                for route in ((near, far, "up"), (far, near, "down")):
                    route[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(*route, stalled), daemon=True).start()

    def _pump(self, source, sink, direction, stalled):
        with suppress(OSError):
            while (data := source.recv(2**16)) and not stalled.is_set():
                allowed, stall = self._count(direction, len(data))
                sink.sendall(data[:allowed])
                if stall is not None:
                    if stall:
                        stalled.set()
                    self.tripped.set()
                    break
        if not stalled.is_set():
            _end(source, sink)

    def _count(self, direction, length):
        """How many of these bytes pass; and, if the fault comes after them, whether it is a stall."""
        with self._lock:
            stall = None
            if (
                self._fault
                and self._fault[0] == direction
                and self.passed[direction] + length >= self._fault[1]
            ):
                length, stall, self._fault = self._fault[1] - self.passed[direction], self._fault[2], None
            self.passed[direction] += length
            return length, stall


def _end(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
