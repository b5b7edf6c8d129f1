"""The limits on what is read, and the wording of a failed read."""

import shlex
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from gzip import BadGzipFile
from lzma import LZMAError
from tarfile import TarError
from zipfile import BadZipFile

from PIL import Image

from fedgen.errors import FedgenError
from fedgen.formatting import listing

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 2**30
MAX_EXPANSION = 200
# An archive may unpack to this much whatever its own size: masks and drawings shrink enormously.
FREE_EXPANSION_BYTES = 2**32

UNPACKING_ERRORS: tuple[type[Exception], ...] = (EOFError, zlib.error, LZMAError)
UNPACKING_ERRORS += (BadGzipFile, BadZipFile, TarError)
AS_ARRAYS = "give the images and labels as arrays, in Python or in an .npz"


class Unreadable(Exception):
    """One image cannot be used. `cause` completes a sentence that starts with the image's name."""

    def __init__(self, cause: str, remedy: str = "replace or remove it") -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy

    def of(self, name: object, more: str = "") -> FedgenError:
        return FedgenError(f"{name} {self.cause}; {self.remedy}{more}.")


def damaged(path: object) -> FedgenError:
    return FedgenError(f"{path} is cut off or damaged; copy or download it again.")


@contextmanager
def reading(path: object, *signs_of_damage: type[Exception]) -> Iterator[None]:
    """Turn a failure to read or unpack `path` into one clear sentence."""
    try:
        yield
    except FedgenError:
        raise
    except Unreadable as problem:
        raise problem.of(path) from problem
    except MemoryError as error:
        raise FedgenError(f"{path} does not fit in memory; use fewer or smaller images.") from error
    except UNPACKING_ERRORS + signs_of_damage as error:
        raise damaged(path) from error
    except OSError as error:
        cause = error.strerror or error
        raise FedgenError(f"Cannot read {path} ({cause}); check the path and its permissions.") from error


@contextmanager
def decoding_errors() -> Iterator[None]:
    """Decoders answer damaged files with warnings and exceptions of all kinds, which may quote tags."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (Unreadable, FedgenError, MemoryError):
        raise
    except Image.DecompressionBombError:
        limit_pixels(MAX_PIXELS, 2)
    except Exception:
        raise Unreadable("is cut off or damaged") from None


def limit_expansion(archive: object, unpacked_bytes: int, size: int) -> None:
    if unpacked_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * size):
        cause = f"would unpack to {unpacked_bytes / 2**30:,.0f} GiB, over {MAX_EXPANSION} times its own size"
        raise FedgenError(f"{archive} {cause}; if you trust it, store its contents without compression.")


def limit_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise Unreadable(f"has more than {MAX_PIXELS:,} pixels", "reduce it or cut it into tiles")


def limit_bytes(count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise Unreadable(f"is larger than {MAX_FILE_BYTES // 2**30} GiB", "reduce it or cut it into tiles")


def brief(names: Sequence[str], shown: int = 3) -> str:
    return listing([name[:200] for name in names], shown)


def option(key: str, *values: object) -> str:
    """A data setting as it would be typed, or a choice of several."""
    return " or ".join(f"data.{key}={shlex.quote(str(value))}" for value in values[:6])
