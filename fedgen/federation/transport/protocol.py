"""The things that both ends speak of, and the protocol's limits."""

import hashlib
import re
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import Any, Literal

import grpc

from fedgen.errors import FedgenError
from fedgen.federation.transport.stubs import hub_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Hub"]
CHUNK = 2**18
LARGEST_TASK = 8 * 2**20
POLL_SECONDS = 1.0
PING_SECONDS = 10.0
PING_TIMEOUT_SECONDS = 20.0
# How often a transfer starts again after a wrong checksum.
TRIES = 3
# The round in which a site only says whether it would answer.
CHECKING = 0

Stage = Literal["absent", "connected", "working", "uploading", "uploaded", "told"]


class Code(StrEnum):
    """All that a site can say in place of an upload."""

    OVER_BUDGET = auto()
    NOT_PRIVATE = auto()
    STRATEGY = auto()
    TOO_LARGE = auto()
    BAD_JOB = auto()
    UNIT = auto()
    ROSTER = auto()
    FAILED = auto()
    READY = auto()


class Outcome(StrEnum):
    """`CLOSED`: collection is over, and the site is not in it."""

    STORED = auto()
    REJECTED = auto()
    CLOSED = auto()


CODES = {pb.Code.Value(f"CODE_{code.name}"): code for code in Code}
OUTCOMES = {pb.Outcome.Value(f"OUTCOME_{outcome.name}"): outcome for outcome in Outcome}


@dataclass(frozen=True)
class HubStub:
    """Each RPC as an attribute. Like the server's handlers, they follow from hub.proto's descriptor."""

    channel: grpc.Channel

    def __getattr__(self, name: str) -> Any:
        method = SERVICE.methods_by_name[name]
        kinds = ("unary", "stream")
        call = getattr(self.channel, f"{kinds[method.client_streaming]}_{kinds[method.server_streaming]}")
        request = getattr(pb, method.input_type.name)
        reply = getattr(pb, method.output_type.name)
        return call(f"/{SERVICE.full_name}/{name}", request.SerializeToString, reply.FromString)


class UploadTooLarge(FedgenError):
    """The server takes no file of this size."""


@dataclass(frozen=True)
class Task:
    id: str
    body: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-z-]{1,64}", self.id):
            raise ValueError("A task's id is 1 to 64 of 0-9, a-z and '-'.")
        if len(self.body) > LARGEST_TASK:
            raise ValueError(f"A task's body has at most {LARGEST_TASK} bytes.")

    @classmethod
    def of(cls, job_id: str, round: int, body: bytes) -> "Task":
        if round == CHECKING:  # an answer must not count for a job that has changed since
            return cls(f"{job_id}-check-{hashlib.sha256(body).hexdigest()[:16]}", body)
        return cls(job_id if round == 1 else f"{job_id}-round-{round}", body)

    @property
    def turn(self) -> tuple[str, int]:
        """The job's id and the round. A later round's start is offered under the task's own id."""
        if checking := re.fullmatch(r"(.+)-check-[0-9a-f]{16}", self.id):
            return checking[1], CHECKING
        later = re.fullmatch(r"(.+)-round-([0-9]{1,6})", self.id)
        return (later[1], int(later[2])) if later else (self.id, 1)


@dataclass(frozen=True)
class Answer:
    """A code, or a whole file on disk, which must be moved away before the site gets another task."""

    site: str
    task: str
    content: Path | Code


def unreadable(path: Path, error: OSError) -> FedgenError:
    return FedgenError(
        f"Cannot read {path} to send it ({error.strerror}); restore it and repeat the command."
    )


def measure(path: Path) -> tuple[int, bytes]:
    """A file's size and SHA-256."""
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
            return file.tell(), digest
    except OSError as error:
        raise unreadable(path, error) from error


def grpc_options(largest_message: int) -> list[tuple[str, int | str]]:
    """gRPC's options for either end."""
    return [
        ("grpc.max_receive_message_length", largest_message + 1024),
        # No compression, so that no small message unpacks into a large one.
        ("grpc.compression_enabled_algorithms_bitset", 1),
        ("grpc.keepalive_time_ms", round(PING_SECONDS * 1000)),
        ("grpc.keepalive_timeout_ms", round(PING_TIMEOUT_SECONDS * 1000)),
        ("grpc.http2.ping_timeout_ms", round(PING_TIMEOUT_SECONDS * 1000)),
        ("grpc.http2.max_pings_without_data", 0),
    ]
