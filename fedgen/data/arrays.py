"""Arrays of images and labels, in the shapes and types that people keep them in."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.config.base import MAX_CLASSES
from fedgen.data.classes import Labels, class_list, from_names, numerals
from fedgen.data.faults import Unreadable, limit_pixels
from fedgen.data.listing import Form, Listing, Stack
from fedgen.errors import FedgenError

_VALUES_PER_BLOCK = 2**20


def from_arrays(images: NDArray[Any], labels: Labels | None, origin: str, prefix: str = "") -> Listing:
    def blocks() -> Iterator[NDArray[Any]]:
        step = block_length(images.shape)
        return (channels_last(images[start : start + step]) for start in range(0, len(images), step))

    form = stack_form(images.shape, images.dtype, origin)
    return paired(Listing(origin, Stack(len(images), form, blocks), labels, prefix=prefix))


def paired(listing: Listing) -> Listing:
    if listing.labels is not None and len(listing.labels.indices) != len(listing):
        raise FedgenError(
            f"{listing.origin} has {len(listing):,} images but {len(listing.labels.indices):,} labels; "
            "give one label per image."
        )
    return listing


def block_length(shape: tuple[int, ...]) -> int:
    """How many images of a stack to convert at a time."""
    return max(1, _VALUES_PER_BLOCK // math.prod(shape[1:]))


def stack_form(shape: tuple[int, ...], dtype: np.dtype[Any], origin: str) -> Form:
    try:
        return array_form(shape[1:], dtype)
    except Unreadable as problem:
        raise FedgenError(
            f"Each image in {origin}, an array of shape {shape}, {problem.cause}; {problem.remedy}."
        ) from problem


def array_form(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Form:
    """The form of one image."""
    if dtype.kind not in "buif":
        raise Unreadable(f"holds values of type {dtype.name}", "store pixels as integers or floats")
    axis = _channel_axis(shape)
    if axis is None or min(shape) < 1:
        raise Unreadable(
            f"has the shape {shape}", "store an image as H×W, H×W×C or C×H×W with 1, 3 or 4 channels"
        )
    channels, (height, width) = math.prod(shape[axis : axis + 1]), shape[:axis] + shape[axis + 1 :]
    limit_pixels(height, width)
    return Form((height, width), channels > 1)


def channels_last(block: NDArray[Any]) -> NDArray[Any]:
    """A block of images as n×H×W×C."""
    if block.ndim == 3:
        return block[..., None]
    return block.transpose(0, 2, 3, 1) if _channel_axis(block.shape[1:]) == 0 else block


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    if len(shape) == 2:
        return 2
    # 4 is also the smallest side, so it counts as channels only when nothing else can.
    candidates = [(2, (1, 3)), (0, (1, 3)), (2, (4,)), (0, (4,))] if len(shape) == 3 else []
    return next((axis for axis, counts in candidates if shape[axis] in counts), None)


def read_labels(labels: NDArray[Any], classes: Sequence[str] | None, origin: str) -> Labels:
    """Labels from names or whole numbers. Without `classes`, numbers are named "0", "1", ..."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        raise multi_label(origin, labels.shape[1])
    if labels.shape[1:] not in ((), (1,)) or labels.ndim == 0:
        raise FedgenError(f"The labels in {origin} have the shape {labels.shape}; store them as N or N×1.")
    labels = labels.reshape(-1)
    if labels.dtype.kind in "UST":
        return from_names(texts(labels), origin, classes)
    if labels.dtype.kind not in "biuf" or (labels.dtype.kind == "f" and (labels != labels.round()).any()):
        raise FedgenError(
            f"The labels in {origin} are neither whole numbers nor names; give each image one or the other."
        )
    limit = len(classes) if classes else MAX_CLASSES
    outside = labels[(labels < 0) | (labels >= limit)]
    if outside.size:
        raise FedgenError(f"{origin} has the label {outside[0]}; labels must lie between 0 and {limit - 1}.")
    indices = labels.astype(np.int64)
    names = class_list(classes, origin) if classes else numerals(int(indices.max(initial=-1)) + 1)
    return Labels(indices, names, "numbered" if names == numerals(len(names)) else "listed")


def texts(array: NDArray[Any]) -> list[str]:
    return [
        item.decode("utf-8", "replace") if isinstance(item, bytes) else str(item) for item in array.tolist()
    ]


def multi_label(origin: str, count: int) -> FedgenError:
    return FedgenError(
        f"{origin} has {count} labels per image (multi-label or one-hot data); give each image one class."
    )
