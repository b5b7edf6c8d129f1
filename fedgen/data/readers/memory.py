"""Data that a Python caller holds: arrays, tensors, lists and data sets. Torch is never imported."""

import os
from bisect import bisect
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedgen.data.classes import Labels, match, union
from fedgen.data.listing import Listing, Request, Source, Split, Stored
from fedgen.data.pixels import decoding, filetypes
from fedgen.data.readers import arrays, files, records
from fedgen.data.readers.layout import split_named
from fedgen.data.readers.parquet import read_rows
from fedgen.data.readers.tables.table import cell_text, typed_table
from fedgen.errors import FedgenError


def has_splits(given: Any) -> bool:
    """Whether a mapping is by split, as a Hugging Face `DatasetDict` is, and not by site."""
    by_split = isinstance(given, Mapping) and "train" in given
    return by_split and (hasattr(given, "num_rows") or all(split_named(str(key)) for key in given))


def are_images(given: Any) -> bool:
    """Whether it is an array or a list of images, without labels."""
    is_list = isinstance(given, list | tuple) and not any(isinstance(one, Mapping | tuple) for one in given)
    return hasattr(given, "dtype") or (is_list and bool(given) and all(map(_is_image, given)))


def read(given: Any, origin: str, request: Request, split: Split | None = None) -> Source:
    given = given.to_dict("records") if hasattr(given, "iterrows") else given
    if has_splits(given):
        parts = (read(given[key], origin, request, name) for key in given if (name := split_named(str(key))))
        return {name: listing for part in parts for name, listing in part.items()}
    if isinstance(given, tuple | list) and len(given) == 2 and not all(map(_is_record, given)):
        if not all(map(_is_collection, given)):
            raise _not_data(origin, "is not a pair of collections")
        labels = _labels(given[1], None, origin)
        if hasattr(given[0], "dtype") and (array := _array(given[0])).dtype.kind not in "OU":
            return {split or "train": arrays.from_arrays(array, labels, origin)}
        return {split or "train": Listing(origin, [_stored(image, origin) for image in given[0]], labels)}
    if isinstance(given, Mapping) or hasattr(given, "dtype") or not _is_collection(given):
        raise _not_data(origin, f"is of type {type(given).__name__}")
    # A stream may come in another order the second time, which would part images from their labels.
    is_stream = any(base.__name__ == "IterableDataset" for base in type(given).__mro__)
    indexed = hasattr(given, "__len__") and hasattr(given, "__getitem__") and not is_stream
    items = given if indexed else list(given)
    if len(items) and isinstance(items[0], Mapping):
        return _read_dicts(items, given, origin, split, request)
    # An indexed data set is read twice, so that its originals need not all be in memory at once.
    forms = []
    found = {}
    for at in range(len(items)):
        if not (isinstance(item := items[at], tuple | list) and len(item) == 2):
            raise _not_data(origin, "has an item that is not an (image, label) pair or a dict")
        forms.append(decoding.form_of(_stored(item[0], origin)))
        found[at] = item[1]
    images = [partial(lambda at: _stored(items[at][0], origin), at) for at in found]
    return {split or "train": Listing(origin, images, _by_part(found, given, origin, request), forms=forms)}


def _read_dicts(items: Any, dataset: Any, origin: str, split: Split | None, request: Request) -> Source:
    images = [key for key, cell in items[0].items() if _is_image(cell)]
    rows = [{key: cell for key, cell in items[at].items() if key not in images} for at in range(len(items))]
    classes: dict[str, list[str]] = {}
    for part, indices in _parts(dataset, range(len(rows))):
        features = getattr(part, "features", None) or {}
        for key, names in ((key, one.names) for key, one in features.items() if hasattr(one, "names")):
            classes[key] = list(dict.fromkeys([*classes.get(key, ()), *names]))
            for at in indices:
                rows[at][key] = cell_text(rows[at].get(key), names)
    table = typed_table(origin[0].upper() + origin[1:], rows, list(items[0]), classes)
    found = read_rows(table, images, lambda key, at: _stored(items[at][key], origin), "", request, split)
    source = records.to_source(found, origin, request, table.declared)
    for name, one in source.items():
        numbers = one.labels.classes if one.labels and one.labels.kind == "named" else ()
        if one.labels and numbers and all(map(str.isdecimal, numbers)):
            pairs = zip(one.files or (), one.labels.indices, strict=True)
            labels = {int(row) - 1: int(numbers[at]) for row, at in pairs}
            source[name] = replace(one, labels=_by_part(labels, dataset, origin, request))
    return source


