"""A site's upload."""

from collections.abc import Iterator
from pathlib import Path

import grpc

from fedgen.errors import FedgenError
from fedgen.federation.wire.link import CALL_SECONDS, Interrupted, Link
from fedgen.federation.wire.stubs import hub_pb2 as pb
from fedgen.federation.wire.stubs.hub_pb2_grpc import HubStub
from fedgen.federation.wire.terms import CHUNK, TRIES, UploadTooLarge, measure, unreadable
from fedgen.formats import size
from fedgen.progress import Progress, Step

_STEP = "Uploading"
_SECONDS_BETWEEN_STEPS = 0.2


class Upload:
    def __init__(self, link: Link, task: str, path: Path, progress: Progress) -> None:
        self._link, self._task, self._path, self._progress = link, task, path, progress
        self._size, self._sha256 = measure(path)
        self._stored = self._read = 0
        self._read_error: OSError | None = None

    def run(self) -> None:
        for _ in range(TRIES):
            self._stored = 0
            receipt = self._link.call(self._attempt)
            match receipt.status:
                case pb.Receipt.COMPLETE:
                    self._progress(Step(_STEP, self._size, self._size))
                    return
                case pb.Receipt.NOT_WANTED:
                    return
                case pb.Receipt.TOO_LARGE:
                    raise UploadTooLarge(
                        f"The upload has {size(self._size)}, and the server takes at most "
                        f"{size(receipt.limit)}; ask the coordinator to allow more."
                    )
                case pb.Receipt.CORRUPT:
                    continue
            raise self._link.violation()
        raise FedgenError(
            f"{self._path} reached the server with a wrong checksum {TRIES} times; "
            "check the disks at both ends, then repeat the command."
        )

    def _attempt(self, stub: HubStub) -> pb.Receipt:
        receipt: pb.Receipt = stub.Upload(iter([self._announcement(0)]), timeout=CALL_SECONDS)
        if receipt.status != pb.Receipt.INCOMPLETE:
            return receipt
        if receipt.offset >= self._size:
            raise self._link.violation()
        if receipt.offset > self._stored:
            self._link.advanced()
        self._stored = self._read = receipt.offset
        receipt = self._watch(stub.Upload.future(self._pieces(receipt.offset)))
        if self._read_error:
            raise unreadable(self._path, self._read_error)
        if receipt.status == pb.Receipt.INCOMPLETE:
            raise Interrupted
        return receipt

    def _watch(self, call: grpc.Future) -> pb.Receipt:
        """gRPC reads the pieces on a thread of its own; progress is reported from the caller's."""
        try:
            while True:
                self._progress(Step(_STEP, min(self._read, self._size - 1), self._size))
                try:
                    return call.result(_SECONDS_BETWEEN_STEPS)
                except grpc.FutureTimeoutError:
                    continue
        finally:
            call.cancel()

    def _announcement(self, offset: int) -> pb.Piece:
        announcement = pb.Announcement(task=self._task, size=self._size, sha256=self._sha256, offset=offset)
        return pb.Piece(announcement=announcement)

    def _pieces(self, offset: int) -> Iterator[pb.Piece]:
        yield self._announcement(offset)
        try:
            with self._path.open("rb") as file:
                file.seek(offset)
                while left := self._size - file.tell():
                    if not (data := file.read(min(CHUNK, left))):
                        raise OSError(0, "it has become shorter")
                    yield pb.Piece(data=data)
                    self._read = file.tell()
        except OSError as error:
            self._read_error = error
