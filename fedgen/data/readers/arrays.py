"""Arrays of images and labels, in the shapes and types that people keep them in."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.config.base import MAX_CLASSES
from fedgen.data.classes import Labels, class_list, from_names, numerals
from fedgen.data.faults import reading
from fedgen.data.listing import Listing
from fedgen.data.pixels.tones import channels_last, form_of
from fedgen.data.spool import Array
from fedgen.errors import FedgenError


def from_arrays(images: Array, labels: Labels | None, origin: str, prefix: str = "") -> Listing:
    with reading(f"Each image in {origin}, an array of shape {images.shape},"):
        form = form_of(channels_last(np.asarray(images[:1] if images.shape else images)))
    return Listing(origin, images, labels, prefix=prefix, forms=[form] * len(images))


def read_labels(labels: NDArray[Any], classes: Sequence[str] | None, origin: str) -> Labels:
    """Labels from names, whole numbers or one-hot rows. Without `classes`, numbers are named "0", "1", ..."""
    is_matrix = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf"
    if is_matrix and np.isin(labels, (0, 1)).all():
        found = read_labels(labels.argmax(axis=1), classes or numerals(labels.shape[1]), origin)
        return Labels(np.where(labels.sum(axis=1) == 1, found.indices, -1), found.classes, found.kind)
    if labels.ndim == 0 or labels.size != len(labels):
        raise FedgenError(f"The labels in {origin} have the shape {labels.shape}; give N, or N×K one-hot.")
    if (labels := labels.ravel()).dtype.kind in "UST":
        return from_names(texts(labels), origin, classes)
    if labels.dtype.kind not in "biuf" or (labels.dtype.kind == "f" and (labels != labels.round()).any()):
        raise FedgenError(f"The labels in {origin} are neither whole numbers nor names; give one of those.")
    limit = len(classes) if classes else MAX_CLASSES
    if (outside := labels[(labels < 0) | (labels >= limit)]).size:
        raise FedgenError(f"{origin} has the label {outside[0]}; labels must lie between 0 and {limit - 1}.")
    indices = labels.astype(np.int64)
    names = class_list(classes, origin) if classes else numerals(int(indices.max(initial=-1)) + 1)
    return Labels(indices, names, "numbered" if names == numerals(len(names)) else "listed")


def texts(array: NDArray[Any]) -> list[str]:
    return [one.decode(errors="replace") if isinstance(one, bytes) else str(one) for one in array.tolist()]
