"""Data that a Python caller holds: arrays, tensors, lists and data sets. Torch is never imported."""

import os
from bisect import bisect
from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedgen.data.classes import Labels, match, union
from fedgen.data.listing import Listing, Request, Source, Split, Stored
from fedgen.data.names import tidy
from fedgen.data.pixels import decoding, filetypes
from fedgen.data.readers import arrays, files, npz, records
from fedgen.data.readers.layout import one_for_each, split_named, split_within
from fedgen.data.readers.parquet import read_rows
from fedgen.data.readers.tables.table import cell_text, typed_table
from fedgen.errors import FedgenError


def is_one_source(given: Mapping[Any, Any]) -> bool:
    """Whether a mapping is by split, as a `DatasetDict` is, or holds arrays, and so is not by site."""
    splits = [split_within(str(key)) for key in given]
    is_split = "train" in map(split_named, map(str, given)) and (all(splits) or len(set(splits) - {None}) > 1)
    return is_split or hasattr(given, "num_rows") or any(hasattr(one, "dtype") for one in given.values())


def read(given: Any, origin: str, request: Request, split: Split | None = None) -> Source:
    given = given.to_dict("records") if hasattr(given, "iterrows") else given
    if hasattr(given, "batch_sampler"):  # a DataLoader, whose order and batches are of no concern
        sampler = getattr(given.batch_sampler, "sampler", given.sampler)
        if isinstance(sampler, Sized) and len(sampler) != len(given.dataset):
            raise _not_data(origin, "is a DataLoader that samples only a part of its data set")
        given = given.dataset
    if isinstance(given, Mapping) and any(hasattr(one, "dtype") for one in given.values()):
        named = {str(key): partial(lambda key, *_: _array(given[key]), key) for key in given}
        return npz.of_arrays(npz.renamed(named), Path(origin), request)
    if isinstance(given, Mapping) and is_one_source(given):
        chosen = one_for_each(list(map(str, given)), origin, request)
        parts = [read(given[key], origin, request, name) for name, key in chosen.items()]
        return {name: listing for part in parts for name, listing in part.items()}
    is_list = isinstance(given, tuple | list)
    are_bare = is_list and all(not isinstance(one, Mapping | tuple) and _is_image(one) for one in given)
    is_pair = are_bare and len(given) == 2 and getattr(given[0], "ndim", 0) > getattr(given[1], "ndim", 9)
    if not request.need_labels and ((are_bare and not is_pair) or hasattr(given, "dtype")):
        is_colour_tensor = hasattr(given, "detach") and len(given) == 3
        if getattr(given, "ndim", 0) == 3 and (given.shape[-1] in (1, 3) or is_colour_tensor):
            raise FedgenError("The array looks like one image; give a list or an array of images.")
        return {split or "train": _of_images(given, None, origin)}
    if is_list and len(given) == 2 and not all(map(_is_record, given)):
        if not all(map(_is_collection, given)):
            raise _not_data(origin, "is not a pair of collections")
        return {split or "train": _of_images(given[0], _labels(given[1], None, origin), origin)}
    if isinstance(given, Mapping) or hasattr(given, "dtype") or not _is_collection(given):
        raise _not_data(origin, f"is of type {type(given).__name__}")
    # A stream may come in another order the second time, which would part images from their labels.
    is_stream = any(base.__name__ == "IterableDataset" for base in type(given).__mro__)
    indexed = hasattr(given, "__len__") and hasattr(given, "__getitem__") and not is_stream
    items = given if indexed else list(given)
    if len(items) and isinstance(items[0], Mapping):
        return _read_dicts(items, given, origin, split, request)

    def fields(at: int) -> Any:
        item = item if isinstance(item := items[at], tuple | list) else (item,)
        if len(item) < 1 + request.need_labels:
            raise _not_data(origin, "has an item that is not an (image, label) pair or a dict")
        return _stored(item[0], origin), item[1] if request.need_labels else None

    # An indexed data set is read twice, so that its originals need not all be in memory at once.
    found = [(decoding.form_of(image), label) for image, label in map(fields, range(len(items)))]
    given_labels = {at: label for at, (_, label) in enumerate(found)}
    labels = _by_part(given_labels, given, origin, request) if request.need_labels else None
    if labels and len(items) and len(items[0]) > 2:
        if len(set(labels.indices)) == len(items):
            raise _not_data(origin, "has items whose second field is not a label")
        request.note(f"Only the first two fields of {origin} are read; give dicts to name people too.")
    images = [partial(lambda at: fields(at)[0], at) for at in range(len(items))]
    return {split or "train": Listing(origin, images, labels, forms=[form for form, _ in found])}


def _of_images(images: Any, labels: Labels | None, origin: str) -> Listing:
    if hasattr(images, "dtype") and (array := _array(images)).dtype.kind not in "OU":
        return arrays.from_arrays(array, labels, origin)
    return Listing(origin, [_stored(image, origin) for image in images], labels)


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
    found = [_in_own_words([labels[at] for at in own], one, origin) for one, own in parts]
    if len(found) < 2:
        return found[0] if found else _labels([], None, origin)
    classes = request.settings.classes or union(found, origin)
    matched = np.concatenate([match(one, classes, origin) for one in found])
    return Labels(matched[np.argsort(np.concatenate([own for _, own in parts]))], classes, "listed")


def _class_names(dataset: Any) -> Any:
    """`class_to_idx` is what numbers a data set's items, whatever the order of its `classes`."""
    if isinstance(numbers := getattr(dataset, "class_to_idx", None), Mapping):
        return {at: name for name, at in numbers.items()}
    found = (getattr(dataset, key, None) for key in ("idx_to_class", "classes", "class_names"))
    return next(filter(_is_collection, found), None)


def _in_own_words(labels: list[Any], dataset: Any, origin: str) -> Labels:
    if not isinstance(listed := _class_names(dataset), Mapping):
        return _labels(labels, listed, origin)
    names = {str(int(at)): tidy(str(listed[at])) for at in sorted(listed)}
    found = _labels(labels, None, origin)
    named = Labels(found.indices, tuple(names.get(one, one) for one in found.classes), "named")
    return Labels(match(named, classes := tuple(names.values()), origin), classes, "listed")


def _parts(dataset: Any, indices: Iterable[int]) -> list[tuple[Any, list[int]]]:
    parts: dict[int, tuple[Any, list[int]]] = {}
    for index in indices:
        parts.setdefault(id(part := _part(dataset, index)), (part, []))[1].append(index)
    return list(parts.values())


def _part(dataset: Any, index: int) -> Any:
    """A `Subset` or a `ConcatDataset` has no classes of its own, but the data set inside it may."""
    has_features = isinstance(getattr(dataset, "features", None), Mapping)
    if dataset is None or has_features or _class_names(dataset) is not None:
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
    is_pair = (
        isinstance(item, tuple | list) and len(item) in (1, 2, 3) and not any(map(_is_picture, item[1:]))
    )
    return isinstance(item, Mapping) or (is_pair and _is_picture(item[0]))


def _not_data(origin: str, cause: str) -> FedgenError:
    return FedgenError(f"{origin[0].upper()}{origin[1:]} {cause}; give (images, labels) or a data set.")
