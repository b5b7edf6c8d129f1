"""Operating points: a threshold on a class's probability, what it would give, and the labels under it."""

import math
from collections.abc import Mapping, Sequence
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen import metrics
from fedgen.data.images import ImageSet
from fedgen.data.names import identity
from fedgen.errors import FedgenError
from fedgen.formatting import listing

_DIGITS = 6


def operating_points(
    data: ImageSet, probabilities: NDArray[np.floating], sensitivity: float
) -> list[dict[str, Any]]:
    """For each class that `data` has beside others, the highest threshold that finds this share of it."""
    from sklearn.metrics import roc_curve

    points = []
    people = metrics.people_of(data)
    for label, name in enumerate(data.classes):
        inside = data.labels == label
        if inside.all() or not inside.any():
            continue
        _, found, thresholds = roc_curve(inside, probabilities[:, label], drop_intermediate=False)
        # Rounded down, it finds the same images when it is typed again.
        highest = Decimal(float(thresholds[np.argmax(found >= sensitivity - 1e-12)]))
        threshold = float(Context(prec=_DIGITS, rounding=ROUND_FLOOR).plus(highest))
        called = probabilities[:, label] >= threshold
        scores = metrics.with_intervals(
            sensitivity=metrics.proportion(called, inside, people),
            specificity=metrics.proportion(~called, ~inside, people),
            ppv=metrics.proportion(inside, called, people),
            npv=metrics.proportion(~inside, ~called, people),
        )
        points.append({"name": name, "threshold": threshold} | scores)
    return points


def checked_thresholds(thresholds: Mapping[str, Any], classes: Sequence[str]) -> dict[int, float]:
    """By label."""
    labels = {identity(name): label for label, name in enumerate(classes)}
    found = {}
    for name, value in thresholds.items():
        if (label := labels.get(identity(str(name)))) is None:
            raise FedgenError(
                f"A threshold is for {name!r}; the classifier's classes are {listing(classes, 30)}, and "
                "each takes a --threshold of its own."
            )
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if label in found:
            raise FedgenError(f"The class {classes[label]!r} has two thresholds; keep one.")
        if not 0 <= number <= 1:
            raise FedgenError(
                f"The threshold of {name!r} cannot be {value}; give one probability, such as 0.2."
            )
        found[label] = number
    return found


def labels_under(
    thresholds: Mapping[int, float],
    probabilities: NDArray[np.floating],
    evidence: NDArray[np.floating],
    lost: Sequence[int] = (),
) -> NDArray[np.int64]:
    """A class that reaches its threshold is first, and one that misses it last. Else `evidence` decides."""
    ranks = np.zeros(probabilities.shape, np.int8)
    for label, threshold in thresholds.items():
        ranks[:, label] = np.where(probabilities[:, label] >= threshold, 1, -1)
    ranks[:, list(lost)] = -2
    return np.where(ranks == ranks.max(1, keepdims=True), evidence, -np.inf).argmax(1)
