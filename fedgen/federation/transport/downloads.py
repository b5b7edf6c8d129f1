"""Files that sites fetch: the server's half, and a site's. A name is only ever a key, never a path."""

import hashlib
import math
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import grpc

from fedgen.errors import FedgenError
from fedgen.federation.transport.auth import Call
from fedgen.federation.transport.channel import CALL_SECONDS, Channel
from fedgen.federation.transport.protocol import CHUNK, TRIES, HubStub, measure
from fedgen.federation.transport.stubs import hub_pb2 as pb
from fedgen.files import atomic
from fedgen.formatting import size
from fedgen.progress import Step


@dataclass(frozen=True)
class _Offer:
    path: Path
    size: int
    sha256: bytes
    hidden_from: Collection[str]


class Downloads:
    """`last_served` is when, on the monotonic clock, a site last got a part of a file or confirmed one."""

    def __init__(self) -> None:
        self._offers: dict[str, _Offer] = {}
        # One name for each site, so that no site can grow it.
        self._last_asked: dict[str, str] = {}
        self.last_served = -math.inf

    def offer(self, name: str, path: Path, hidden_from: Collection[str] = ()) -> None:
        """Tell sites that they can fetch this file. Offer it again if it changes."""
        self._offers[name] = _Offer(path, *measure(path), hidden_from)

    def wanted(self) -> set[str]:
        """The files that sites have last asked for, and do not have yet."""
        return set(self._last_asked.copy().values())

    def describe(self, call: Call, request: pb.FileRequest) -> pb.FileFacts:
        self._last_asked[call.site] = request.name
        offer = self._offers.get(request.name)
        if not offer or call.site in offer.hidden_from:
            return pb.FileFacts()
        return pb.FileFacts(offered=True, size=offer.size, sha256=offer.sha256)

    def fetch(self, call: Call, request: pb.FileRequest) -> Iterator[pb.Chunk]:
        """Ends early if the file has changed or gone, which the site learns from the checksum."""
        if (offer := self._version(request)) and request.offset < offer.size:
            with suppress(OSError), offer.path.open("rb") as file:
                file.seek(request.offset)
                while data := file.read(min(CHUNK, offer.size - file.tell())):
                    call.check()
                    self.last_served = time.monotonic()
                    yield pb.Chunk(data=data)

    def confirm(self, call: Call, request: pb.FileRequest) -> pb.Empty:
        if self._version(request):
            self.last_served = time.monotonic()
            self._last_asked.pop(call.site, None)
        return pb.Empty()

    def _version(self, request: pb.FileRequest) -> _Offer | None:
        offer = self._offers.get(request.name)
        return offer if offer and offer.sha256 == request.sha256 else None


_CONFIRM_SECONDS = 10.0


class FileTooLarge(FedgenError):
    """Nothing of it was fetched."""


class _WrongChecksum(Exception):
    """Leaves the target as it was."""


def fetch(channel: Channel, name: str, target: Path, max_bytes: int) -> bool:
    for _ in range(TRIES):
        facts = channel.call(lambda stub: stub.Describe(pb.FileRequest(name=name), timeout=CALL_SECONDS))
        if not facts.offered:
            return False
        if facts.size > max_bytes:
            raise FileTooLarge(
                f"The server's {name} has {size(facts.size)}, and this site takes at most {size(max_bytes)}; "
                "ask the coordinator to send it another way."
            )
        try:
            with atomic(target) as file:
                _download(channel, name, facts, file)
        except _WrongChecksum:
            continue
        # The file is here, so a server that has gone since is not worth waiting for.
        with suppress(grpc.RpcError):
            channel.stub().Confirm(pb.FileRequest(name=name, sha256=facts.sha256), timeout=_CONFIRM_SECONDS)
        return True
    raise FedgenError(
        f"The server's {name} arrived with a wrong checksum {TRIES} times; ask the coordinator to check it."
    )


def _download(channel: Channel, name: str, facts: pb.FileFacts, file: BinaryIO) -> None:
    digest = hashlib.sha256()

    def rest(stub: HubStub) -> None:
        chunks = stub.Fetch(pb.FileRequest(name=name, sha256=facts.sha256, offset=file.tell()))
        try:
            for chunk in chunks:
                data = chunk.data
                if not 0 < len(data) <= facts.size - file.tell():
                    raise channel.violation()
                file.write(data)
                digest.update(data)
                channel.advanced()
                channel.progress(Step(f"Fetching {name}", file.tell(), facts.size))
        except grpc.RpcError:
            if file.tell() < facts.size:
                raise
        finally:
            chunks.cancel()

    channel.call(rest)
    if digest.digest() != facts.sha256:
        raise _WrongChecksum
