"""What the Flower apps say to each other: a job one way, and a release the other."""

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fedgen.config.settings import Job
from fedgen.errors import ReleaseError

_RECORD = "fedgen"
# Flower's default would let a reply expire during a long training.
_LIFETIME = 365 * 24 * 3600.0


def job_message(node: int, job_id: str, job: Job) -> Message:
    content = RecordDict({_RECORD: ConfigRecord({"id": job_id, "job": job.model_dump_json()})})
    return Message(content, node, MessageType.TRAIN, ttl=_LIFETIME)


def read_job(message: Message) -> tuple[str, Job]:
    record = message.content.config_records[_RECORD]
    return str(record["id"]), Job.model_validate_json(str(record["job"]))


def release_message(release: bytes, request: Message) -> Message:
    return Message(RecordDict({_RECORD: ConfigRecord({"release": release})}), reply_to=request)


def read_release(message: Message) -> bytes:
    records = message.content.config_records
    release = records[_RECORD].get("release") if _RECORD in records else None
    if not isinstance(release, bytes):
        raise ReleaseError("the reply holds no release")
    return release
