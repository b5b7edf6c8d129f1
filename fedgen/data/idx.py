"""IDX, the format of MNIST and its relatives."""

import gzip
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.data.arrays import from_arrays, read_labels
from fedgen.data.faults import damaged, limit_expansion, reading
from fedgen.data.listing import Listing, Source, Split
from fedgen.errors import FedgenError

_NAME = re.compile(
    r"(?P<prefix>[^.].*[-_.])?(?P<split>train|t10k|test)[-_.](?P<part>images|labels)"
    r"([-_.]idx\d?)?([-_.]ubyte)?(\.gz)?"
)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"


def read_folder(folder: Path, need_labels: bool = True) -> Source | None:
    """The IDX files in `folder`, or else in its `raw` subfolder, where torchvision keeps them."""
    with reading(folder):
        files = _find(folder)
        if not files and (folder / "raw").is_dir():
            files = _find(folder / "raw")
    splits: dict[Split, Listing] = {}
    for split, _ in files:
        images, labels = files.get((split, "images")), files.get((split, "labels"))
        if not images or (need_labels and not labels):
            raise FedgenError(
                f"{images or labels} has no file of {'labels' if images else 'images'} beside it; "
                "add the missing file."
            )
        if split not in splits:
            splits[split] = read_pair(images, labels if need_labels else None, split)
    return Source(splits) if splits else None


def read_pair(images: Path, labels: Path | None, split: Split) -> Listing:
    named = read_labels(_array(labels), None, str(labels)) if labels else None
    return from_arrays(_array(images), named, str(images.parent), f"{split}/")


def _find(folder: Path) -> dict[tuple[Split, str], Path]:
    """Files by split and part. Sorting puts an unpacked file before its packed twin, and the first wins."""
    files: dict[tuple[Split, str], Path] = {}
    prefixes = set()
    for path in sorted(folder.iterdir(), key=str):
        if (match := _NAME.fullmatch(path.name.lower())) and path.is_file():
            split: Split = "train" if match["split"] == "train" else "test"
            files.setdefault((split, match["part"]), path)
            prefixes.add(match["prefix"])
    if len(prefixes) > 1:
        raise FedgenError(f"{folder} holds the IDX files of several data sets; keep one data set per folder.")
    return files


def _array(path: Path) -> NDArray[Any]:
    with reading(path), path.open("rb") as stored:
        # Browsers unpack downloads without renaming them, so the suffix proves nothing.
        packed = stored.peek(2).startswith(_GZIP_MAGIC)
        file = gzip.GzipFile(fileobj=stored) if packed else stored
        if len(head := file.read(4)) < 4:
            raise damaged(path)
        if head[:2] != b"\0\0" or head[2] not in _TYPES or not 1 <= head[3] <= 4:
            raise FedgenError(f"{path} is not an IDX file; copy or download it again.")
        if len(sides := file.read(4 * head[3])) < 4 * head[3]:
            raise damaged(path)
        dtype, shape = np.dtype(_TYPES[head[2]]), np.frombuffer(sides, ">u4").tolist()
        length = math.prod(shape) * dtype.itemsize
        if packed:
            limit_expansion(path, length)
        elif length > path.stat().st_size:
            raise damaged(path)
        if len(content := file.read(length + 1)) != length:
            raise damaged(path)
        return np.frombuffer(content, dtype).reshape(shape)
