"""A site's download."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import grpc

from fedgen.errors import FedgenError
from fedgen.federation.wire.link import CALL_SECONDS, Link
from fedgen.federation.wire.stubs import hub_pb2 as pb
from fedgen.federation.wire.stubs.hub_pb2_grpc import HubStub
from fedgen.federation.wire.terms import TRIES
from fedgen.files import atomic
from fedgen.formats import size
from fedgen.progress import Progress, Step

_CONFIRM_SECONDS = 10.0


class FileTooLarge(FedgenError):
    """Nothing of it was fetched."""


class _WrongChecksum(Exception):
    """Leaves the target as it was."""


def fetch(link: Link, name: str, target: Path, max_bytes: int, progress: Progress) -> bool:
    for _ in range(TRIES):
        facts = link.call(lambda stub: stub.Describe(pb.FileRequest(name=name), timeout=CALL_SECONDS))
        if not facts.offered:
            return False
        if facts.size > max_bytes:
            raise FileTooLarge(
                f"The server's {name} has {size(facts.size)}, and this site takes at most {size(max_bytes)}; "
                "ask the coordinator to send it another way."
            )
        try:
            with atomic(target) as file:
                _download(link, name, facts, file, progress)
        except _WrongChecksum:
            continue
        # The file is here, so a server that has gone since is not worth waiting for.
        with suppress(grpc.RpcError):
            link.stub().Confirm(pb.FileRequest(name=name, sha256=facts.sha256), timeout=_CONFIRM_SECONDS)
        return True
    raise FedgenError(
        f"The server's {name} arrived with a wrong checksum {TRIES} times; ask the coordinator to check it."
    )


def _download(link: Link, name: str, facts: pb.FileFacts, file: BinaryIO, progress: Progress) -> None:
    digest = hashlib.sha256()

    def rest(stub: HubStub) -> None:
        chunks = stub.Fetch(pb.FileRequest(name=name, sha256=facts.sha256, offset=file.tell()))
        try:
            for chunk in chunks:
                data = chunk.data
                if not 0 < len(data) <= facts.size - file.tell():
                    raise link.violation()
                file.write(data)
                digest.update(data)
                link.advanced()
                progress(Step(f"Fetching {name}", file.tell(), facts.size))
        except grpc.RpcError:
            if file.tell() < facts.size:
                raise
        finally:
            chunks.cancel()

    link.call(rest)
    if digest.digest() != facts.sha256:
        raise _WrongChecksum
