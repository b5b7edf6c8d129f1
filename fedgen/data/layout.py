"""Which split and class an image belongs to, from the folders above it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedgen.data.listing import Split
from fedgen.data.names import identity

Folders = tuple[str, ...]

_SPLIT = re.compile(r"(train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?:[-_ ]?(?:set|data|images))?")
_SPLITS: dict[str, Split] = {"tr": "train", "va": "val", "te": "test"}


@dataclass(frozen=True)
class Place:
    """`split` is None outside the split folders, and `label` is None outside the class folders."""

    split: Split | None
    label: str | None


@dataclass(frozen=True)
class Layout:
    """`wrapper` holds everything else. `places` has an entry for each folder that holds images."""

    wrapper: Folders
    has_splits: bool
    places: dict[Folders, Place]

    def labels(self) -> set[str]:
        return {identity(place.label) for place in self.places.values() if place.split and place.label}


def folders_of(name: str) -> Folders:
    return tuple(name.split("/")[:-1])


def find_layout(folders: Collection[Folders], classes: Sequence[str] | None) -> Layout:
    """`folders` are those that hold images. A folder named in `classes` is no wrapper and no split."""
    known = {identity(name) for name in classes or ()}
    wrapper: Folders = ()
    inside = {path: path for path in folders}
    while top := _wrapper(inside.values(), known):
        wrapper += (top,)
        inside = {path: rest[1:] for path, rest in inside.items()}
    if not _has_splits(inside.values(), known):
        places = {path: Place("train", rest[0] if rest else None) for path, rest in inside.items()}
        return Layout(wrapper, False, places)
    return Layout(wrapper, True, {path: _within_split(rest) for path, rest in inside.items()})


def _split_named(name: str) -> Split | None:
    found = _SPLIT.fullmatch(identity(name))
    return _SPLITS[found[1][:2]] if found else None


def _wrapper(paths: Collection[Folders], known: set[str]) -> str | None:
    """The one top folder, unless it looks like a lone class or a lone split."""
    tops = {path[0] if path else None for path in paths}
    if len(tops) != 1 or (top := tops.pop()) is None:
        return None
    children = {path[1] for path in paths if len(path) > 1}
    if not children or (len(children) == 1 and (top,) in paths):
        return None
    if identity(top) in known:
        return top if all(identity(child) in known or _split_named(child) for child in children) else None
    if _split_named(top):
        return top if _has_splits([path[1:] for path in paths], known) else None
    return top


def _has_splits(paths: Collection[Folders], known: set[str]) -> bool:
    """`valid` and `invalid` full of images are classes; `valid` full of folders is a split."""
    below = [path for path in paths if path]
    in_splits = [path for path in below if _split_named(path[0]) and identity(path[0]) not in known]
    if any(len(path) > 1 for path in in_splits):
        return True
    return len(in_splits) == len(below) and any(_split_named(path[0]) == "train" for path in in_splits)


def _within_split(path: Folders) -> Place:
    if not path:
        return Place(None, None)
    # Unpacking train.zip into a folder of its name gives train/train.
    rest = path[2:] if len(path) > 2 and identity(path[1]) == identity(path[0]) else path[1:]
    return Place(_split_named(path[0]), rest[0] if rest else None)
