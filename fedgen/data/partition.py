"""Seeded divisions of a simulation's records: among clients, and into training and held-out ones."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fedgen.config.settings import PartitionSettings
from fedgen.errors import FedgenError

# Each use of the run's seed has a stream of its own, so that no two are correlated.
_ORDER, _WEIGHTS, _VALIDATION, _HOLDOUT = 1, 2, 3, 4

People = NDArray[np.int64] | None


def partition(
    labels: NDArray[np.integer], n_classes: int, settings: PartitionSettings, seed: int, people: People = None
) -> list[NDArray[np.int64]]:
    """The ascending record indices of each client. Every record goes to one client; some may get none.

    With `people`, whole people are dealt, each as one record of their most common class.
    """
    if len(labels) and not 0 <= labels.min() <= labels.max() < n_classes:
        raise ValueError(f"labels must lie between 0 and {n_classes - 1}")
    if people is None:
        return group(_owners(labels, n_classes, settings, seed), settings.clients)
    person = _from_zero(people)
    holders, classes, counts = _holdings(person, labels)
    usual = _least_of_each(holders, classes, -counts)
    return group(_owners(usual, n_classes, settings, seed)[person], settings.clients)


def _owners(
    labels: NDArray[np.integer], n_classes: int, settings: PartitionSettings, seed: int
) -> NDArray[np.int64]:
    rng = np.random.default_rng([seed, _ORDER])
    order = rng.permutation(len(labels))
    owners = np.empty(len(labels), np.int64)
    if settings.scheme == "even":
        owners[order] = np.arange(len(labels)) % settings.clients
    else:
        members = group(labels[order], n_classes)
        for positions, log_weights in zip(members, _log_weights(n_classes, settings, seed), strict=True):
            owners[order[positions]] = _apportion(len(positions), log_weights, rng)
    return owners


def hold_out(
    count: int, share: float, seed: int, people: People = None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The ascending indices of the records that are kept, and of the `share` that is held out.

    With `people`, it is a share of them.
    """
    person = np.arange(count) if people is None else _from_zero(people)
    count, units = int(person.max(initial=-1)) + 1, "images" if people is None else "people"
    held = round(share * count)
    if not 0 < held < count:
        cause = f"data.validation={share:g} holds out {held:,} of {count:,} {units}"
        raise FedgenError(f"{cause}; choose a share that leaves {units} on both sides.")
    order = np.random.default_rng([seed, _VALIDATION]).permutation(count)
    chosen = np.isin(person, order[:held])
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)


def hold_out_by_class(
    labels: NDArray[np.int64], owners: NDArray[np.int64], share: float, seed: int, people: People = None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Like `hold_out`, but takes `share` of each class, spread evenly over the records' `owners`.

    Every class keeps at least one record, so few records may leave nothing to hold out.
    """
    if people is None:
        held = _held(labels, owners, share, seed)
    else:
        held = _held_people(labels, owners, share, seed, _from_zero(people))
    return np.flatnonzero(~held), np.flatnonzero(held)


def _held_people(
    labels: NDArray[np.int64], owners: NDArray[np.int64], share: float, seed: int, person: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """People count for the rarest class that they have, so that it is found on both sides."""
    holders, classes, _ = _holdings(person, labels)
    rarest = _least_of_each(holders, classes, np.bincount(classes)[classes])
    held = _held(rarest, owners[np.unique(person, return_index=True)[1]], share, seed)
    for members in group(classes, int(classes.max(initial=0)) + 1):
        if held[holders[members]].all():
            held[holders[members[:1]]] = False
    return held[person]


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


def _from_zero(people: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.unique(people, return_inverse=True)[1]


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


def _log_weights(n_classes: int, settings: PartitionSettings, seed: int) -> Iterator[NDArray[np.float64]]:
    """For each class, the log of every client's claim on it, up to a constant.

    A Dirichlet draw is a set of Gamma(α) draws over their sum. `by_class` sums over clients, which
    `_apportion` does anyway; `by_client` first sums over each client's classes. Repeating the same
    draws for that sum saves holding a table of clients × classes.
    """

    def draws() -> Iterator[NDArray[np.float64]]:
        rng = np.random.default_rng([seed, _WEIGHTS])
        return (_log_gamma(settings.alpha, settings.clients, rng) for _ in range(n_classes))

    log_totals = functools.reduce(np.logaddexp, draws()) if settings.scheme == "by_client" else 0.0
    return (draw - log_totals for draw in draws())


def _log_gamma(alpha: float, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Logs of Gamma(α) draws, by Gamma(α) = Gamma(α + 1) · U^(1/α). At small α the draws underflow to 0."""
    return np.log(rng.standard_gamma(alpha + 1, count)) - rng.standard_exponential(count) / alpha


def _apportion(count: int, log_weights: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.int64]:
    """A client for each of `count` records, so that each gets its share to within one record.

    The random offset makes rounding fair: without it, the same clients would get every small class.
    """
    edges = np.cumsum(np.exp(log_weights - log_weights.max()))
    points = (np.arange(count) + rng.random()) / max(count, 1) * edges[-1]
    return np.searchsorted(edges[:-1], points, side="right")


def group(keys: NDArray[np.integer], count: int) -> list[NDArray[np.int64]]:
    """For each key below `count`, the ascending positions at which it occurs."""
    return np.split(np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys, minlength=count))[:-1])
