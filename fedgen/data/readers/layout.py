"""Which split and class an image belongs to, from the folders above it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from fedgen.data.faults import brief, option
from fedgen.data.listing import SPLITS, Request, Split
from fedgen.data.names import identity, loose

Folders = tuple[str, ...]

_WORDS = "(?P<train>train(ing)?)|(?P<val>val(id(ate|ation)?)?|dev)"
_WORDS += "|(?P<test>(public|private)?test(ing)?|eval(uation)?|holdout)"
_ENDING = "(data)?sets?|data|images|imgs?"
_SPLIT = re.compile(rf"(?P<prefix>.+[-_ .])??(?P<word>{_WORDS})([-_ ]?({_ENDING}|(?P<number>\d+)))?")
_WITHIN = re.compile(rf".*(?<![a-z])({_WORDS})({_ENDING})?(?![a-z])")


class Place(NamedTuple):
    """`split` and `label` are None outside their folders. `below` has the folders within the class's."""

    split: Split | None
    label: str | None = None
    below: Folders = ()
    person: str | None = None


@dataclass(frozen=True)
class Layout:
    """`wrapper` holds everything else. `places` has an entry for each folder that holds images."""

    wrapper: Folders
    has_splits: bool
    places: dict[Folders, Place]

    @cached_property
    def classes(self) -> set[str]:
        """Those of the training split, or else of all."""
        places = [one for one in self.places.values() if one.split == "train"] or self.places.values()
        return {identity(one.label) for one in places if one.split and one.label}

    def setting(self, *endings: str) -> str:
        """By default, the pattern that reads the folders as the conventions do."""
        start = "".join(f"{literal(name)}/" for name in self.wrapper)
        start += "{split}/" if self.has_splits else ""
        return option("pattern", *(start + ending for ending in endings or ["{class}/**"]))


def literal(text: str) -> str:
    """As part of a pattern."""
    return re.sub(r"[,{}*!]", "?", text)


@lru_cache
def split_named(name: str) -> Split | None:
    """For a name that is nothing but a split's."""
    return _split(re.fullmatch(_WORDS, loose(name)))


def split_within(name: str) -> Split | None:
    """For a name that has a split's among its words. The last one counts."""
    return _split(_WITHIN.match(identity(name)))


def _split(found: re.Match[str] | None) -> Split | None:
    return next((split for split in SPLITS if found and found[split]), None)


def splits_of_paths(names: Sequence[str]) -> list[Split | None]:
    """Each file's split, if the folders in which the paths differ have a training split and another."""
    paths = list(map(folders_of, names))
    shared = len(os.path.commonprefix(folders := list(set(paths))))  # noqa: RUF071
    splits = splits_among(name for path in folders for name in path[shared:])
    found = {path: next(filter(None, map(splits.get, path[shared:])), None) for path in folders}
    return [found[path] for path in paths] if {"train"} < set(splits.values()) else [None] * len(paths)


def folders_of(name: str) -> Folders:
    return tuple(name.split("/")[:-1])


def find_layout(
    folders: Collection[Folders], classes: Sequence[str] | None, level: int | None, at_site: bool = False
) -> Layout:
    """`folders` hold images, and those at `level` are people's. One in `classes` is no wrapper or split."""
    known = {identity(name) for name in classes or ()}
    wrapper = Folders()
    inside = {path: tuple(as_stated(name, known) for name in path) for path in folders}
    least = max(level, 2) if level and (level == 1 or at_site) else 0
    while (top := _wrapper(inside.values(), known)) and max(map(len, inside.values())) != least:
        wrapper = (*wrapper, top)
        inside = {path: rest[1:] for path, rest in inside.items()}
    splits = splits_among(tops := {rest[0] for rest in inside.values() if rest})
    # At a site, a class called `valid` or a person called `test` must not cost the other images their place.
    is_class = at_site and level != 1 and "train" not in splits.values() and tops > splits.keys()
    if is_class or not _has_splits(inside.values(), known):
        return Layout(wrapper, False, _places("train", inside, level, known))
    below: dict[Split | None, dict[Folders, Folders]] = defaultdict(dict)
    for path, rest in inside.items():
        # Unpacking train.zip into a folder of its name gives train/train.
        depth = 2 if len(rest) > 2 and identity(rest[1]) == identity(rest[0]) else 1
        split = splits.get(rest[0]) if rest else None
        is_whole = at_site and (not split or (split == "train" and level and len(rest) < 3))
        below["train" if is_whole else split][path] = rest if is_whole else rest[depth:]
    places = _places("train", below.pop("train", {}), level, known)
    known |= {identity(place.label) for place in places.values() if place.label}
    for split, paths in below.items():
        places |= _places(split, paths, level, known)
    return Layout(wrapper, True, places)


