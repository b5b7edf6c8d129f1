"""Each class's sensitivity against its size, and what that does and does not show."""

import math
from typing import Any

import numpy as np
import scipy

from fedgen.runs.report.contents import Contents
from fedgen.runs.report.guarantee import count_noise

_LEAST_RATIO = 2.0
# With fewer classes, not even a perfect order is significant.
_FEWEST_CLASSES = 5
_SIGNIFICANCE = 0.05
_MOST_POINTS = 1000
_MOST_TICKS = 6


def scored_classes(contents: Contents) -> list[dict[str, Any]]:
    """Each class's entry in the metrics, with its `size` in the training data.

    Sizes count the sites whose release was used: true images in a simulation, else noised units.
    """
    counts = contents.true_counts or contents.noised_counts
    used = [counts[client.name] for client in contents.result.used if client.name in counts]
    sizes = np.sum(used, axis=0).clip(min=0) if used else None
    return [
        scores | {"size": None if sizes is None else float(sizes[label])}
        for label, scores in enumerate(contents.result.metrics.get("classes", ()))
    ]


def size_noise(contents: Contents) -> float:
    """The standard deviation of the noise in a class's size."""
    if contents.true_counts:
        return 0.0
    return count_noise(contents.events) * math.sqrt(len(contents.noised_counts))


def rarity(classes: list[dict[str, Any]], noise: float) -> dict[str, Any] | None:
    """`points` and `ticks` give each class and each round size its place, from 0 to 100, on a log axis.

    `small` and `large` are the mean sensitivities of the `third` smallest and largest classes.
    """
    known = [one for one in classes if one["size"] is not None and one["sensitivity"] is not None]
    if len(known) < 2:
        return None
    known.sort(key=lambda one: max(one["size"], 1))
    sizes = np.array([one["size"] for one in known]).clip(min=1)
    found = np.array([one["sensitivity"] for one in known])
    low = sizes[0] / 1.5
    high = sizes[-1] * 1.5

    def place(size: float) -> float:
        return round(100 * math.log(size / low) / math.log(high / low), 2)

    third = max(1, len(known) // 3)
    points = list(zip(map(place, sizes), known, strict=True))
    return _trend(sizes, found, noise) | {
        "points": points[:: math.ceil(len(known) / _MOST_POINTS)],
        "ticks": [(place(tick), tick) for tick in _ticks(low, high)],
        "classes": len(known),
        "third": third,
        "small": float(found[:third].mean()),
        "large": float(found[-third:].mean()),
    }


def _trend(sizes: np.ndarray, found: np.ndarray, noise: float) -> dict[str, Any]:
    """The `finding`, and Kendall's `tau` with its `p_value` if it came to a test."""
    if sizes.max() < _LEAST_RATIO * sizes.min():
        return {"finding": "similar_sizes"}
    if sizes.std() < 1.5 * noise:
        return {"finding": "noisy_sizes"}
    if len(sizes) < _FEWEST_CLASSES:
        return {"finding": "few_classes"}
    if found.min() == found.max():
        return {"finding": "no_trend"}
    tau, p_value = map(float, scipy.stats.kendalltau(sizes, found))
    direction = "rare_worse" if tau > 0 else "rare_better"
    return {"finding": direction if p_value < _SIGNIFICANCE else "no_trend", "tau": tau, "p_value": p_value}


def _ticks(low: float, high: float) -> list[int]:
    """The finest set of round numbers that leaves room for their labels."""
    for leads in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        round_sizes = {int(lead * 10**power) for power in range(10) for lead in leads}
        ticks = sorted(size for size in round_sizes if low <= size <= high)
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks
