"""Resumable uploads: the server's half, and a site's.

A partial file's name says what it will be, and its length how far it has come.
"""

import hashlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import grpc

from fedgen.errors import FedgenError
from fedgen.federation.transport.auth import Call
from fedgen.federation.transport.channel import CALL_SECONDS, Channel, Interrupted
from fedgen.federation.transport.protocol import CHUNK, TRIES, HubStub, UploadTooLarge, measure, unreadable
from fedgen.federation.transport.stubs import hub_pb2 as pb
from fedgen.federation.transport.tasks import TaskTable
from fedgen.files import WriteError, writing
from fedgen.formatting import size
from fedgen.progress import Step


class UploadStore:
    """Holds SITE+KEY.upload, at most one for each site.

    A whole file keeps that name until it is moved away, so after a restart it is not sent again.
    """

    def __init__(self, folder: Path, tasks: TaskTable, limit: int) -> None:
        self._folder = folder
        self._tasks = tasks
        self._limit = limit
        self._locks: dict[str, threading.Lock] = {}
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def discard(self, site: str, keep: Path | None = None) -> None:
        for partial in list(self._folder.glob(f"{site}+*.upload")):
            if partial != keep:
                partial.unlink(missing_ok=True)

    def receive(self, call: Call, pieces: Iterator[pb.Piece]) -> pb.Receipt:
        announced = next(pieces, pb.Piece()).announcement
        # The authenticator has cancelled the site's older upload, which lets go of this lock as it ends.
        with self._locks.setdefault(call.site, threading.Lock()):
            if not call.context.is_active():
                call.postpone()
            if not self._tasks.uploading(call.site, announced.task):
                return pb.Receipt(status=pb.Receipt.NOT_WANTED)
            if announced.size > self._limit:
                return pb.Receipt(status=pb.Receipt.TOO_LARGE, limit=self._limit)
            key = hashlib.sha256(f"{announced.task} {announced.size} ".encode() + announced.sha256)
            partial = self._folder / f"{call.site}+{key.hexdigest()[:32]}.upload"
            try:
                with writing(partial):
                    self.discard(call.site, keep=partial)
                    receipt = self._append(call, announced, pieces, partial)
                    if receipt.status == pb.Receipt.CORRUPT:
                        partial.unlink()
                    return receipt
            except WriteError as error:
                self._tasks.fail(error)
                call.postpone()
                raise

    def _append(
        self, call: Call, announced: pb.Announcement, pieces: Iterator[pb.Piece], partial: Path
    ) -> pb.Receipt:
        with partial.open("a+b") as file:
            received = file.tell()
            for piece in pieces if announced.offset == received else ():
                call.check()
                data = piece.data
                if received + len(data) > announced.size:
                    return pb.Receipt(status=pb.Receipt.CORRUPT)
                received += file.write(data)
                file.flush()
                if not self._tasks.uploading(call.site, announced.task):
                    call.postpone()
            if received < announced.size:
                return pb.Receipt(status=pb.Receipt.INCOMPLETE, offset=received)
            file.seek(0)
            if hashlib.file_digest(file, "sha256").digest() != announced.sha256:
                return pb.Receipt(status=pb.Receipt.CORRUPT)
            os.fsync(file.fileno())
        call.check()
        if not self._tasks.complete(call.site, announced.task, partial):
            call.postpone()
        return pb.Receipt(status=pb.Receipt.COMPLETE)


_STEP = "Uploading"
_SECONDS_BETWEEN_STEPS = 0.2


class Upload:
    def __init__(self, channel: Channel, task: str, path: Path) -> None:
        self._channel = channel
        self._task = task
        self._path = path
        self._size, self._sha256 = measure(path)
        self._stored = self._read = 0
        self._read_error: OSError | None = None

    def run(self) -> bool:
        """False if the server does not want it."""
        for _ in range(TRIES):
            self._stored = 0
            receipt = self._channel.call(self._attempt)
            match receipt.status:
                case pb.Receipt.COMPLETE:
                    self._channel.progress(Step(_STEP, self._size, self._size))
                    return True
                case pb.Receipt.NOT_WANTED:
                    return False
                case pb.Receipt.TOO_LARGE:
                    raise UploadTooLarge(
                        f"The upload has {size(self._size)}, and the server takes at most "
                        f"{size(receipt.limit)}; ask the coordinator to allow more."
                    )
                case pb.Receipt.CORRUPT:
                    continue
            raise self._channel.violation()
        raise FedgenError(
            f"{self._path} reached the server with a wrong checksum {TRIES} times; "
            "check the disks at both ends, then repeat the command."
        )

    def _attempt(self, stub: HubStub) -> pb.Receipt:
        receipt: pb.Receipt = stub.Upload(iter([self._announcement(0)]), timeout=CALL_SECONDS)
        if receipt.status != pb.Receipt.INCOMPLETE:
            return receipt
        if receipt.offset >= self._size:
            raise self._channel.violation()
        if receipt.offset > self._stored:
            self._channel.advanced()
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
                self._channel.progress(Step(_STEP, min(self._read, self._size - 1), self._size))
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
