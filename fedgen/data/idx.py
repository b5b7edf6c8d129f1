"""IDX, the format of MNIST and its relatives."""

import gzip
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.data.images import ImageSet
from fedgen.data.splits import Splits, damaged, from_arrays, reading
from fedgen.errors import FedgenError

_NAME = re.compile(
    r"(?P<prefix>[^.].*[-_.])?(?P<split>train|t10k|test)[-_.](?P<part>images|labels)"
    r"([-_.]idx\d?)?([-_.]ubyte)?(\.gz)?"
)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"


def read_folder(folder: Path) -> Splits:
    """The IDX files in `folder`, or else in its `raw` subfolder, where torchvision keeps them."""
    with reading(folder):
        files = _find(folder)
        if not files and (folder / "raw").is_dir():
            files = _find(folder / "raw")
    if not files:
        raise FedgenError(
            f"{folder} holds no IDX files such as train-images-idx3-ubyte.gz; "
            "give a folder that does, or an .npz file."
        )
    return Splits(_split(files, "train"), _split(files, "test"))


def read_pair(images: Path, labels: Path) -> ImageSet:
    return from_arrays(_array(images), _array(labels), None, images.parent)


def _find(folder: Path) -> dict[tuple[str, str], Path]:
    """Files by split and part. Sorting puts an unpacked file before its packed twin, and the first wins."""
    files: dict[tuple[str, str], Path] = {}
    prefixes = set()
    for path in sorted(folder.iterdir()):
        if (match := _NAME.fullmatch(path.name.lower())) and path.is_file():
            split = "train" if match["split"] == "train" else "test"
            files.setdefault((split, match["part"]), path)
            prefixes.add(match["prefix"])
    if len(prefixes) > 1:
        raise FedgenError(f"{folder} holds the IDX files of several data sets; keep one data set per folder.")
    return files


def _split(files: dict[tuple[str, str], Path], split: str) -> ImageSet | None:
    images, labels = files.get((split, "images")), files.get((split, "labels"))
    if images and labels:
        return read_pair(images, labels)
    if lone := images or labels:
        raise FedgenError(
            f"{lone} has no file of {'labels' if images else 'images'} beside it; add the missing file."
        )
    return None


def _array(path: Path) -> NDArray[Any]:
    with reading(path):
        content = path.read_bytes()
        # Browsers unpack downloads without renaming them, so the suffix proves nothing.
        if content.startswith(_GZIP_MAGIC):
            content = gzip.decompress(content)
        if len(content) < 4:
            raise damaged(path)
        if content[:2] != b"\0\0" or content[2] not in _TYPES or not 1 <= content[3] <= 4:
            raise FedgenError(f"{path} is not an IDX file; copy or download it again.")
        dtype, start = np.dtype(_TYPES[content[2]]), 4 + 4 * content[3]
        shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
        if len(content) != start + math.prod(shape) * dtype.itemsize:
            raise damaged(path)
        return np.frombuffer(content, dtype, offset=start).reshape(shape).copy()
