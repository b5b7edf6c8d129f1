"""The JSON files of a kit. Someone else wrote them, so they are read within bounds and by strict schemas."""

import stat
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fedgen.config.migrations import upgrade_job
from fedgen.config.roster import Roster
from fedgen.config.settings import Job
from fedgen.errors import FedgenError
from fedgen.federation.kits.addresses import public_host
from fedgen.files import write_bytes
from fedgen.formatting import size

FORMAT = 1
LARGEST = 8 * 2**20
MAX_HOSTS = 100
MANIFEST = "kit.json"
SETTINGS = "settings.yaml"
ROSTER = "roster.json"
RESTORE = "get a fresh copy of the kit"


def _host(text: str) -> str:
    try:
        return public_host(text)
    except FedgenError as error:
        raise ValueError("should be a host") from error


Host = Annotated[str, AfterValidator(_host)]
Port = Annotated[int, Field(strict=True, ge=1, le=65535)]


class Document(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    format: int = FORMAT


class Header(BaseModel):
    """What every version of every document has in common."""

    format: int = Field(strict=True)
    kind: str | None = None


class ServerManifest(Document):
    kind: Literal["server"] = "server"
    federation: str
    hosts: tuple[Host, ...] = Field(min_length=1, max_length=MAX_HOSTS)
    port: Port


class SiteManifest(Document):
    kind: Literal["site"] = "site"
    federation: str
    host: Host
    port: Port
    job: Annotated[Job, BeforeValidator(upgrade_job)]


class RosterFile(Document):
    """Sites that answer by file mask their sums for this `run`, and for the `job` of this digest."""

    roster: Roster
    run: str = Field(pattern=r"^[0-9a-f]{32}$")
    job: str = Field(pattern=r"^[0-9a-f]{64}$")


Model = TypeVar("Model", bound=BaseModel)


def read_bounded(path: Path, largest: int) -> bytes:
    try:
        # Opening a pipe or a device could wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise FedgenError(f"{path} is not a plain file; {RESTORE}.")
        with path.open("rb") as file:
            content = file.read(largest + 1)
    except OSError as error:
        remedy = "run as the user who owns it" if isinstance(error, PermissionError) else RESTORE
        raise FedgenError(f"Cannot read {path} ({error.strerror}); {remedy}.") from error
    if len(content) > largest:
        raise FedgenError(f"{path} is larger than the {size(largest)} that it may have; {RESTORE}.")
    return content


def read_document(path: Path, schema: type[Model]) -> Model:
    content = read_bounded(path, LARGEST)
    try:
        version = Header.model_validate_json(content).format
        if version != FORMAT:
            raise FedgenError(
                f"{path} has format {version}; install the fedgen that wrote it, or a newer one."
            )
        return schema.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = repr(".".join(map(str, first["loc"]))[:80])
        causes = {"extra_forbidden": f"has the unknown key {key}", "missing": f"lacks the key {key}"}
        cause = causes.get(first["type"], f"has a bad value for {key}") if first["loc"] else "is damaged"
        raise FedgenError(f"{path} {cause}; {RESTORE}.") from None


def write_document(path: Path, document: Document) -> None:
    write_bytes(path, f"{document.model_dump_json(indent=2)}\n".encode())
