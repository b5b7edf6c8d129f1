"""NumPy archives: fedgen's own of `images`, `labels` and `classes`, and those of MedMNIST and Keras."""

import math
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy

from fedgen.data import spool
from fedgen.data.faults import brief, damaged, option, reading
from fedgen.data.images import ImageSet
from fedgen.data.listing import SPLITS, Listing, Request, Source, Split
from fedgen.data.names import NAMELESS, PERSON, heading
from fedgen.data.pixels.tones import channels_last
from fedgen.data.readers.arrays import from_arrays, read_labels, texts
from fedgen.data.readers.files import File, open_zip
from fedgen.data.readers.layout import one_for_each, split_within
from fedgen.data.readers.tables.words import value
from fedgen.data.spool import Array, SpooledArray
from fedgen.errors import FedgenError
from fedgen.files import atomic

FORMAT = 1
_KERAS = re.compile(r"([xy]|images|labels)_(\w+)|(\w+)_([xy]|images|labels)")
_NAMES = re.compile(r"(class|label|target)_?names|class_labels|label_map|list_classes")

Kind = Literal["real", "synthetic"]
Arrays = Mapping[str, Callable[..., Any]]
MARK = "fedgen: %s images"


def write_npz(path: Path, images: ImageSet, kind: Kind | None = None, beside: Mapping[str, Any] = {}) -> None:
    """`kind` goes in the zip's comment. Only the file's owner may read real images."""
    arrays: dict[str, Any] = {"images": images.images, "labels": images.labels}
    arrays |= {"classes": np.array(images.classes, np.str_), "format": np.int64(FORMAT), **beside}
    if images.files is not None:
        arrays["files"] = np.array(images.files, np.str_)
    if images.people is not None:
        arrays["people"] = images.people
    write_arrays(path, arrays, kind)


def write_arrays(path: Path, arrays: Mapping[str, Any], kind: Kind | None) -> None:
    with atomic(path, owner_only=kind == "real") as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = (MARK % kind).encode() if kind else b""
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _save(member, array)


def _save(file: IO[bytes], array: Any) -> None:
    if not isinstance(array, SpooledArray):
        np.save(file, array, allow_pickle=False)
        return
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    npy.write_array_header_1_0(file, header)
    for part in spool.parts(array):
        file.write(array[part].tobytes())


def read_spooled(path: Path, name: str) -> Array:
    """One array of an archive, which may be larger than memory."""
    with open_zip(path) as archive:
        return _arrays(archive, path)[name](_spooled)


def read_npz(path: Path) -> ImageSet:
    """Read what `write_npz` wrote."""
    with open_zip(path) as archive:
        if not {"images", "labels"} <= (arrays := _arrays(archive, path)).keys():
            raise _lacks(arrays, path, "images and labels")
        labels = read_labels(arrays["labels"](), _classes(arrays, path), str(path))
        images = channels_last(np.asarray(from_arrays(arrays["images"](), labels, str(path)).images))
        files = tuple(texts(arrays["files"]())) if "files" in arrays else None
        if images.dtype != np.uint8:
            raise damaged(path)
        return ImageSet(images, labels.indices, labels.classes, files, arrays.get("people", lambda: None)())


def read_source(path: Path, request: Request) -> Source:
    with open_zip(path) as archive:
        return of_arrays(_arrays(archive, path), path, request)


def read_loose(path: Path, files: Sequence[File], request: Request) -> Source:
    """A folder of .npy files that are named as the arrays of an archive would be."""
    loose = [one for one in files if one.name.endswith(".npy") and "/" not in one.name]
    arrays = renamed({one.name[:-4]: partial(_load, one.stream, one.name, path) for one in loose})
    return of_arrays(arrays, path, request) if arrays.keys() & {"images", "train_images"} else {}


def of_arrays(arrays: Arrays, path: Path, request: Request) -> Source:
    """Bare `images` are for training, unless others are. Without labels, any split will do for an array."""
    words = [name.removesuffix("images").rstrip("_") for name in arrays if re.search("(^|_)images$", name)]
    words = [word for word in words if not word or split_within(word) or arrays[f"{word}_images"]().ndim > 2]
    is_bare = "" in words and "train" not in words
    chosen = one_for_each([word or ("train" if is_bare else "images") for word in words], str(path), request)
    chosen |= {"train": ""} if is_bare else {}
    others = [] if request.need_labels else [word for word in words if word not in chosen.values()]
    chosen |= zip([split for split in SPLITS[::-1] if split not in chosen], others, strict=False)
    if not chosen or set(others) - set(chosen.values()):
        raise _lacks(arrays, path, "images and labels, or x_train and y_train, with at most three splits")
    return {split: _listing(arrays, word, split, path, request) for split, word in chosen.items()}


