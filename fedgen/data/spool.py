"""Arrays that need not fit in memory: a large one waits in a file, and is read a few rows at a time."""

import math
import secrets
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedgen import files, formatting

MOST_IN_MEMORY = 2**28
_BLOCK_BYTES = 2**20

Index = int | np.integer | slice | list[int] | NDArray[Any]


class SpooledArray:
    """Stands for the `rows` of an array. An index along its first axis gives a NumPy array of just those.

    `np.asarray`, pickling and an index along several axes read all its rows, and no others.
    """

    def __init__(self, whole: "NDArray[Any] | _NamelessFile", rows: NDArray[np.int64]) -> None:
        self._whole = whole
        self._rows = rows
        self.shape: tuple[int, ...] = (len(rows), *whole.shape[1:])
        self.dtype = whole.dtype

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> "SpooledArray":
        is_small = math.prod(shape) * np.dtype(dtype).itemsize <= MOST_IN_MEMORY
        return cls(np.empty(shape, dtype) if is_small else _NamelessFile(shape, dtype), np.arange(shape[0]))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Index) -> NDArray[Any]:
        return self[:][index] if isinstance(index, tuple) else self._whole[self._rows[index]]

    def __setitem__(self, index: Index, values: NDArray[Any]) -> None:
        self._whole[self._rows[index]] = values

    def __iter__(self) -> Iterator[NDArray[Any]]:
        for part in parts(self):
            yield from self[part]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)


Array = NDArray[Any] | SpooledArray


def view(array: Array, index: NDArray[Any]) -> SpooledArray:
    """These rows of `array`, which are neither read nor copied."""
    if isinstance(array, SpooledArray):
        return SpooledArray(array._whole, array._rows[index])
    return SpooledArray(array, np.arange(len(array))[index])


def parts(array: Array) -> Iterator[slice]:
    """Slices that cover `array` in order, each of about a megabyte or else one row."""
    size = max(1, _BLOCK_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))
    return (slice(start, min(start + size, len(array))) for start in range(0, len(array), size))


class _NamelessFile:
    """Rows in a file that the system deletes however the process ends.

    Deleted blocks stay on the disk, so they are encrypted, under a key that only this object has. The file is
    read and not mapped, as mapped pages count as the process's memory. It lies in the cache's folder, because
    the temporary one is often memory too.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        self.shape = shape
        self.dtype = np.dtype(dtype)
        self._row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self._folder = files.cache_folder()
        with files.writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            if (size := shape[0] * self._row_bytes) > (free := shutil.disk_usage(self._folder).free):
                raise files.WriteError(
                    f"{shape[0]:,} images need {formatting.size(size)} of temporary space in {self._folder}, "
                    f"which has {formatting.size(free)}; lower data.size, or set FEDGEN_CACHE elsewhere."
                )
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)
        # In this mode, encrypting and decrypting are the same.
        self._cipher = Cipher(algorithms.AES(secrets.token_bytes(16)), modes.CTR(bytes(16))).encryptor()
        self._lock = threading.Lock()

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        found = np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        with self._lock:
            for content in self._positioned(rows, found):
                self._cipher.update_into(self._file.read(self._row_bytes), content)
        return found

    def __setitem__(self, rows: NDArray[np.int64], values: NDArray[Any]) -> None:
        with self._lock, files.writing(self._folder):
            for content in self._positioned(rows, np.ascontiguousarray(values, self.dtype)):
                self._file.write(self._cipher.update(content))
            self._file.flush()

    def _positioned(self, rows: NDArray[np.int64], values: NDArray[Any]) -> Iterator[memoryview]:
        """The bytes of each of the `values`, with the file and the cipher's counter at its row."""
        contents = values.reshape(-1).view(np.uint8).reshape(rows.size, self._row_bytes)
        for row, content in zip(rows.ravel().tolist(), contents, strict=True):
            self._file.seek(row * self._row_bytes)
            self._cipher.reset_nonce((row << 64).to_bytes(16))
            yield content.data
