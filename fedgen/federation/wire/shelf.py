"""The files that sites may fetch. A name is only ever a key here, never a path."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fedgen.federation.wire.gate import Call
from fedgen.federation.wire.stubs import hub_pb2 as pb
from fedgen.federation.wire.terms import CHUNK, measure, require_file_name


@dataclass(frozen=True)
class _Offer:
    path: Path
    size: int
    sha256: bytes
    fetched: set[str] = field(default_factory=set, compare=False)


class Shelf:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._offers: dict[str, _Offer] = {}
        # One name for each site, so that no site can grow it.
        self._last_asked: dict[str, str] = {}

    def offer(self, name: str, path: Path) -> None:
        require_file_name(name)
        offer = _Offer(path, *measure(path))
        with self._lock:
            if self._offers.get(name) != offer:
                self._offers[name] = offer

    def fetched(self, name: str) -> set[str]:
        with self._lock:
            return set(self._offers[name].fetched) if name in self._offers else set()

    def wanting(self, name: str) -> set[str]:
        with self._lock:
            asking = {site for site, asked in self._last_asked.items() if asked == name}
        return asking - self.fetched(name)

    def describe(self, call: Call, request: pb.FileRequest) -> pb.FileFacts:
        with self._lock:
            self._last_asked[call.site] = request.name
        offer = self._offers.get(request.name)
        return pb.FileFacts(offered=True, size=offer.size, sha256=offer.sha256) if offer else pb.FileFacts()

    def fetch(self, call: Call, request: pb.FileRequest) -> Iterator[pb.Chunk]:
        """Ends early if the file has changed or gone, which the site learns from the checksum."""
        if (offer := self._version(request)) and request.offset < offer.size:
            with suppress(OSError), offer.path.open("rb") as file:
                file.seek(request.offset)
                while data := file.read(min(CHUNK, offer.size - file.tell())):
                    call.check()
                    yield pb.Chunk(data=data)

    def confirm(self, call: Call, request: pb.FileRequest) -> pb.Empty:
        with self._lock:
            if offer := self._version(request):
                offer.fetched.add(call.site)
        return pb.Empty()

    def _version(self, request: pb.FileRequest) -> _Offer | None:
        offer = self._offers.get(request.name)
        return offer if offer and offer.sha256 == request.sha256 else None
