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
from numpy.typing import NDArray

from fedgen.data import spool
from fedgen.data.faults import brief, damaged, option, reading
from fedgen.data.images import ImageSet
from fedgen.data.listing import SPLITS, Request, Source, Split
from fedgen.data.names import NAMELESS, PERSON, heading
from fedgen.data.pixels.tones import channels_last
from fedgen.data.readers.arrays import from_arrays, read_labels, texts
from fedgen.data.readers.files import File, open_zip
from fedgen.data.readers.tables.words import value
from fedgen.data.spool import Array, SpooledArray
from fedgen.errors import FedgenError
from fedgen.files import atomic

FORMAT = 1
_KERAS = re.compile(
    r"([xy])_(train|val|test)(?:id|idation)?|(train|val|test)(?:id|idation)?_([xy]|images|labels)"
)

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
    np.lib.format.write_array_header_1_0(file, header)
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
        return _source(_arrays(archive, path), path, request)


def read_loose(path: Path, files: Sequence[File], request: Request) -> Source:
    """A folder of .npy files that are named as the arrays of an archive would be."""
    loose = [one for one in files if one.name.endswith(".npy") and "/" not in one.name]
    arrays = {_renamed(one.name[:-4]): partial(_load, one.stream, one.name, path) for one in loose}
    return _source(arrays, path, request) if arrays.keys() & {"images", "train_images"} else {}


def _source(arrays: Arrays, path: Path, request: Request) -> Source:
    source = Source()
    labelled = request.need_labels
    plain = not arrays.keys() & {"train_images", "train_labels"}
    for split in SPLITS:
        prefix = "" if split == "train" and plain else f"{split}_"
        images = f"{prefix}images"
        labels = f"{prefix}labels"
        if images not in arrays and labels not in arrays:
            continue
        if images not in arrays or (labelled and labels not in arrays):
            raise _lacks(arrays, path, f"both {images} and {labels}")
        named = read_labels(arrays[labels](), _classes(arrays, path), str(path)) if labelled else None
        listing = from_arrays(arrays[images](_spooled), named, str(path), prefix.replace("_", "/"))
        source[split] = listing
        if request.finds_people and (group := _people_array(arrays, split, prefix, path, request)):
            if (people := arrays[group]()).size != len(listing.images) or people.dtype.kind not in "USiuf":
                cause = f"does not list the people of {len(listing.images):,} images"
                remedy = "store a name or number for each, or set data.group=none"
                raise FedgenError(f"The array {group!r} in {path} {cause}; {remedy}.")
            identifiers = [value(one.strip()) or None for one in texts(people.ravel())]
            namespace = ""
            if "format" in arrays and group == "people":  # an export, with the numbers of its own `ImageSet`
                namespace = str(path.resolve())
                identifiers = [one and one.replace("-", NAMELESS) for one in identifiers]
            source[split] = replace(listing, people=identifiers, namespace=namespace)
    if not source:
        raise _lacks(arrays, path, "images and labels, train_images and train_labels, or x_train and y_train")
    return source


def _people_array(arrays: Arrays, split: Split, prefix: str, path: Path, request: Request) -> str | None:
    """The name of the split's array of people, such as `train_patient` or `patient_train`."""
    settings = request.settings
    own = {name: re.sub(f"^{split}(id|idation)?_|_{split}(id|idation)?$", "", name) for name in arrays}
    own = {name: bare for name, bare in own.items() if bare != name or split == "train"}
    if settings.has_people:
        stated = (name for name, bare in own.items() if bare == settings.group)
        return max(stated, key=lambda name: name.startswith(prefix), default=None)
    found = [name for name, bare in own.items() if settings.finds_people and PERSON.fullmatch(heading(bare))]
    if len(found) > 1:
        choice = option("group", *(own[name] for name in found))
        raise FedgenError(f"{path} could name people in the arrays {brief(found)}; set {choice} to choose.")
    return next(iter(found), None)


def _arrays(archive: zipfile.ZipFile, path: Path) -> Arrays:
    members = {name[:-4]: partial(archive.open, name) for name in archive.namelist() if name.endswith(".npy")}
    arrays: Arrays = {_renamed(name): partial(_load, opened, name, path) for name, opened in members.items()}
    if "format" in arrays and arrays["format"]().tolist() != FORMAT:
        raise FedgenError(f"{path} is not in format {FORMAT}; upgrade fedgen to read it.")
    return arrays


def _renamed(name: str) -> str:
    """`x_train` is `train_images`."""
    found = _KERAS.fullmatch(name.lower())
    kind = "images" if found and (found[1] or found[4]) in ("x", "images") else "labels"
    return f"{found[2] or found[3]}_{kind}" if found else name


def _whole(file: IO[bytes]) -> NDArray[Any]:
    return np.lib.format.read_array(file, allow_pickle=False)


def _spooled(file: IO[bytes]) -> Array:
    """In Fortran's order, an image's values do not lie together, so such an array is read whole."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if is_fortran or not shape or 0 in shape:
        file.seek(0)
        return _whole(file)
    array = SpooledArray.empty(shape, dtype)
    for part in spool.parts(array):
        block = (part.stop - part.start, *shape[1:])
        array[part] = np.frombuffer(file.read(math.prod(block) * dtype.itemsize), dtype).reshape(block)
    return array


def _load(
    opened: Callable[[], IO[bytes]], name: str, path: Path, read: Callable[[IO[bytes]], Array] = _whole
) -> Array:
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
    if "classes" in arrays and ((array := arrays["classes"]()).ndim != 1 or array.dtype.kind not in "USiu"):
        raise FedgenError(f"The classes in {path} are not a list of names; store one per class.")
    return texts(array) if "classes" in arrays else None


def _lacks(arrays: Arrays, path: Path, wanted: str) -> FedgenError:
    return FedgenError(f"{path} holds {brief(sorted(arrays), 10) or 'no arrays'}; name its arrays {wanted}.")
