"""Class lists, and matching a source's labels to one by name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedgen.config.base import MAX_CLASSES
from fedgen.data.faults import brief
from fedgen.data.names import distinct, identity, tidy
from fedgen.errors import FedgenError

Kind = Literal["listed", "named", "numbered"]


@dataclass(frozen=True, eq=False)
class Labels:
    """`indices` point into `classes`.

    The source either `listed` its classes in an order of its own, `named` a class for each record, or
    only `numbered` them.
    """

    indices: NDArray[np.int64]
    classes: tuple[str, ...]
    kind: Kind


def numerals(count: int) -> tuple[str, ...]:
    """The class list of a source that has integer labels and no names."""
    return tuple(str(label) for label in range(count))


def from_names(names: Sequence[str], origin: str, listed: Sequence[str] | None = None) -> Labels:
    """Labels from one name per record, and the source's own class list if it has one."""
    found = tuple(distinct(names))
    if len(found) > MAX_CLASSES:
        raise FedgenError(
            f"{origin} has {len(found):,} classes, such as {found[0]!r}; give at most {MAX_CLASSES:,}."
        )
    position = _positions(found)
    index = {name: position[identity(name)] for name in set(names)}
    labels = Labels(np.array([index[name] for name in names], np.int64), found, "named")
    if listed is None:
        return labels
    classes = class_list(listed, origin)
    return Labels(match(labels, classes, origin), classes, "listed")


def class_list(names: Sequence[str], origin: str) -> tuple[str, ...]:
    """The classes that `origin` lists, once they are known to differ."""
    counts = Counter(map(identity, names))
    for name in names:
        if counts[identity(name)] > 1:
            raise FedgenError(f"{origin} lists the class {name!r} more than once; give each class one name.")
    return tuple(map(tidy, names))


def union(sources: Sequence[Labels], origin: str) -> tuple[str, ...]:
    """Every class of `sources`: in the order of one that lists them all, or else in natural order."""
    classes = tuple(distinct(name for labels in sources for name in labels.classes))
    named = tuple(name for labels in sources if labels.kind != "numbered" for name in labels.classes)
    if named and any(_are_positions(labels, named) for labels in sources):
        raise FedgenError(
            f"Some of {origin} name their classes and others only number them; "
            "list the names in data.classes, in the order of the numbers."
        )
    for labels in sources:
        if labels.kind == "listed" and len(labels.classes) == len(classes):
            return labels.classes
    return classes


def match(labels: Labels, classes: tuple[str, ...], origin: str) -> NDArray[np.int64]:
    """Each record's position in `classes`. Only classes that have records need be listed."""
    position = _positions(numerals(len(classes)) if _are_positions(labels, classes) else classes)
    table = np.array([position.get(identity(name), -1) for name in labels.classes], np.int64)
    matched = table[labels.indices]
    if (matched < 0).any():
        name = labels.classes[labels.indices[matched.argmin()]]
        raise FedgenError(
            f"{origin} has the label {name!r}, which is not among the classes ({brief(classes, 10)}); "
            "list every label in data.classes."
        )
    return matched


def _positions(classes: Sequence[str]) -> dict[str, int]:
    return {identity(name): index for index, name in enumerate(classes)}


def _are_positions(labels: Labels, classes: tuple[str, ...]) -> bool:
    """Whether the labels are bare integers to be read as positions in `classes`, not as names in it."""
    return labels.kind == "numbered" and not any(name.isdecimal() for name in classes)
