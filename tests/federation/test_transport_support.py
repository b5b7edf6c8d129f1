"""What the tests of the wire share: a federation on loopback, and calls made without `Connection`."""

import hashlib
import queue
import random
import time
from contextlib import contextmanager

import grpc

from fedgen.config.loading import load_settings
from fedgen.federation.kits import provision, read_server_kit, read_site_kit
from fedgen.federation.kits.certificates import pem
from fedgen.federation.transport import Connection, Hub, Task
from fedgen.federation.transport.protocol import HubStub
from fedgen.federation.transport.stubs import hub_pb2 as pb
from tests.federation.relay import free_port

MB = 2**20
TASK = Task("job-1", b"body")


class Federation:
    def __init__(self, folder, sites=("a", "b"), hosts=("localhost",)):
        self.folder, self.uploads, self.port = folder, folder / "uploads", free_port()
        settings = load_settings({"data.classes": "x,y", "data.size": 8, "data.channels": 1})
        provision(folder, settings, hosts, self.port, sites)
        self.server = read_server_kit(folder / "server")

    def kit(self, name="a"):
        return read_site_kit(self.folder / "sites" / name)

    def hub(self, max_upload=64 * MB, **options):
        """With `TASK` assigned to every site."""
        hub = Hub(self.server, self.uploads, max_upload=max_upload, **options)
        for site in self.server.sites():
            hub.tasks.post(site, TASK)
        return hub

    def site(self, name="a", patience=20, **options):
        return Connection(self.kit(name), patience=patience, **options)

    def file(self, size, name="release"):
        path = self.folder / name
        path.write_bytes(random.Random(name).randbytes(size))
        return path

    def spooled(self):
        return [path.stat().st_size for path in sorted(self.uploads.iterdir())]

    @contextmanager
    def stub(self, identity):
        own = (identity.key_pem(), pem(identity.certificate)) if identity else ()
        credentials = grpc.ssl_channel_credentials(pem(self.server.credentials.authority), *own)
        with grpc.secure_channel(f"localhost:{self.port}", credentials) as channel:
            yield HubStub(channel)

    def raw(self, name="a"):
        return self.stub(self.kit(name).credentials.own)


def announce(content, **changes):
    facts = {"task": TASK.id, "size": len(content), "sha256": hashlib.sha256(content).digest()}
    return pb.Piece(announcement=pb.Announcement(**facts | changes))


@contextmanager
def open_upload(stub, *pieces):
    """An upload that stays open, and the function that sends it a further piece, or None to end it."""
    feed = queue.SimpleQueue()
    for piece in pieces:
        feed.put(piece)
    try:
        yield stub.Upload.future(iter(feed.get, None)), feed.put
    finally:
        feed.put(None)


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
