"""What every reader returns: a source's labels and names at once, and its pixels only on demand."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray
from PIL import Image

from fedgen.config.data import DataSettings
from fedgen.data.classes import Labels
from fedgen.data.images import Skipped
from fedgen.progress import Progress

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


@dataclass(frozen=True)
class Form:
    """An upright image's height and width, and whether it is stored in colour."""

    size: tuple[int, int]
    colour: bool


@dataclass(frozen=True, slots=True)
class Frame:
    """Number `index` of the `count` images in the DICOM file that `content` fetches."""

    name: str
    content: Callable[[], bytes]
    index: int
    count: int
    form: Form
    patient: str = field(repr=False)


# One image as stored: an encoded file, a call that fetches one, a frame, a Pillow image, or an array.
Stored = bytes | Callable[[], bytes] | Frame | Image.Image | NDArray[Any]


@dataclass(frozen=True)
class Stack:
    """Images of one form, in blocks of n×H×W×C."""

    count: int
    form: Form
    blocks: Callable[[], Iterable[NDArray[Any]]]


@dataclass(frozen=True)
class Singles:
    """Images that may differ in form. `forms` is given where the reader has seen them already."""

    count: int
    each: Callable[[], Iterable[Stored]]
    forms: Counter[Form] | None = None


@dataclass(frozen=True)
class Listing:
    """One split of one source. Records without `files` are known by `prefix` and their number.

    `labels` is None only if none were asked for. `sites` holds a table's site column. `people` holds the
    identifiers that `data.group` finds, with None for a record that has none.
    """

    origin: str
    pixels: Stack | Singles
    labels: Labels | None
    files: Sequence[str] | None = None
    prefix: str = ""
    sites: Sequence[str | None] | None = None
    people: Sequence[str | None] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return self.pixels.count

    def name(self, index: int) -> str:
        return f"{self.prefix}{index if self.files is None else self.files[index]}"

    def describe(self, index: int) -> str:
        """The record's name as the start of a sentence."""
        if self.files is None:
            return f"Image {index} of {self.origin}"
        file = self.files[index]
        return self.origin if self.origin.endswith(file) else f"{file} in {self.origin}"

    def required_labels(self) -> Labels:
        if self.labels is None:
            raise ValueError(f"{self.origin} was listed without its labels")
        return self.labels


@dataclass(frozen=True)
class Source:
    """An unsplit source is all "train". `skipped` holds the images that belong to no split."""

    splits: dict[Split, Listing]
    skipped: tuple[Skipped, ...] = ()


@dataclass(frozen=True)
class Request:
    """How a source is to be read. Readers leave their open files on `open_files`.

    An inferred size serves an encoder of this `resolution`, if there is one.
    """

    settings: DataSettings
    need_labels: bool
    progress: Progress
    open_files: ExitStack
    for_training: bool = False
    resolution: int | None = None

    @property
    def need_people(self) -> bool:
        return self.for_training and self.settings.group is not None
