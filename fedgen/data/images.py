"""The forms that every source is read into."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedgen.data import spool
from fedgen.data.spool import Array

_SHORTEST_SIDE = 4


@dataclass(frozen=True, eq=False)
class EncoderFeatures:
    """A row of `values` for each image, from the pretrained encoder that `encoding` describes."""

    values: NDArray[np.float16]
    encoding: str


@dataclass(frozen=True, eq=False)
class ImageSet:
    """`images` is uint8 N×H×W×C, and may be larger than memory; `labels` is int64 N and indexes `classes`.

    `files` says where each image came from, relative to its source and with forward slashes. `people`
    has one number for each image, and equal numbers are one person. A negative one stands for a file that
    names nobody. Labelled images from a source have `marks`, which are equal where their pixels are.
    """

    images: Array
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    files: tuple[str, ...] | None = None
    people: NDArray[np.int64] | None = None
    features: EncoderFeatures | None = None
    marks: tuple[bytes, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def size(self) -> tuple[int, int]:
        return self.images.shape[1], self.images.shape[2]

    @property
    def channels(self) -> int:
        return self.images.shape[3]

    def subset(self, indices: NDArray[np.integer]) -> "ImageSet":
        """It shares this set's pixels."""
        rows = np.arange(len(self))[indices].tolist()
        files = self.files and tuple(self.files[row] for row in rows)
        marks = self.marks and tuple(self.marks[row] for row in rows)
        people = None if self.people is None else self.people[indices]
        features = self.features and EncoderFeatures(self.features.values[indices], self.features.encoding)
        images = spool.view(self.images, indices)
        return ImageSet(images, self.labels[indices], self.classes, files, people, features, marks)

    def where(self, chosen: NDArray[np.bool_]) -> "ImageSet":
        return self if chosen.all() else self.subset(np.flatnonzero(chosen))

    @property
    def named_unit(self) -> Literal["record", "group", "auto"]:
        """What `privacy.unit=auto` comes to here. It stays `auto` if only some images name their person."""
        if self.people is None:
            return "record"
        return "group" if (self.people >= 0).all() else "auto"

    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.labels, minlength=len(self.classes))

    def fingerprint(self) -> str:
        """A hash of the pixels, labels, classes and people. It is as private as the images."""
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        return self.fingerprints([self.people])[0]

    def fingerprints(self, peoples: Sequence[NDArray[np.int64] | None]) -> tuple[str, ...]:
        """Those that it would have with each of these as its `people`. The pixels are read once."""
        shared = hashlib.sha256(repr((self.images.shape, self.classes)).encode())
        for part in spool.parts(self.images):
            shared.update(np.ascontiguousarray(self.images[part]).data)
        shared.update(self.labels.tobytes())
        found = []
        for people in peoples:
            digest = shared.copy()
            digest.update(b"" if people is None else people.tobytes())
            found.append(digest.hexdigest())
        return tuple(found)


@dataclass(frozen=True)
class Skipped:
    """A file that was left out. `cause` completes a sentence that starts with the file's name."""

    file: str
    cause: str


def to_picture(pixels: NDArray[np.uint8]) -> Image.Image:
    """`pixels` is H×W×C."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def within(size: tuple[int, int], side: int) -> tuple[int, int]:
    """The `size`, reduced in proportion until neither of its sides is above `side`."""
    shrink = min(1.0, side / max(size))
    height, width = (max(min(one, _SHORTEST_SIDE), round(one * shrink)) for one in size)
    return height, width


def resized(images: Array, size: tuple[int, int]) -> Array:
    """N×H×W×C at another `size`."""
    if images.shape[1:3] == size:
        return images
    found = spool.SpooledArray.empty((len(images), *size, images.shape[3]))
    for at, image in enumerate(images):
        found[at] = fit(to_picture(image), size, images.shape[3])
    return found


def fit(picture: Image.Image, size: tuple[int, int], channels: int) -> NDArray[np.uint8]:
    """One picture as H×W×C, stretched to `size` (height, width) with antialiasing."""
    fitted = picture if picture.mode == (mode := "L" if channels == 1 else "RGB") else picture.convert(mode)
    if fitted.size != size[::-1]:
        fitted = fitted.resize((size[1], size[0]), Image.Resampling.BICUBIC)
    return np.asarray(fitted).reshape(*size, channels)
