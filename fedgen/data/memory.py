"""Data that a Python caller holds: arrays, tensors, lists and data sets. Torch is never imported."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedgen.data.arrays import from_arrays, multi_label, paired, read_labels
from fedgen.data.classes import Labels
from fedgen.data.decoding import form_of
from fedgen.data.faults import Unreadable
from fedgen.data.listing import Form, Listing, Singles, Source, Stored
from fedgen.data.tree import on_disk
from fedgen.errors import FedgenError


def read(given: Any, origin: str) -> Source:
    if isinstance(given, tuple | list) and len(given) == 2 and not all(map(_is_record, given)):
        return Source({"train": _read_pair(given[0], given[1], origin)})
    if isinstance(given, Mapping) or _is_array(given) or not _is_collection(given):
        raise _not_data(origin, f"is of type {type(given).__name__}")
    return Source({"train": _read_dataset(given, origin)})


def _read_pair(images: Any, labels: Any, origin: str) -> Listing:
    if not (_is_collection(images) and _is_collection(labels)):
        raise _not_data(origin, "is not a pair of collections")
    named = _labels(labels, None, origin)
    if _is_array(images) and (array := _array(images)).dtype.kind not in "OU":
        return from_arrays(array, named, origin)
    stored = [_stored(image, origin) for image in images]
    return paired(Listing(origin, Singles(len(stored), lambda: stored), named))


def _read_dataset(dataset: Any, origin: str) -> Listing:
    """An indexed data set is read twice, so that its originals need not all be in memory at once."""
    # A stream may come in another order the second time, which would part images from their labels.
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not _is_stream(dataset)
    records = dataset if indexed else list(dataset)

    def pairs() -> Iterable[tuple[Stored, Any]]:
        for index in range(len(records)):
            record = records[index]
            if not (isinstance(record, tuple | list) and len(record) == 2):
                raise _not_data(origin, "has an item that is not an (image, label) pair")
            yield _stored(record[0], origin), record[1]

    forms: Counter[Form] = Counter()
    labels = []
    for image, label in pairs():
        labels.append(label)
        with suppress(Unreadable):
            forms[form_of(image)] += 1
    pixels = Singles(len(labels), lambda: (image for image, _ in pairs()), forms)
    return Listing(origin, pixels, _labels(labels, _classes(dataset), origin))


def _classes(dataset: Any) -> list[str] | None:
    """A `Subset` has no classes of its own, but the data set inside it may."""
    while dataset is not None:
        if _is_collection(classes := getattr(dataset, "classes", None)):
            return [str(name) for name in _array(classes).tolist()]
        dataset = getattr(dataset, "dataset", None)
    return None


def _labels(labels: Any, classes: Sequence[str] | None, origin: str) -> Labels:
    if _is_array(labels) and (array := _array(labels)).dtype.kind != "O":
        return read_labels(array, classes, origin)
    values = []
    for index, label in enumerate(labels):
        flat = _array(label).reshape(-1).tolist()
        if len(flat) != 1:
            raise multi_label(origin, len(flat))
        if flat[0] is None or flat[0] != flat[0]:
            raise FedgenError(f"Image {index} of {origin} has no label; give it one or remove it.")
        values.append(flat[0])
    return read_labels(np.array(values), classes, origin)


def _stored(image: Any, origin: str) -> Stored:
    if isinstance(image, str | os.PathLike):
        return on_disk(os.fspath(image), os.fspath(image))
    if isinstance(image, Image.Image | bytes):
        return image
    try:
        return _array(image)
    except ValueError as error:
        raise _not_data(origin, "has an image with rows of different lengths") from error


def _array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()
    return np.asarray(value)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _is_collection(value: Any) -> bool:
    if isinstance(value, str | bytes) or getattr(value, "shape", None) == ():
        return False
    return isinstance(value, Iterable) or (hasattr(value, "__len__") and hasattr(value, "__getitem__"))


def _is_stream(dataset: Any) -> bool:
    return any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)


def _is_record(item: Any) -> bool:
    """Tells two (image, label) records from a pair of images and labels."""
    is_pair = isinstance(item, tuple | list) and len(item) == 2
    return is_pair and (isinstance(item[0], Image.Image) or getattr(item[0], "ndim", 0) >= 2)


def _not_data(origin: str, cause: str) -> FedgenError:
    return FedgenError(
        f"{origin[0].upper()}{origin[1:]} {cause}; give (images, labels) or a data set of (image, label)."
    )