def _places(
    split: Split | None, paths: Mapping[Folders, Folders], level: int | None, known: set[str]
) -> dict[Folders, Place]:
    """`paths` maps each folder to its part below the split."""
    first, second = ({identity(path[at]) for path in paths.values() if len(path) > at} for at in (0, 1))
    # Images for scoring may lie in plain class folders although those for training are under people.
    if level == 1 and not (second and (second <= known or not first <= known)):
        level = None
    by_site = known.isdisjoint(first) and not known.isdisjoint(second)
    places = {}
    for path, rest in paths.items():
        label, *below = (rest[1:] if level == 1 or by_site else rest) or (None,)
        person = rest[level - 1] if level and len(rest) >= level else None
        places[path] = Place(split, label, tuple(map(str, below)), person)
    return places


def as_stated(name: str, known: set[str]) -> str:
    """`T-shirt%2Ftop` is the folder of the class `T-shirt/top`."""
    return unquote(name) if identity(name) not in known and identity(unquote(name)) in known else name


def splits_among(siblings: Iterable[str]) -> dict[str, Split]:
    """`seg_train` beside `seg_test` is a split; `freight_train` beside `blood_test` is not."""
    found = {name: match for name in set(siblings) if (match := _SPLIT.fullmatch(identity(name)))}
    by_prefix: dict[str | None, dict[str, Split]] = defaultdict(dict)
    kinds = set(map(_split, found.values()))
    for name, match in found.items():
        # `test1` and `eval` may well be classes, unless there is a split to train on and another.
        if {"train"} < kinds or (match["word"][:3] in ("tra", "val", "tes") and not match["number"]):
            by_prefix[match["prefix"]][name] = _split(match) or "train"
    bare = by_prefix.pop(None, {})
    families = [names for names in by_prefix.values() if {"train"} < set(names.values())]
    splits = bare | families[0] if len(families) == 1 else bare
    # Beside a test split, `eval` is for validation.
    spare = {name for name in splits if splits[name] == "test" and "test" not in found[name]["word"]}
    return splits | dict.fromkeys(spare if Counter(splits.values())["test"] > len(spare) else (), "val")


def one_for_each(names: Collection[str], origin: str, request: Request) -> dict[Split, str]:
    """The name that is most plainly each split's. The others are left out, with a warning."""
    found = splits_among(names)
    plainest_last = sorted(found, key=lambda name: (split_named(name) == found[name], -len(name), name))
    chosen = {found[name]: name for name in plainest_last}
    if request.need_labels and (others := [name for name in names if name not in chosen.values()]):
        remedy = "give one as the test data to score on it"
        request.note(f"Warning: leaving out the further splits {brief(others)} of {origin}; {remedy}.")
    return chosen


def _wrapper(paths: Collection[Folders], known: set[str]) -> str | None:
    """The one top folder, unless it looks like a lone class or a lone split."""
    tops = {path[0] if path else None for path in paths}
    if len(tops) != 1 or (top := tops.pop()) is None:
        return None
    children = {path[1] for path in paths if len(path) > 1}
    if not children or (len(children) == 1 and (top,) in paths):
        return None
    if identity(top) in known:
        others = children - splits_among(children).keys()
        return top if all(identity(child) in known for child in others) else None
    if splits_among([top]):
        return top if _has_splits([path[1:] for path in paths], known) else None
    return top


def _has_splits(paths: Collection[Folders], known: set[str]) -> bool:
    """`valid` and `invalid` full of images are classes; `valid` full of folders is a split."""
    below = [path for path in paths if path]
    splits = splits_among(path[0] for path in below)
    in_splits = [path for path in below if path[0] in splits and identity(path[0]) not in known]
    if any(len(path) > 1 for path in in_splits):
        return True
    return len(in_splits) == len(below) and any(splits[path[0]] == "train" for path in in_splits)
