"""Scores of a classifier on labelled images, with 95% intervals. They read the images without noise.

Every interval is Wilson's. For a score that is no plain proportion, it uses the number of trials that
would give a proportion the same variance.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from fedgen.data.images import ImageSet

_Z = 1.959963984540054
_MOST_CLASSES_IN_CONFUSION = 1000
OVERALL = ("accuracy", "balanced_accuracy", "auroc")

# A score and its number of trials; None where the images cannot give the score.
Estimate = tuple[float, float] | None


def score(data: ImageSet, probabilities: NDArray[np.floating]) -> dict[str, Any]:
    """`probabilities` is N×classes. Means over classes leave out those that `data` lacks."""
    predicted, counts, total = probabilities.argmax(1), data.counts(), len(data)
    hits = np.bincount(data.labels[predicted == data.labels], minlength=len(counts))
    false_alarms = np.bincount(predicted, minlength=len(counts)) - hits
    present = counts > 0
    aurocs, mean_auroc = _aurocs(data, probabilities)
    overall = {
        "accuracy": _proportion(hits.sum(), total),
        "balanced_accuracy": (
            (hits[present] / counts[present]).mean(),
            present.sum() ** 2 / (1 / counts[present]).sum(),
        ),
        "auroc": mean_auroc,
    }
    classes = [
        {"name": name, "images": int(count)}
        | _with_intervals(
            sensitivity=_proportion(hit, count),
            specificity=_proportion(total - count - alarms, total - count),
            auroc=auroc,
        )
        for name, count, hit, alarms, auroc in zip(
            data.classes, counts, hits, false_alarms, aurocs, strict=True
        )
    ]
    confusion = None
    if len(counts) <= _MOST_CLASSES_IN_CONFUSION:
        cells = np.bincount(data.labels * len(counts) + predicted, minlength=len(counts) ** 2)
        confusion = cells.reshape(len(counts), -1).tolist()
    heading = {"images": total, "private": False, "confidence": 0.95}
    return heading | _with_intervals(**overall) | {"classes": classes, "confusion": confusion}


def _proportion(successes: float, trials: float) -> Estimate:
    return (successes / trials, trials) if trials else None


def _aurocs(data: ImageSet, probabilities: NDArray[np.floating]) -> tuple[list[Estimate], Estimate]:
    """Each class against the rest, and their mean, with DeLong's variance."""
    estimates: list[Estimate] = []
    influences, smaller_sides = np.zeros(len(data)), []
    for label, count in enumerate(data.counts()):
        others = len(data) - count
        if not (count and others):
            estimates.append(None)
            continue
        scores, inside = probabilities[:, label], data.labels == label
        ranks = rankdata(scores)
        wins = (ranks[inside] - rankdata(scores[inside])) / others
        losses = 1 - (ranks[~inside] - rankdata(scores[~inside])) / count
        area, influence = wins.mean(), np.empty(len(data))
        influence[inside], influence[~inside] = (wins - area) / count, (losses - area) / others
        estimates.append(_equivalent(area, influence, min(count, others)))
        influences += influence
        smaller_sides.append(min(count, others))
    areas = [estimate[0] for estimate in estimates if estimate]
    if not areas:
        return estimates, None
    fewest = len(areas) / sum(1 / side for side in smaller_sides) * max(1, len(areas) / 2)
    return estimates, _equivalent(float(np.mean(areas)), influences / len(areas), fewest)


def _equivalent(area: float, influence: NDArray[np.float64], images: float) -> Estimate:
    """DeLong's variance vanishes near a perfect score, so few `images` also bound the trials."""
    variance = float((influence**2).sum())
    return area, min(area * (1 - area) / variance, 2 * images) if variance > 0 else images


def _with_intervals(**estimates: Estimate) -> dict[str, Any]:
    values = {name: estimate and float(estimate[0]) for name, estimate in estimates.items()}
    return values | {
        "intervals": {name: estimate and _wilson(*estimate) for name, estimate in estimates.items()}
    }


def _wilson(share: float, trials: float) -> list[float]:
    pull = _Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return [float(max(0, min(share, centre - half))), float(min(1, max(share, centre + half)))]
