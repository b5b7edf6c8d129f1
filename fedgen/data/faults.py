"""The limits on what is read, and the wording of a failed read."""

import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedgen.errors import FedgenError
from fedgen.formatting import listing

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 2**30
MAX_EXPANSION = 200
# An archive may unpack to this much whatever its own size: masks and drawings shrink enormously.
FREE_EXPANSION_BYTES = 2**32

UNPACKING_ERRORS = (
    EOFError,
    zlib.error,
    lzma.LZMAError,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
    tarfile.TarError,
)


class Unreadable(Exception):
    """One image cannot be used. `cause` completes a sentence that starts with the image's name."""

    def __init__(self, cause: str, remedy: str = "replace or remove it") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


def damaged(path: Path) -> FedgenError:
    return FedgenError(f"{path} is cut off or damaged; copy or download it again.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read or unpack `path` into one clear sentence."""
    try:
        yield
    except UNPACKING_ERRORS as error:
        raise damaged(path) from error
    except MemoryError as error:
        raise FedgenError(f"{path} does not fit in memory; use fewer or smaller images.") from error
    except OSError as error:
        raise FedgenError(
            f"Cannot read {path} ({error.strerror or error}); check the path and its permissions."
        ) from error


def limit_expansion(archive: Path, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * archive.stat().st_size):
        raise FedgenError(
            f"{archive} would unpack to {unpacked_bytes / 2**30:,.0f} GiB, over {MAX_EXPANSION} times its "
            "own size; if you trust it, store its contents without compression."
        )


def limit_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise too_many_pixels()


def too_many_pixels() -> Unreadable:
    return Unreadable(f"has more than {MAX_PIXELS:,} pixels", "reduce it or cut it into tiles")


def too_large() -> Unreadable:
    return Unreadable(f"is larger than {MAX_FILE_BYTES // 2**30} GiB", "reduce it or cut it into tiles")


def brief(names: Sequence[str], shown: int = 3) -> str:
    return listing(names, shown)
