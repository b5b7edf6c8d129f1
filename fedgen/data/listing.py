"""What every reader is asked and returns: labels and names at once, and pixels only on demand."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedgen.config.data import DataSettings
from fedgen.data import spool
from fedgen.data.classes import Labels
from fedgen.data.faults import Unreadable
from fedgen.data.images import Skipped
from fedgen.data.spool import Array, SpooledArray
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Form(NamedTuple):
    size: tuple[int, int]
    channels: int


@dataclass(frozen=True, slots=True)
class Frame:
    """Number `index` of the `count` images in the DICOM file that `content` fetches."""

    content: Callable[[], bytes]
    index: int
    count: int
    form: Form
    patient: str = field(repr=False)


# One image as stored: an encoded file, a frame, a Pillow image, an array, or a call that fetches one.
Stored = bytes | Frame | Image.Image | NDArray[Any] | Callable[[], Any]


@dataclass(frozen=True)
class Listing:
    """One split of one source. An array of `images` may have its channels first, last or not at all.

    A record without a person has None. Equal identifiers are one person only within one `namespace`.
    """

    origin: str
    images: Sequence[Stored] | Array
    labels: Labels | None
    files: Sequence[str] | None = None
    prefix: str = ""
    sites: Sequence[str | None] | None = None
    people: Sequence[str | None] | None = field(default=None, repr=False)
    forms: Sequence[Form | None] | None = None
    namespace: str = ""

    def __post_init__(self) -> None:
        if self.labels and len(self.labels.indices) != len(self.images):
            counts = f"{len(self.images):,} images but {len(self.labels.indices):,} labels"
            raise FedgenError(
                f"{self.origin} has {counts}; give one label per image, and the images along the first axis."
            )

    def subset(self, indices: NDArray[np.integer]) -> "Listing":
        def chosen(values: Any) -> Any:
            if isinstance(values, np.ndarray | SpooledArray):
                return spool.view(values, indices)
            return None if values is None else [values[at] for at in indices]

        labels = self.labels and replace(self.labels, indices=self.labels.indices[indices])
        parts = {key: chosen(getattr(self, key)) for key in ("images", "files", "sites", "people", "forms")}
        return replace(self, labels=labels, **parts)

    def name(self, index: int) -> str:
        return f"{self.prefix}{index if self.files is None else self.files[index]}"

    def site_of(self, index: int) -> str:
        return (self.sites[index] if self.sites else None) or self.origin

    def describe(self, index: int) -> str:
        """The record's name as the start of a sentence."""
        if self.files is None:
            return f"Image {index} of {self.origin}"
        return self.origin if self.origin.endswith(file := self.files[index]) else f"{file} in {self.origin}"


Source = dict[Split, Listing]  # an unsplit source is all "train"


@dataclass(frozen=True)
class Request:
    """How to read a source. Readers leave open files on `open_files`, and what they omit on `skipped`.

    `identifiers` has the number and the first spelling of each person met, by namespace and name.
    """

    settings: DataSettings
    progress: Progress
    need_labels: bool = True
    finds_people: bool = True
    for_training: bool = False
    at_site: bool = False  # a deployed one, which measures the `contrasts` of its images
    contrasts: list[int] = field(default_factory=list)
    open_files: ExitStack = field(default_factory=ExitStack)
    skipped: list[Skipped] = field(default_factory=list)
    identifiers: dict[tuple[str, str], tuple[int, str]] = field(default_factory=dict, repr=False)

    @property
    def need_people(self) -> bool:
        return self.for_training and self.settings.has_people

    def note(self, text: str) -> None:
        self.progress(Notice(text))

    def reject(self, name: str, described: str, problem: Unreadable) -> None:
        """Refuse a faulty record, or leave it out if the settings say so."""
        if self.settings.unreadable != "skip":
            raise problem.of(described, ", or set data.unreadable=skip")
        self.skipped.append(Skipped(name, problem.cause))
