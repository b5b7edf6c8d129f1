"""The binary formats of the classic benchmarks: IDX, for MNIST and its relatives, and CIFAR's batches."""

import gzip
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.data.faults import damaged, limit_expansion, reading
from fedgen.data.listing import SPLITS, Request, Source
from fedgen.data.readers.arrays import from_arrays, read_labels
from fedgen.data.readers.files import File
from fedgen.errors import FedgenError

_IDX = re.compile(r"(.*[-_./]|)(train|t10k|test)[-_.](images|labels)([-_.]idx\d?)?([-_.]ubyte)?(\.gz)?")
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# CIFAR's batches, its class names, and the bytes before a record's planes, of which the last is the class.
_CIFAR = (
    ({"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}, "batches.meta.txt", 1),
    ({"train": ["train"], "test": ["test"]}, "fine_label_names.txt", 2),
)


def read_idx(path: Path, files: Sequence[File], request: Request) -> Source:
    """The IDX files nearest the top, if any. An unpacked file comes before its packed twin, and wins."""
    found = {one: match for one in files if (match := _IDX.fullmatch(one.name.lower()))}
    depth = min([2, *(one.name.count("/") for one in found)])
    source = Source()
    found = {one: match for one, match in reversed(found.items()) if one.name.count("/") == depth}
    if len({match[1] for match in found.values()}) > 1:
        raise FedgenError(f"{path} holds the IDX files of several data sets; keep one data set per folder.")
    for split in SPLITS:
        parts = {match[3]: one for one, match in found.items() if match[2].replace("t10k", "test") == split}
        if lacking := parts and {"images", "labels" if request.need_labels else "images"} - parts.keys():
            name = next(iter(parts.values())).name
            raise FedgenError(f"{path / name} has no file of {min(lacking)} beside it; add the missing file.")
        if parts:
            labels = read_labels(_array(parts["labels"]), None, str(path)) if request.need_labels else None
            images = _array(parts["images"])
            is_emnist = parts["images"].base.startswith("emnist-")
            images = images.swapaxes(1, -1) if is_emnist else images  # EMNIST stores them by columns
            source[split] = from_arrays(images, labels, str(path), f"{split}/")
    return source


def read_cifar(path: Path, files: Sequence[File]) -> Source:
    named = {one.base: one for one in files if one.name.count("/") < 2}
    source = Source()
    for (batches, listed, skip), split in ((edition, split) for edition in _CIFAR for split in SPLITS):
        if any(f"{name}.bin" in named for name in batches.get(split, ())):
            with reading(path, KeyError, ValueError):
                parts = [np.frombuffer(named[f"{name}.bin"].fetch(-1), np.uint8) for name in batches[split]]
                records = np.concatenate([part.reshape(-1, skip + 3 * 32 * 32) for part in parts])
                classes = named[listed].fetch(-1).decode().split() if listed in named else None
            labels = read_labels(records[:, skip - 1], classes, str(path))
            images = records[:, skip:].reshape(-1, 3, 32, 32)
            source[split] = from_arrays(images, labels, str(path), f"{split}/")
    return source


def _array(stored: File) -> NDArray[Any]:
    with reading(name := stored.path or stored.name, IndexError, ValueError), stored.stream() as stream:
        # Browsers unpack downloads without renaming them, so the suffix proves nothing.
        packed = stream.read(2) == b"\x1f\x8b"
        size = stream.seek(0, 2)
        _ = stream.seek(0)
        head = (file := gzip.GzipFile(fileobj=stream) if packed else stream).read(4)
        if head[2] not in _TYPES or head[:2] != b"\0\0" or not 1 <= head[3] <= 4:
            raise FedgenError(f"{name} is not an IDX file; copy or download it again.")
        shape = np.frombuffer(file.read(4 * head[3]), ">u4", head[3]).tolist()
        dtype = np.dtype(_TYPES[head[2]])
        if (length := math.prod(shape) * dtype.itemsize) > size and not packed:
            raise damaged(name)
        limit_expansion(name, length, size)
        return np.frombuffer(file.read(length + 1), dtype).reshape(shape)