def _listing(arrays: Arrays, word: str, split: Split, path: Path, request: Request) -> Listing:
    images, labels = (f"{word}_{kind}".lstrip("_") for kind in ("images", "labels"))
    if request.need_labels and labels not in arrays:
        raise _lacks(arrays, path, f"both {images} and {labels}")
    named = read_labels(arrays[labels](), _classes(arrays, path), str(path)) if request.need_labels else None
    listing = from_arrays(arrays[images](_spooled), named, str(path), word and f"{word}/")
    if not (request.finds_people and (group := _people_array(arrays, split, word, path, request))):
        return listing
    if (people := arrays[group]()).size != len(listing.images) or people.dtype.kind not in "USiuf":
        cause = f"The array {group!r} in {path} does not list the people of {len(listing.images):,} images"
        raise FedgenError(f"{cause}; store a name or number for each, or set data.group=none.")
    identifiers = [value(one.strip()) or None for one in texts(people.ravel())]
    if "format" in arrays and group == "people":  # an export, with the numbers of its own `ImageSet`
        identifiers = [one and one.replace("-", NAMELESS) for one in identifiers]
        listing = replace(listing, namespace=str(path.resolve()))
    return replace(listing, people=identifiers)


def _people_array(arrays: Arrays, split: Split, word: str, path: Path, request: Request) -> str | None:
    """The name of the split's array of people, such as `train_patient` or `patient_train`."""
    settings = request.settings
    mark = f"{re.escape(word or split)}(id|idation)?"
    own = {name: re.sub(f"^{mark}_|_{mark}$", "", name) for name in arrays}
    own = {name: bare for name, bare in own.items() if bare != name or split == "train"}
    if settings.has_people:
        stated = (name for name, bare in own.items() if bare == settings.group)
        return max(stated, key=lambda name: name.startswith(word), default=None)
    found = [name for name, bare in own.items() if settings.finds_people and PERSON.fullmatch(heading(bare))]
    if len(found) > 1:
        choice = option("group", *(own[name] for name in found))
        raise FedgenError(f"{path} could name people in the arrays {brief(found)}; set {choice} to choose.")
    return next(iter(found), None)


def _arrays(archive: zipfile.ZipFile, path: Path) -> Arrays:
    members = {name[:-4]: partial(archive.open, name) for name in archive.namelist() if name.endswith(".npy")}
    arrays = renamed({name: partial(_load, opened, name, path) for name, opened in members.items()})
    if "format" in arrays and arrays["format"]().tolist() != FORMAT:
        raise FedgenError(f"{path} is not in format {FORMAT}; upgrade fedgen to read it.")
    return arrays


def renamed(arrays: Arrays) -> Arrays:
    """`x_train` is `train_images`, and `y` is `labels` unless another array has that name."""
    return {name if _usual(name) in arrays else _usual(name): one for name, one in arrays.items()}


def _usual(name: str) -> str:
    kinds = {"x": "images", "y": "labels", "images": "images", "labels": "labels"}
    if found := _KERAS.fullmatch(name.lower()):
        return f"{re.sub('^valid(ation)?$', 'val', found[2] or found[3])}_{kinds[found[1] or found[4]]}"
    return "class_names" if _NAMES.fullmatch(name.lower()) else kinds.get(name.lower(), name)


def _spooled(file: IO[bytes]) -> Array:
    """In Fortran's order, an image's values do not lie together, so such an array is read whole."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if is_fortran or not shape or 0 in shape:
        file.seek(0)
        return npy.read_array(file)
    array = SpooledArray.empty(shape, dtype)
    for part in spool.parts(array):
        block = (part.stop - part.start, *shape[1:])
        array[part] = np.frombuffer(file.read(math.prod(block) * dtype.itemsize), dtype).reshape(block)
    return array


def _load(opened: Callable[[], IO[bytes]], name: str, path: Path, read: Any = npy.read_array) -> Array:
    with reading(path, ValueError, TypeError, SyntaxError, TokenError, RuntimeError), opened() as file:
        if b"'|O'" in file.read(128):
            remedy = "save it as a plain array of numbers or strings"
            raise FedgenError(f"The array {name!r} in {path} needs pickle, which can run code; {remedy}.")
        file.seek(0)
        array = read(file)
        if file.read(1):  # a member's checksum is verified at its end
            raise damaged(path)
        return array


def _classes(arrays: Arrays, path: Path) -> list[str] | None:
    if "classes" not in arrays and "class_names" in arrays:
        names = texts(arrays["class_names"]().ravel())
        return names if len(set(names)) == len(names) else None  # or else there is one for each image
    if "classes" in arrays and ((array := arrays["classes"]()).ndim != 1 or array.dtype.kind not in "USiu"):
        raise FedgenError(f"The classes in {path} are not a list of names; store one per class.")
    return texts(array) if "classes" in arrays else None


def _lacks(arrays: Arrays, path: Path, wanted: str) -> FedgenError:
    return FedgenError(f"{path} holds {brief(sorted(arrays), 10) or 'no arrays'}; name its arrays {wanted}.")
