"""What a release states about itself. It is read without the tensors, and so without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import safetensors
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fedgen.config.base import SiteName
from fedgen.config.migrations import upgrade_job
from fedgen.config.settings import Job
from fedgen.errors import ReleaseError
from fedgen.files import Versioned
from fedgen.privacy.accounting.events import Event, Gaussian
from fedgen.privacy.assumption import SHARED, Assumption

FORMAT = 2
KEY = "fedgen"
_LARGEST_HEADER = 16 * 2**20

Shapes = Mapping[str, tuple[int, ...]]


class Metadata(BaseModel):
    """The allow-list. Every field follows from the job and the site's name, and none from its data.

    With shared noise, it has the id of the `run` that its sums are masked for, and what its ε assumes.
    It also has their hash, since masked sums look the same when they are damaged. For a site's scores, `run`
    names the classifier.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, ser_json_inf_nan="strings")

    format: int
    site: SiteName
    job: Annotated[Job, BeforeValidator(upgrade_job)]
    round: int = 1
    private: bool
    epsilon: float | None
    delta: float
    events: tuple[Event, ...]
    run: str | None = Field(default=None, max_length=100)
    sharing: Assumption | None = None
    masked_sha256: str | None = Field(default=None, max_length=64)


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: Metadata
    shapes: Shapes


def untrained(release: Header) -> tuple[str, ...]:
    """The planned networks that a site was too small to train. FedDiff sends each under its event's name."""
    if release.metadata.job.strategy != "feddiff":
        return ()
    sent = {name.partition(".")[0] for name in release.shapes}
    planned = (event.name for event in release.metadata.events if not isinstance(event, Gaussian))
    return tuple(name for name in planned if name not in sent)


def read_header(path: Path) -> Header:
    """Read and check it. A `ReleaseError` gives the cause as a clause."""
    try:
        with path.open("rb") as raw:
            if int.from_bytes(raw.read(8), "little") > _LARGEST_HEADER:
                raise ReleaseError("it is not a release file")
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(KEY)
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            shapes = {name: tuple(part.get_shape()) for name, part in slices.items()}
            kinds = {name: part.get_dtype() for name, part in slices.items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise ReleaseError("it is cut off, unreadable or not a release file") from error
    if text is None:
        raise ReleaseError("it is not a release file")
    metadata = _metadata(text)
    if kinds != dict.fromkeys(kinds, "F32") | ({SHARED: "I64"} if metadata.job.roster else {}):
        raise ReleaseError("it holds tensors that are not float32, or lacks its masked sums")
    return Header(path, metadata, shapes)


def _metadata(text: str) -> Metadata:
    try:
        version = Versioned.model_validate_json(text).format
        if not 1 <= version <= FORMAT:
            raise ReleaseError(f"it has format {version}, which needs a newer fedgen")
        return Metadata.model_validate_json(text)
    except ValidationError as error:
        raise ReleaseError("its metadata does not follow the release format") from error
