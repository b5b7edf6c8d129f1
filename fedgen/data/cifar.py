"""CIFAR-10's binary batches, read straight from their tarball."""

import tarfile
from pathlib import Path, PurePosixPath

import numpy as np

from fedgen.data.images import ImageSet
from fedgen.data.splits import Splits, damaged, from_arrays, reading

_TRAIN = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
_TEST = "test_batch.bin"
_RECORD_BYTES = 1 + 3 * 32 * 32


def read_tarball(path: Path) -> Splits:
    batches = {}
    with reading(path), tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in (*_TRAIN, _TEST) and member.isfile() and (file := archive.extractfile(member)):
                batches[name] = file.read()
    if len(batches) != len(_TRAIN) + 1 or any(len(batch) % _RECORD_BYTES for batch in batches.values()):
        raise damaged(path)
    train = b"".join(batches.pop(name) for name in _TRAIN)
    return Splits(_decode(train, path), _decode(batches[_TEST], path))


def _decode(content: bytes, origin: Path) -> ImageSet:
    """A record is a label byte, then the red, green and blue planes."""
    records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD_BYTES)
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return from_arrays(images, records[:, 0], None, origin)
