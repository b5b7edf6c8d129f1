"""Which split and class an image belongs to, from the folders above it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from fedgen.data.listing import Split
from fedgen.data.names import identity, in_order

Folders = tuple[str, ...]

_SPLIT = re.compile(
    r"(?P<prefix>.+[-_ .])??(?P<word>train(?:ing)?|val(?:id|idation)?|test(?:ing)?)"
    r"(?:[-_ ]?(?:set|data|images))?"
)
_SPLITS: dict[str, Split] = {"tr": "train", "va": "val", "te": "test"}


@dataclass(frozen=True)
class Place:
    """`split` is None outside the split folders, and `label` is None outside the class folders.

    `subfolder` is the next folder within the class's, and `person` the one at the level of `data.group`.
    """

    split: Split | None
    label: str | None = None
    subfolder: str | None = None
    person: str | None = None


@dataclass(frozen=True)
class Layout:
    """`wrapper` holds everything else. `places` has an entry for each folder that holds images."""

    wrapper: Folders
    has_splits: bool
    places: dict[Folders, Place]

    def labels(self) -> set[str]:
        return {identity(place.label) for place in self.places.values() if place.split and place.label}

    def shared_subfolders(self) -> list[str]:
        """The subfolders that every class has, if they are several and no class has another."""
        within: dict[str, set[str]] = defaultdict(set)
        for place in self.places.values():
            if place.split and place.label:
                within[identity(place.label)].update([identity(place.subfolder)] if place.subfolder else [])
        first, *others = list(within.values()) or [set()]
        return in_order(first) if len(first) > 1 and others and all(one == first for one in others) else []


def folders_of(name: str) -> Folders:
    return tuple(name.split("/")[:-1])


def find_layout(
    folders: Collection[Folders], classes: Sequence[str] | None, level: int | None = None
) -> Layout:
    """`folders` are those that hold images. A folder named in `classes` is no wrapper and no split.

    `level` is that of the people's folders, from 1.
    """
    known = {identity(name) for name in classes or ()}
    wrapper: Folders = ()
    inside = {path: tuple(_as_stated(name, known) for name in path) for path in folders}
    while top := _wrapper(inside.values(), known):
        if level == 1 and max(map(len, inside.values())) == 2:
            break
        wrapper += (top,)
        inside = {path: rest[1:] for path, rest in inside.items()}
    if not _has_splits(inside.values(), known):
        return Layout(wrapper, False, _places("train", inside, level, known))
    splits = _splits_among(rest[0] for rest in inside.values() if rest)
    below: dict[Split | None, dict[Folders, Folders]] = defaultdict(dict)
    for path, rest in inside.items():
        below[splits.get(rest[0]) if rest else None][path] = _below_split(rest)
    places = _places("train", below.pop("train", {}), level, known)
    known |= {identity(place.label) for place in places.values() if place.label}
    for split, paths in below.items():
        places |= _places(split, paths, level, known)
    return Layout(wrapper, True, places)


def _places(
    split: Split | None, paths: Mapping[Folders, Folders], level: int | None, known: set[str]
) -> dict[Folders, Place]:
    """`paths` maps each folder to its part below the split."""
    if level == 1 and not _people_come_first(paths.values(), known):
        level = None
    places = {}
    for path, rest in paths.items():
        label, subfolder, *_ = (*rest[1 if level == 1 else 0 :], None, None)
        places[path] = Place(
            split, label, subfolder, rest[level - 1] if level and len(rest) >= level else None
        )
    return places


def _people_come_first(paths: Collection[Folders], known: set[str]) -> bool:
    """Images for scoring may lie in plain class folders although those for training do not."""
    first, second = ({identity(path[at]) for path in paths if len(path) > at} for at in (0, 1))
    return bool(second) and (second <= known or not first <= known)


def _as_stated(name: str, known: set[str]) -> str:
    """`T-shirt%2Ftop` is the folder of the class `T-shirt/top`."""
    return unquote(name) if identity(name) not in known and identity(unquote(name)) in known else name


def _splits_among(siblings: Iterable[str]) -> dict[str, Split]:
    """`seg_train` beside `seg_test` is a split; `freight_train` beside `blood_test` is not."""
    by_prefix: dict[str | None, dict[str, Split]] = defaultdict(dict)
    for name in set(siblings):
        if found := _SPLIT.fullmatch(identity(name)):
            by_prefix[found["prefix"]][name] = _SPLITS[found["word"][:2]]
    bare = by_prefix.pop(None, {})
    families = [names for names in by_prefix.values() if {"train"} < set(names.values())]
    return bare | families[0] if len(families) == 1 else bare


def _wrapper(paths: Collection[Folders], known: set[str]) -> str | None:
    """The one top folder, unless it looks like a lone class or a lone split."""
    tops = {path[0] if path else None for path in paths}
    if len(tops) != 1 or (top := tops.pop()) is None:
        return None
    children = {path[1] for path in paths if len(path) > 1}
    if not children or (len(children) == 1 and (top,) in paths):
        return None
    if identity(top) in known:
        others = children - _splits_among(children).keys()
        return top if all(identity(child) in known for child in others) else None
    if _splits_among([top]):
        return top if _has_splits([path[1:] for path in paths], known) else None
    return top


def _has_splits(paths: Collection[Folders], known: set[str]) -> bool:
    """`valid` and `invalid` full of images are classes; `valid` full of folders is a split."""
    below = [path for path in paths if path]
    splits = _splits_among(path[0] for path in below)
    in_splits = [path for path in below if path[0] in splits and identity(path[0]) not in known]
    if any(len(path) > 1 for path in in_splits):
        return True
    return len(in_splits) == len(below) and any(splits[path[0]] == "train" for path in in_splits)


def _below_split(path: Folders) -> Folders:
    # Unpacking train.zip into a folder of its name gives train/train.
    return path[2:] if len(path) > 2 and identity(path[1]) == identity(path[0]) else path[1:]
