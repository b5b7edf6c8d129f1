"""NumPy archives: MedMNIST's layout, and fedgen's own of `images`, `labels` and `classes`."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.data.classes import require_distinct
from fedgen.data.images import ImageSet
from fedgen.data.splits import Splits, damaged, from_arrays, reading
from fedgen.errors import FedgenError
from fedgen.files import atomic

FORMAT = 1


def write_npz(path: Path, images: ImageSet) -> None:
    with atomic(path) as file:
        np.savez(
            file,
            images=images.images,
            labels=images.labels,
            classes=np.array(images.classes, dtype=np.str_),
            format=np.int64(FORMAT),
        )


def read_npz(path: Path) -> ImageSet:
    """Read what `write_npz` wrote."""
    with _open(path) as archive:
        images = archive.split("")
        if images is None:
            raise archive.lacks("images and labels")
        return images


def read_splits(path: Path) -> Splits:
    """Read either layout. The `val_` arrays are read only to stand in for missing `test_` ones."""
    with _open(path) as archive:
        train = archive.split("train_") or archive.split("")
        test = archive.split("test_") or archive.split("val_")
        if train is None and not archive.names & {"train_images", "test_images", "val_images"}:
            raise archive.lacks("images and labels, or train_images and train_labels")
        return Splits(train, test)


@dataclass(frozen=True)
class _Archive:
    path: Path
    members: zipfile.ZipFile
    names: frozenset[str]

    def split(self, prefix: str) -> ImageSet | None:
        images, labels = f"{prefix}images", f"{prefix}labels"
        if self.names.isdisjoint({images, labels}):
            return None
        if not self.names.issuperset({images, labels}):
            raise self.lacks(f"both {images} and {labels}")
        return from_arrays(self.array(images), self.array(labels), self.classes(), self.path)

    def classes(self) -> tuple[str, ...] | None:
        if "classes" not in self.names:
            return None
        array = self.array("classes")
        if array.ndim != 1 or array.dtype.kind not in "USiu":
            raise FedgenError(f"The classes in {self.path} are not a list of names; store one per class.")
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8", "replace")
        classes = tuple(str(name).strip() for name in array)
        require_distinct(classes, str(self.path))
        return classes

    def array(self, name: str) -> NDArray[Any]:
        try:
            with self.members.open(f"{name}.npy") as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                # A member's checksum is verified only once it has been read to its end.
                if member.read(1):
                    raise damaged(self.path)
                return array
        except (ValueError, TypeError, SyntaxError, TokenError, RuntimeError) as error:
            if "allow_pickle" not in str(error):
                raise damaged(self.path) from error
            raise FedgenError(
                f"The array {name!r} in {self.path} needs pickle, which can run code; "
                "save it as a plain array of numbers or strings."
            ) from error

    def lacks(self, wanted: str) -> FedgenError:
        found = ", ".join(repr(name) for name in sorted(self.names)[:10]) or "no arrays"
        return FedgenError(f"{self.path} holds {found}; save it with arrays named {wanted}.")


@contextmanager
def _open(path: Path) -> Iterator[_Archive]:
    with reading(path):
        try:
            members = zipfile.ZipFile(path)
        except (NotImplementedError, ValueError) as error:
            raise damaged(path) from error
        with members:
            names = frozenset(name[:-4] for name in members.namelist() if name.endswith(".npy"))
            archive = _Archive(path, members, names)
            if "format" in names and archive.array("format").tolist() != FORMAT:
                raise FedgenError(f"{path} is not in format {FORMAT}; upgrade fedgen to read it.")
            yield archive