def _by_part(labels: Mapping[int, Any], dataset: Any, origin: str, request: Request) -> Labels:
    """The `labels` of these items. Each part of a `ConcatDataset` numbers its own classes."""
    parts = _parts(dataset, labels)
    found = [_labels([labels[at] for at in own], getattr(one, "classes", None), origin) for one, own in parts]
    if len(found) < 2:
        return found[0] if found else _labels([], None, origin)
    classes = request.settings.classes or union(found, origin)
    matched = np.concatenate([match(one, classes, origin) for one in found])
    return Labels(matched[np.argsort(np.concatenate([own for _, own in parts]))], classes, "listed")


def _parts(dataset: Any, indices: Iterable[int]) -> list[tuple[Any, list[int]]]:
    parts: dict[int, tuple[Any, list[int]]] = {}
    for index in indices:
        parts.setdefault(id(part := _part(dataset, index)), (part, []))[1].append(index)
    return list(parts.values())


def _part(dataset: Any, index: int) -> Any:
    """A `Subset` or a `ConcatDataset` has no classes of its own, but the data set inside it may."""
    classes, features = (getattr(dataset, key, None) for key in ("classes", "features"))
    if dataset is None or _is_collection(classes) or isinstance(features, Mapping):
        return dataset
    if ends := getattr(dataset, "cumulative_sizes", None):
        return _part(dataset.datasets[part := bisect(ends, index)], index - [0, *ends][part])
    index = int(dataset.indices[index]) if hasattr(dataset, "indices") else index
    return _part(getattr(dataset, "dataset", None), index)


def _labels(labels: Any, classes: Any, origin: str) -> Labels:
    if hasattr(labels, "iterrows"):
        labels, classes = labels.to_numpy(), list(labels.columns) if labels.shape[1] > 1 else None
    if not hasattr(labels, "dtype") or _array(labels).dtype.kind == "O":
        labels = [_array(label).ravel().tolist() for label in labels]
        for index, value in enumerate(labels):
            if len(value) != len(labels[0]) or any(one is None or one != one for one in value):
                raise FedgenError(f"Image {index} of {origin} has no label or several; give it one.")
    names = None if classes is None else arrays.texts(_array(classes))
    return arrays.read_labels(_array(labels), names, origin)


def _stored(image: Any, origin: str) -> Stored:
    image = image.get("bytes") or image.get("path") if isinstance(image, Mapping) else image
    if isinstance(image, str | os.PathLike):
        return files.on_disk(os.fspath(image), os.fspath(image))
    try:
        return image if isinstance(image, Image.Image | bytes) else _array(image)
    except ValueError as error:
        raise _not_data(origin, "has an image with rows of different lengths") from error


def _array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        return (value.float() if "bfloat" in str(value.dtype) else value).detach().cpu().numpy()
    return np.asarray(value)


def _is_collection(value: Any) -> bool:
    if isinstance(value, str | bytes) or getattr(value, "shape", None) == ():
        return False
    return isinstance(value, Iterable) or (hasattr(value, "__len__") and hasattr(value, "__getitem__"))


def _is_image(cell: Any) -> bool:
    if isinstance(cell, str | os.PathLike):
        return filetypes.is_image_name(os.fspath(cell)) and os.access(cell, os.F_OK)
    if isinstance(cell, list):
        return np.array(cell[:1], object).size > 4
    return "bytes" in cell if isinstance(cell, Mapping) else _is_picture(cell) or isinstance(cell, bytes)


def _is_picture(cell: Any) -> bool:
    return isinstance(cell, Image.Image) or getattr(cell, "ndim", 0) >= 2


def _is_record(item: Any) -> bool:
    """Tells two records from a pair of images and labels."""
    first = item[0] if isinstance(item, tuple | list) and len(item) == 2 else None
    return isinstance(item, Mapping) or _is_picture(first)


def _not_data(origin: str, cause: str) -> FedgenError:
    return FedgenError(f"{origin[0].upper()}{origin[1:]} {cause}; give (images, labels) or a data set.")
