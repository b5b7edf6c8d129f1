"""Receiving uploads. A partial file's name says what it will be, and its length how far it has come."""

import hashlib
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fedgen.federation.wire.board import Board
from fedgen.federation.wire.gate import Call
from fedgen.federation.wire.stubs import hub_pb2 as pb
from fedgen.files import WriteError, writing


class Spool:
    """Holds SITE+KEY.upload, at most one for each site, and SITE+KEY+RANDOM.whole until it is moved away."""

    def __init__(self, folder: Path, board: Board, limit: int) -> None:
        self._folder, self._board, self._limit = folder, board, limit
        self._locks: dict[str, threading.Lock] = {}

    def recover(self) -> None:
        """Take back the whole files that an earlier server never moved away, so that none is sent twice."""
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            for whole in list(self._folder.glob("*+*+*.whole")):
                site, key, _ = whole.name.split("+", 2)
                self._drop_others(site, None)
                whole.replace(self._folder / f"{site}+{key}.upload")

    def discard(self, site: str) -> None:
        with suppress(OSError):
            self._drop_others(site, None)

    def receive(self, call: Call, pieces: Iterator[pb.Piece]) -> pb.Receipt:
        announced = next(pieces, pb.Piece()).announcement
        # The gate has cancelled the site's older upload, which lets go of this lock as it ends.
        with self._locks.setdefault(call.site, threading.Lock()):
            if not call.context.is_active():
                call.postpone()
            ticket = self._board.begin_upload(call.site, announced.task)
            if ticket is None:
                return pb.Receipt(status=pb.Receipt.NOT_WANTED)
            if announced.size > self._limit:
                return pb.Receipt(status=pb.Receipt.TOO_LARGE, limit=self._limit)
            key = hashlib.sha256(f"{announced.task} {announced.size} ".encode() + announced.sha256)
            partial = self._folder / f"{call.site}+{key.hexdigest()[:32]}.upload"
            try:
                with writing(partial):
                    self._drop_others(call.site, partial)
                    receipt = self._append(call, ticket, announced, pieces, partial)
                    return self._finish(call, ticket, announced.task, receipt, partial)
            except WriteError as error:
                self._board.fail(error)
                call.postpone()
                raise

    def _drop_others(self, site: str, keep: Path | None) -> None:
        for partial in list(self._folder.glob(f"{site}+*.upload")):
            if partial != keep:
                partial.unlink(missing_ok=True)

    def _append(
        self,
        call: Call,
        ticket: object,
        announced: pb.Announcement,
        pieces: Iterator[pb.Piece],
        partial: Path,
    ) -> pb.Receipt:
        with partial.open("a+b") as file:
            received = file.tell()
            self._board.advance(call.site, ticket, received, announced.size)
            for piece in pieces if announced.offset == received else ():
                call.check()
                data = piece.data
                if received + len(data) > announced.size:
                    return pb.Receipt(status=pb.Receipt.CORRUPT)
                received += file.write(data)
                file.flush()
                if not self._board.advance(call.site, ticket, received, announced.size):
                    call.postpone()
            if received < announced.size:
                return pb.Receipt(status=pb.Receipt.INCOMPLETE, offset=received)
            file.seek(0)
            if hashlib.file_digest(file, "sha256").digest() != announced.sha256:
                return pb.Receipt(status=pb.Receipt.CORRUPT)
            os.fsync(file.fileno())
        call.check()
        return pb.Receipt(status=pb.Receipt.COMPLETE)

    def _finish(
        self, call: Call, ticket: object, task: str, receipt: pb.Receipt, partial: Path
    ) -> pb.Receipt:
        if receipt.status == pb.Receipt.CORRUPT:
            partial.unlink()
            self._board.advance(call.site, ticket, 0, 0)
        elif receipt.status == pb.Receipt.COMPLETE:
            whole = partial.replace(partial.with_name(f"{partial.stem}+{secrets.token_hex(6)}.whole"))
            if not self._board.complete(call.site, ticket, task, whole):
                whole.replace(partial)
                call.postpone()
        return receipt
