"""The in-memory forms that every source is read into."""

import hashlib
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image


@dataclass(frozen=True, eq=False)
class EncoderFeatures:
    """A row of `values` for each image, from the pretrained encoder that `encoding` describes."""

    values: NDArray[np.float16]
    encoding: str


@dataclass(frozen=True, eq=False)
class ImageSet:
    """`images` is uint8 N×H×W×C; `labels` is int64 N and indexes `classes`.

    `files` says where each image came from, relative to its source and with forward slashes. `people`
    has one number for each image, and equal numbers are one person. A negative one stands for a file that
    names nobody.
    """

    images: NDArray[np.uint8]
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    files: tuple[str, ...] | None = None
    people: NDArray[np.int64] | None = None
    features: EncoderFeatures | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def size(self) -> tuple[int, int]:
        return self.images.shape[1], self.images.shape[2]

    @property
    def channels(self) -> int:
        return self.images.shape[3]

    def subset(self, indices: NDArray[np.integer]) -> "ImageSet":
        files = self.files and tuple(self.files[index] for index in np.arange(len(self))[indices])
        people = None if self.people is None else self.people[indices]
        features = self.features and EncoderFeatures(self.features.values[indices], self.features.encoding)
        return ImageSet(self.images[indices], self.labels[indices], self.classes, files, people, features)

    def where(self, chosen: NDArray[np.bool_]) -> "ImageSet":
        """As `subset`, but the pixels are not copied if all are chosen."""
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
        digest = hashlib.sha256(repr((self.images.shape, self.classes)).encode())
        for array in (self.images, self.labels, self.people):
            if array is not None:
                digest.update(np.ascontiguousarray(array).ravel().data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Skipped:
    """A file that was left out. `cause` completes a sentence that starts with the file's name."""

    file: str
    cause: str


def to_picture(pixels: NDArray[np.uint8]) -> Image.Image:
    """`pixels` is H×W×C."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def fit(picture: Image.Image, size: tuple[int, int], channels: int) -> NDArray[np.uint8]:
    """One picture as H×W×C, stretched to `size` (height, width) with antialiasing."""
    fitted = picture if picture.mode == (mode := "L" if channels == 1 else "RGB") else picture.convert(mode)
    if fitted.size != size[::-1]:
        fitted = fitted.resize((size[1], size[0]), Image.Resampling.BICUBIC)
    return np.asarray(fitted).reshape(*size, channels)
