"""NumPy archives: MedMNIST's layout, and fedgen's own of `images`, `labels` and `classes`."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedgen.data import groups
from fedgen.data.arrays import block_length, channels_last, paired, read_labels, stack_form, texts
from fedgen.data.classes import Labels
from fedgen.data.faults import brief, damaged, limit_expansion, reading
from fedgen.data.images import ImageSet
from fedgen.data.listing import SPLITS, Listing, Source, Split, Stack
from fedgen.data.tables import words
from fedgen.data.tree import open_zip
from fedgen.errors import FedgenError
from fedgen.files import atomic

FORMAT = 1

Kind = Literal["real", "synthetic"]


def write_npz(path: Path, images: ImageSet, kind: Kind | None = None, beside: Mapping[str, Any] = {}) -> None:
    """`kind` goes in the zip's comment. Only the file's owner may read real images."""
    arrays: dict[str, Any] = {
        "images": images.images,
        "labels": images.labels,
        "classes": np.array(images.classes, dtype=np.str_),
        "format": np.int64(FORMAT),
        **beside,
    }
    if images.files is not None:
        arrays["files"] = np.array(images.files, dtype=np.str_)
    if images.people is not None:
        arrays["people"] = images.people
    with atomic(path, owner_only=kind == "real") as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = _mark(kind) if kind else b""
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def is_marked(path: Path, kind: Kind) -> bool:
    with open_zip(path) as archive:
        return archive.comment == _mark(kind)


def _mark(kind: Kind) -> bytes:
    return f"fedgen: {kind} images".encode()


def read_npz(path: Path) -> ImageSet:
    """Read what `write_npz` wrote."""
    with _open(path) as archive:
        if not archive.names.issuperset({"images", "labels"}):
            raise archive.lacks("images and labels")
        labels, images = archive.labels(""), archive.array("images")
        files = tuple(texts(archive.array("files"))) if "files" in archive.names else None
        people = archive.array("people") if "people" in archive.names else None
    stack_form(images.shape, images.dtype, str(path))
    if images.dtype != np.uint8 or len(images) != len(labels.indices):
        raise damaged(path)
    return ImageSet(channels_last(images), labels.indices, labels.classes, files, people)


def read_source(path: Path, need_labels: bool = True, group: str | None = None) -> Source:
    """Either layout. The images stay in the file until they are converted, a block at a time."""
    splits: dict[Split, Listing] = {}
    with _open(path) as archive:
        for split in SPLITS:
            plain = split == "train" and archive.names.isdisjoint({"train_images", "train_labels"})
            prefix = "" if plain else f"{split}_"
            if (listing := archive.listing(prefix, need_labels)) is not None:
                people = archive.people(f"{prefix}{group}", len(listing)) if group and need_labels else None
                splits[split] = replace(listing, people=people)
        if not splits:
            raise archive.lacks("images and labels, or train_images and train_labels")
    return Source(splits)


@dataclass(frozen=True)
class _Archive:
    path: Path
    members: zipfile.ZipFile
    names: frozenset[str]

    def listing(self, prefix: str, need_labels: bool) -> Listing | None:
        images, labels = f"{prefix}images", f"{prefix}labels"
        if self.names.isdisjoint({images, labels}):
            return None
        if images not in self.names or (need_labels and labels not in self.names):
            raise self.lacks(f"both {images} and {labels}")
        with self.member(images) as (_, shape, _, dtype):
            form = stack_form(shape, dtype, str(self.path))
        stack = Stack(shape[0], form, partial(_blocks, self.path, images))
        named = self.labels(prefix) if need_labels else None
        return paired(Listing(str(self.path), stack, named, prefix=prefix.replace("_", "/")))

    def labels(self, prefix: str) -> Labels:
        return read_labels(self.array(f"{prefix}labels"), self.classes(), str(self.path))

    def people(self, name: str, count: int) -> list[str | None] | None:
        if name not in self.names:
            return None
        array = self.array(name)
        if array.shape not in ((count,), (count, 1)) or array.dtype.kind not in "USiuf":
            raise FedgenError(
                f"The array {name!r} in {self.path} does not list the people of {count:,} images; "
                "store one name or number per image."
            )
        return [groups.person(words.value(text.strip())) for text in texts(array.reshape(-1))]

    def classes(self) -> list[str] | None:
        if "classes" not in self.names:
            return None
        array = self.array("classes")
        if array.ndim != 1 or array.dtype.kind not in "USiu":
            raise FedgenError(f"The classes in {self.path} are not a list of names; store one per class.")
        return texts(array)

    def array(self, name: str) -> NDArray[Any]:
        with self.member(name) as (file, *_):
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)

    @contextmanager
    def member(self, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[Any]]]:
        """The file at its first value, then the shape, whether it is in Fortran order, and the type."""
        npy, entry = np.lib.format, self.members.getinfo(f"{name}.npy")
        try:
            with self.members.open(entry) as file:
                header = (
                    npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
                )
                shape, fortran, dtype = header(file)
                if dtype.hasobject:
                    raise FedgenError(
                        f"The array {name!r} in {self.path} needs pickle, which can run code; "
                        "save it as a plain array of numbers or strings."
                    )
                # Reading the values then reaches the member's end, where its checksum is verified.
                if file.tell() + math.prod(shape) * dtype.itemsize != entry.file_size:
                    raise damaged(self.path)
                yield file, shape, fortran, dtype
        except (ValueError, TypeError, SyntaxError, TokenError, RuntimeError) as error:
            raise damaged(self.path) from error

    def lacks(self, wanted: str) -> FedgenError:
        found = brief(sorted(self.names), 10) or "no arrays"
        return FedgenError(f"{self.path} holds {found}; save it with arrays named {wanted}.")


def _blocks(path: Path, name: str) -> Iterator[NDArray[Any]]:
    with _open(path) as archive, archive.member(name) as (file, shape, fortran, dtype):
        # In Fortran order, every image is spread over the whole file.
        step = shape[0] if fortran else block_length(shape)
        for start in range(0, shape[0], step):
            block = (min(step, shape[0] - start), *shape[1:])
            values = np.frombuffer(file.read(math.prod(block) * dtype.itemsize), dtype)
            yield channels_last(values.reshape(block, order="F" if fortran else "C"))


@contextmanager
def _open(path: Path) -> Iterator[_Archive]:
    with reading(path), open_zip(path) as members:
        limit_expansion(path, sum(member.file_size for member in members.infolist()))
        names = frozenset(name[:-4] for name in members.namelist() if name.endswith(".npy"))
        archive = _Archive(path, members, names)
        if "format" in names and archive.array("format").tolist() != FORMAT:
            raise FedgenError(f"{path} is not in format {FORMAT}; upgrade fedgen to read it.")
        yield archive
