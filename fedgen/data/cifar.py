"""The binary batches of CIFAR-10 and CIFAR-100, in their folder or straight from their tarball."""

import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from fedgen.data.arrays import from_arrays, read_labels
from fedgen.data.faults import damaged, limit_expansion, reading
from fedgen.data.listing import Listing, Source, Split
from fedgen.errors import FedgenError

_SHAPE = (3, 32, 32)
_PIXEL_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class _Edition:
    """A record is `label_bytes`, of which the last is the class, then the red, green and blue planes."""

    folder: str
    train: tuple[str, ...]
    test: str
    names: str
    label_bytes: int


_EDITIONS = (
    _Edition(
        "cifar-10-batches-bin",
        tuple(f"data_batch_{number}.bin" for number in range(1, 6)),
        "test_batch.bin",
        "batches.meta.txt",
        1,
    ),
    _Edition("cifar-100-binary", ("train.bin",), "test.bin", "fine_label_names.txt", 2),
)
_BATCHES = {name for edition in _EDITIONS for name in (*edition.train, edition.test)}
_FILES = _BATCHES | {edition.names for edition in _EDITIONS}


def read_folder(folder: Path) -> Source | None:
    """The batches in `folder`, or in the subfolder that the tarball unpacks to."""
    with reading(folder):
        for place in (folder, *(folder / edition.folder for edition in _EDITIONS)):
            if any((place / name).is_file() for name in _BATCHES):
                present = [name for name in _FILES if (place / name).is_file()]
                return _read({name: (place / name).read_bytes() for name in present}, place)
    return None


def read_tarball(path: Path) -> Source:
    files, unpacked = {}, 0
    with reading(path), tarfile.open(path) as archive:
        for member in archive:
            unpacked += member.size
            limit_expansion(path, unpacked)
            name = PurePosixPath(member.name).name
            if name in _FILES and member.isfile() and (file := archive.extractfile(member)):
                files[name] = file.read()
    if _BATCHES.isdisjoint(files):
        raise FedgenError(
            f"{path} holds no CIFAR binary batches; unpack it if it holds images, "
            "or fetch CIFAR's binary version, since the Python one needs pickle."
        )
    return _read(files, path)


def _read(files: Mapping[str, bytes], origin: Path) -> Source:
    edition = next(one for one in _EDITIONS if files.keys() & {*one.train, one.test})
    classes = files.get(edition.names, b"").decode(errors="replace").split() or None
    batches: dict[Split, Sequence[str]] = {"train": edition.train, "test": [edition.test]}
    splits: dict[Split, Listing] = {}
    for split, names in batches.items():
        if files.keys().isdisjoint(names):
            continue
        length = edition.label_bytes + _PIXEL_BYTES
        if any(name not in files or len(files[name]) % length for name in names):
            raise damaged(origin)
        records = np.frombuffer(b"".join(files[name] for name in names), np.uint8).reshape(-1, length)
        labels = read_labels(records[:, edition.label_bytes - 1], classes, str(origin))
        images = records[:, edition.label_bytes :].reshape(-1, *_SHAPE)
        splits[split] = from_arrays(images, labels, str(origin), f"{split}/")
    return Source(splits)
