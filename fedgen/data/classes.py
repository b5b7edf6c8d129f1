"""Class lists, and matching a source's labels to one by name."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedgen.config.base import MAX_CLASSES
from fedgen.data.faults import option
from fedgen.data.names import distinct, identity, in_order, tidy
from fedgen.errors import FedgenError
from fedgen.formatting import listing


@dataclass(frozen=True, eq=False)
class Labels:
    """`indices` point into `classes`, and are -1 for a record with no label or several.

    The source either `listed` its classes in an order of its own, `named` a class for each record, or
    only `numbered` them.
    """

    indices: NDArray[np.int64]
    classes: tuple[str, ...]
    kind: Literal["listed", "named", "numbered"]


def numerals(count: int) -> tuple[str, ...]:
    """The class list of a source that has integer labels and no names."""
    return tuple(str(label) for label in range(count))


def from_names(names: Sequence[str], origin: str, listed: Sequence[str] | None = None) -> Labels:
    """Labels from one name per record, and the source's own class list if it has one."""
    found = tuple(in_order({tidy(name) for name in set(names)}))
    if len(found) > MAX_CLASSES:
        raise FedgenError(f"{origin} has {len(found):,} classes; give at most {MAX_CLASSES:,}.")
    position = {name: index for index, name in enumerate(found)}
    labels = Labels(np.array([position[tidy(name)] for name in names], np.int64), found, "named")
    if listed is None:
        return labels
    classes = class_list(listed, origin)
    return Labels(match(labels, classes, origin), classes, "listed")


def class_list(names: Sequence[str], origin: str) -> tuple[str, ...]:
    """The classes that `origin` lists, once they are known to differ, if only in letter case."""
    classes = tuple(map(tidy, names))
    if twice := [name for name, count in Counter(classes).items() if count > 1]:
        raise FedgenError(f"{origin} lists the class {twice[0]!r} more than once; give each class one name.")
    return classes


def union(sources: Sequence[Labels], origin: str) -> tuple[str, ...]:
    """Every class of `sources`: in the order of one that lists them all, or else in natural order."""
    named = tuple(name for labels in sources if labels.kind != "numbered" for name in labels.classes)
    if named and any(_are_positions(labels, named) for labels in sources):
        remedy = "list the names in data.classes, in the order of the numbers"
        raise FedgenError(f"Some of {origin} name their classes and others only number them; {remedy}.")
    lists = [labels.classes for labels in sources if labels.kind == "listed"]
    twins = {key for one in lists for key, count in Counter(map(identity, one)).items() if count > 1}
    names = {name for labels in sources for name in labels.classes}
    classes = in_order({*distinct(names), *(name for name in names if identity(name) in twins)})
    return next((one for one in lists if len(one) == len(classes)), tuple(classes))


def match(labels: Labels | None, classes: tuple[str, ...], origin: str | None) -> NDArray[np.int64]:
    """Each record's position in `classes`. A label outside them is an error in `origin`, or else -1."""
    if labels is None:
        raise ValueError(f"{origin} was listed without its labels")
    # Letter case counts only where two classes differ in nothing else.
    names = numerals(len(classes)) if _are_positions(labels, classes) else classes
    exact = {tidy(name): at for at, name in enumerate(names)}
    alike = Counter(map(identity, names))
    folded = {identity(name): at for at, name in enumerate(names) if alike[identity(name)] == 1}
    positions = [exact.get(name, folded.get(identity(name), -1)) for name in labels.classes]
    matched = np.array([*positions, -1], np.int64)[labels.indices]
    if origin and (outside := labels.indices[(matched < 0) & (labels.indices >= 0)]).size:
        cause = f"has the label {labels.classes[outside[0]]!r}, which is not among the classes"
        omission = option("rename", json.dumps({labels.classes[at]: None for at in np.unique(outside)[:20]}))
        remedy = (
            f"set {omission} to leave it out, or a class in place of null; or train with it in data.classes"
        )
        raise FedgenError(f"{origin} {cause} ({listing(classes)}); {remedy}.")
    return matched


def _are_positions(labels: Labels, classes: tuple[str, ...]) -> bool:
    """Whether the labels are bare integers to be read as positions in `classes`, not as names in it."""
    return labels.kind == "numbered" and not any(name.isdecimal() for name in classes)
