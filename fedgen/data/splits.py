"""What every reader shares: its result, the checks on raw arrays, and the wording of a failed read."""

import gzip
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.config.base import MAX_CLASSES
from fedgen.data.classes import numerals
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError


@dataclass(frozen=True)
class Splits:
    """What one source holds. The two sets may differ in size, channels and class list."""

    train: ImageSet | None
    test: ImageSet | None


def damaged(path: Path) -> FedgenError:
    return FedgenError(f"{path} is cut off or damaged; copy or download it again.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read or unpack `path` into one clear sentence."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError) as error:
        raise damaged(path) from error
    except MemoryError as error:
        raise FedgenError(f"{path} does not fit in memory; use fewer or smaller images.") from error
    except OSError as error:
        raise FedgenError(
            f"Cannot read {path} ({error.strerror or error}); check the path and its permissions."
        ) from error


def from_arrays(
    images: NDArray[Any], labels: NDArray[Any], classes: tuple[str, ...] | None, origin: Path
) -> ImageSet:
    """Check arrays that were read from `origin`. Without `classes`, the names are "0", "1", ..."""
    pixels = _pixels(images, origin)
    indices = _indices(labels, classes, origin)
    if len(pixels) != len(indices):
        raise FedgenError(
            f"{origin} has {len(pixels):,} images but {len(indices):,} labels; give one label per image."
        )
    return ImageSet(pixels, indices, classes or numerals(int(indices.max(initial=-1)) + 1))


def _pixels(images: NDArray[Any], origin: Path) -> NDArray[np.uint8]:
    if images.dtype != np.uint8:
        raise FedgenError(
            f"The images in {origin} are {images.dtype.name}; store them as uint8, from 0 to 255."
        )
    pixels = images[..., None] if images.ndim == 3 else images
    if pixels.ndim != 4 or pixels.shape[3] not in (1, 3) or 0 in pixels.shape[1:]:
        raise FedgenError(
            f"The images in {origin} have the shape {images.shape}; store them as N×H×W, N×H×W×1 or N×H×W×3."
        )
    return np.ascontiguousarray(pixels)


def _indices(labels: NDArray[Any], classes: tuple[str, ...] | None, origin: Path) -> NDArray[np.int64]:
    if labels.ndim == 2 and labels.shape[1] > 1:
        raise FedgenError(
            f"{origin} has {labels.shape[1]} labels per image (multi-label or one-hot data); "
            "give each image one class number."
        )
    if labels.shape[1:] not in ((), (1,)) or labels.ndim == 0:
        raise FedgenError(f"The labels in {origin} have the shape {labels.shape}; store them as N or N×1.")
    if labels.dtype.kind not in "biuf" or (labels.dtype.kind == "f" and (labels != labels.round()).any()):
        raise FedgenError(
            f"The labels in {origin} are not whole numbers; number the classes from 0 and store the numbers."
        )
    limit = len(classes) if classes else MAX_CLASSES
    outside = labels[(labels < 0) | (labels >= limit)]
    if outside.size:
        raise FedgenError(f"{origin} has the label {outside[0]}; labels must lie between 0 and {limit - 1}.")
    return labels.reshape(-1).astype(np.int64)
