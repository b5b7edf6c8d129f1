"""Seeded divisions of a simulation's records: among clients, and into training and held-out ones."""

import numpy as np
from numpy.typing import NDArray

from fedgen.config.partition import PartitionSettings
from fedgen.errors import FedgenError
from fedgen.partitioners import assign, group

# Each use of the run's seed has a stream of its own, so that no two are correlated.
_VALIDATION = 3
_HOLDOUT = 4

People = NDArray[np.int64] | None


def partition(
    labels: NDArray[np.integer],
    n_classes: int,
    settings: PartitionSettings,
    seed: int,
    people: People = None,
    own: object = None,
) -> list[NDArray[np.int64]]:
    """The ascending record indices of each client. No record goes to two; some clients may get none.

    With `people`, whole people are dealt, each as one record of their most common class.
    """
    if len(labels) and not 0 <= labels.min() <= labels.max() < n_classes:
        raise ValueError(f"labels must lie between 0 and {n_classes - 1}")
    person = _persons(len(labels), people)
    holders, classes, counts = _holdings(person, labels)
    labels = _least_of_each(holders, classes, -counts)
    found, clients = assign(labels, n_classes, settings, seed, own)
    return group(found[person], clients + 1)[:clients]


def hold_out(count: int, share: float, seed: int, people: People = None) -> NDArray[np.bool_]:
    """Which of `count` records are held out. With `people`, the `share` is of them."""
    person = _persons(count, people)
    count = int(person.max(initial=-1)) + 1
    units = "images" if people is None else "people"
    held = round(share * count)
    if not 0 < held < count:
        cause = f"data.validation={share:g} holds out {held:,} of {count:,} {units}"
        raise FedgenError(f"{cause}; choose a share that leaves {units} on both sides.")
    order = np.random.default_rng([seed, _VALIDATION]).permutation(count)
    return np.isin(person, order[:held])


def hold_out_by_class(
    labels: NDArray[np.int64], owners: NDArray[np.int64], share: float, seed: int, people: People = None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The indices that are kept, and the `share` of each class that is held out, evenly over `owners`.

    Every class keeps at least one record, so few records may leave nothing to hold out. People count for
    the rarest class that they have, so that it is found on both sides.
    """
    person = _persons(len(labels), people)
    holders, classes, _ = _holdings(person, labels)
    rarest = _least_of_each(holders, classes, np.bincount(classes)[classes])
    held = _held(rarest, owners[np.unique(person, return_index=True)[1]], share, seed)
    for members in group(classes, int(classes.max(initial=0)) + 1):
        if held[holders[members]].all():
            held[holders[members[:1]]] = False
    return np.flatnonzero(~held[person]), np.flatnonzero(held[person])


def _held(labels: NDArray[np.int64], owners: NDArray[np.int64], share: float, seed: int) -> NDArray[np.bool_]:
    rng = np.random.default_rng([seed, _HOLDOUT])
    order = np.lexsort((rng.random(len(labels)), owners))
    held = np.zeros(len(labels), np.bool_)
    for members in group(labels[order], int(labels.max(initial=0)) + 1):
        count = min(round(share * len(members)), len(members) - 1)
        if count > 0:
            picks = (np.arange(count) * len(members) + rng.integers(len(members))) // count
            held[order[members[picks]]] = True
    return held


def _persons(count: int, people: People) -> NDArray[np.int64]:
    """Each record's person, numbered from 0. Without `people`, each record is one."""
    return np.arange(count) if people is None else np.unique(people, return_inverse=True)[1]


def _holdings(
    person: NDArray[np.int64], labels: NDArray[np.integer]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Each pair of a person and a class that occurs, and its number of records."""
    pairs, counts = np.unique(np.stack([person, labels]), axis=1, return_counts=True)
    return pairs[0], pairs[1], counts


def _least_of_each(
    holders: NDArray[np.int64], classes: NDArray[np.int64], rank: NDArray[np.int64]
) -> NDArray[np.int64]:
    """For each person, the class of least `rank`; of equals, the first."""
    order = np.lexsort((classes, rank, holders))
    return classes[order[np.unique(holders[order], return_index=True)[1]]]
