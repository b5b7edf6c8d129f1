"""What the Flower apps say to each other: a job one way, and a release or a fixed code the other."""

from dataclasses import dataclass
from typing import TypeVar

from flwr.app import ConfigRecord, Error, Message, MessageType, RecordDict
from pydantic import TypeAdapter

from fedgen.errors import ReleaseError
from fedgen.federation.grids.flower_private import CLIENT_FAILED
from fedgen.federation.transport import Code

_RECORD = "fedgen"
# Flower's default would let a reply expire during a long training.
_LIFETIME = 365 * 24 * 3600.0

REFUSALS = {
    Code.OVER_BUDGET: "it would pass the site's privacy budget",
    Code.NOT_PRIVATE: "it is not private",
    Code.STRATEGY: "the site does not allow its strategy or its denoiser",
    Code.TOO_LARGE: "it is too large",
    Code.BAD_JOB: "it does not fit the site's kit or its version of fedgen",
    Code.UNIT: "its privacy.unit is not that of the site's kit, or not one that the site allows",
    Code.ROSTER: "the site has not agreed to its roster, or cannot mask its sums for this run",
}

Value = TypeVar("Value", str, bytes)


@dataclass(frozen=True)
class Request:
    """`job` is JSON and `start`, after the first round, safetensors. The site checks both."""

    id: str
    job: bytes
    round: int = 1
    start: bytes = b""


def job_message(node: int, request: Request) -> Message:
    return Message(_content(**vars(request)), node, MessageType.TRAIN, ttl=_LIFETIME)


def read_job(message: Message) -> Request:
    return TypeAdapter(Request).validate_python(dict(message.content.config_records[_RECORD]))


def reply(request: Message, **values: str | bytes) -> Message:
    """With a `site`'s name, a `release`, or the `file` that holds one, so that it need not be in memory."""
    return Message(_content(**values), reply_to=request)


def read(message: Message, name: str, kind: type[Value]) -> Value:
    """A value of a reply. Read a `file` only from a message that was made in this process."""
    record = message.content.config_records.get(_RECORD) if message.has_content() else None
    if record is None or not isinstance(value := record.get(name), kind):
        raise ReleaseError(f"the reply holds no {name}")
    return value


def what_it_did(code: Code) -> str:
    """Of a site that has sent this in place of a release."""
    return f"refused the job, as {REFUSALS[code]}" if code in REFUSALS else "failed"


def code_message(code: Code, request: Message) -> Message:
    return Message(Error(CLIENT_FAILED, code.value), reply_to=request)


def read_code(message: Message) -> Code:
    """Any other text, such as an exception's from Flower's own runtime, is dropped as a failure."""
    return next((code for code in Code if code.value == message.error.reason), Code.FAILED)


def _content(**values: str | bytes | int) -> RecordDict:
    return RecordDict({_RECORD: ConfigRecord(dict(values))})
