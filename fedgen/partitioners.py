"""Which of a simulation's clients gets each record: the built-in schemes, and the user's own."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.config.baselines import IN_MEMORY
from fedgen.config.partition import PartitionSettings
from fedgen.errors import FedgenError, summary
from fedgen.user_code import imported

# Each use of the run's seed has a stream of its own, so that no two are correlated. Hold-outs have 3 and 4.
_ORDER = 1
_WEIGHTS = 2
_CLASSES_PER_CLIENT = 2


def assign(
    labels: NDArray[np.integer], n_classes: int, settings: PartitionSettings, seed: int, own: Any = None
) -> tuple[NDArray[np.int64], int]:
    """Each record's client, and their number, which stands for a record that goes to none.

    `own` is a function or a partitioner of Flower Datasets, for the scheme of that name.
    """
    rng = np.random.default_rng([seed, _ORDER])
    clients = settings.clients
    if settings.is_own:
        if own is None and settings.scheme == IN_MEMORY:
            raise FedgenError(
                "partition.scheme=_own stands for an object; pass it as fedgen.run(partition=)."
            )
        own = imported(settings.scheme, "partition") if own is None else own
        if hasattr(own, "load_partition"):
            return _by_partitioner(own, labels, settings, rng)
        return _by_function(own, labels, clients, rng), clients
    order = rng.permutation(len(labels))
    found = np.empty(len(labels), np.int64)
    if settings.scheme == "even":
        found[order] = np.arange(len(labels)) % clients
        return found, clients
    weights = (_log_weights if settings.is_dirichlet else _fixed_classes)(n_classes, settings, seed)
    for positions, log_weights in zip(group(labels[order], n_classes), weights, strict=True):
        found[order[positions]] = _apportion(len(positions), log_weights, rng)
    return found, clients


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


def _fixed_classes(n_classes: int, settings: PartitionSettings, seed: int) -> Iterator[NDArray[np.float64]]:
    """The same for the scheme `classes`: each client in turn takes those that have the fewest holders."""
    each = settings.classes or _CLASSES_PER_CLIENT
    rng = np.random.default_rng([seed, _WEIGHTS])
    if not (fewest := math.ceil(n_classes / settings.clients)) <= each <= n_classes:
        raise FedgenError(
            f"With {settings.clients:,} clients and {n_classes:,} classes, partition.classes must be from "
            f"{fewest} to {n_classes}, not {each}, so that every class has a client."
        )
    holders = np.zeros(n_classes)
    holds = np.zeros((n_classes, settings.clients), bool)
    for client in range(settings.clients):
        taken = np.argsort(holders + rng.random(n_classes))[:each]
        holders[taken] += 1
        holds[taken, client] = True
    return (np.where(row, 0.0, -np.inf) for row in holds)


def _apportion(count: int, log_weights: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.int64]:
    """A client for each of `count` records, so that each gets its share to within one record.

    The random offset makes rounding fair: without it, the same clients would get every small class.
    """
    edges = np.cumsum(np.exp(log_weights - log_weights.max()))
    points = (np.arange(count) + rng.random()) / max(count, 1) * edges[-1]
    return np.searchsorted(edges[:-1], points, side="right")


def _by_function(
    function: Any, labels: NDArray[np.integer], clients: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    remedy = f"give a function of (labels, clients, rng) that returns each one's client, 0 to {clients - 1}"
    try:
        found = np.asarray(function(labels.copy(), clients, rng))
    except Exception as error:  # the user's code can raise anything
        raise FedgenError(f"The partition failed ({summary(error)}); {remedy}.") from error
    if found.shape != labels.shape or found.dtype.kind not in "iub":
        gave = f"{found.dtype} of the shape {found.shape} for {len(labels):,} records"
        raise FedgenError(f"The partition gave {gave}; {remedy}, as integers.")
    if len(outside := found[(found < 0) | (found >= clients)]):
        raise FedgenError(f"The partition gave a record to client {outside[0]}; {remedy}.")
    return found.astype(np.int64)


def _by_partitioner(
    partitioner: Any, labels: NDArray[np.integer], settings: PartitionSettings, rng: np.random.Generator
) -> tuple[NDArray[np.int64], int]:
    """The rows are shuffled, as a `FederatedDataset`'s are: `IidPartitioner` only cuts them into runs."""
    order = rng.permutation(len(labels))
    try:
        from datasets import Dataset  # comes with Flower Datasets

        partitioner = copy.deepcopy(partitioner)  # it takes a data set only once
        partitioner.dataset = Dataset.from_dict({"label": labels[order], "record": order})
        parts = [partitioner.load_partition(at)[:]["record"] for at in range(partitioner.num_partitions)]
    except Exception as error:
        raise FedgenError(
            f"The partitioner failed ({summary(error)}); give an instance with no data set, "
            'and partition_by="label" if it takes a column.'
        ) from error
    if "clients" in settings.model_fields_set and settings.clients != len(parts):
        raise FedgenError(
            f"The partitioner makes {len(parts):,} partitions, and partition.clients is "
            f"{settings.clients:,}; leave that setting out."
        )
    found = np.full(len(labels), len(parts))
    for client, records in enumerate(parts):
        found[records] = client
    if (found < len(parts)).sum() < sum(map(len, parts)):
        raise FedgenError(
            "The partitioner deals a record more than once, so the guarantee would not hold; choose another."
        )
    return found, len(parts)


def group(keys: NDArray[np.integer], count: int) -> list[NDArray[np.int64]]:
    """For each key below `count`, the ascending positions at which it occurs."""
    return np.split(np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys, minlength=count))[:-1])
