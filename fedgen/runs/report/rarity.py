"""Each class's sensitivity against its size, and what that does and does not show."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.stats import kendalltau

from fedgen.runs.report.contents import Contents
from fedgen.runs.report.guarantee import count_noise

_LEAST_RATIO = 2.0
# With fewer classes, not even a perfect order is significant.
_FEWEST_CLASSES = 5
_SIGNIFICANCE = 0.05
_MOST_POINTS = 1000
_MOST_TICKS = 6

Finding = Literal["similar_sizes", "noisy_sizes", "few_classes", "no_trend", "rare_worse", "rare_better"]


@dataclass(frozen=True)
class Scored:
    """`scores` is the class's entry in the metrics, and `size` its size in the training data."""

    name: str
    size: float | None
    scores: dict[str, Any]


@dataclass(frozen=True)
class Rarity:
    """`points` and `ticks` give each class and each round size its place, from 0 to 100, on a log axis.

    `small` and `large` are the mean sensitivities of the `third` smallest and largest classes.
    """

    points: list[tuple[float, Scored]]
    ticks: list[tuple[float, int]]
    classes: int
    finding: Finding
    third: int
    small: float
    large: float
    tau: float | None
    p_value: float | None


def scored_classes(contents: Contents) -> list[Scored]:
    """Sizes count the sites whose release was used: true images in a simulation, else noised units."""
    counts = contents.true_counts or contents.noised_counts
    used = [counts[c.name] for c in contents.result.clients if c.status == "ok" and c.name in counts]
    sizes = np.sum(used, axis=0).clip(min=0) if used else None
    return [
        Scored(scores["name"], None if sizes is None else float(sizes[label]), scores)
        for label, scores in enumerate(contents.result.metrics.get("classes", ()))
    ]


def size_noise(contents: Contents) -> float:
    """The standard deviation of the noise in a class's size."""
    if contents.true_counts:
        return 0.0
    return count_noise(contents.events) * math.sqrt(len(contents.noised_counts))


def rarity(classes: list[Scored], noise: float) -> Rarity | None:
    known = [
        (max(c.size, 1), c) for c in classes if c.size is not None and c.scores["sensitivity"] is not None
    ]
    if len(known) < 2:
        return None
    known.sort(key=lambda pair: pair[0])
    sizes = np.array([size for size, _ in known])
    found = np.array([scored.scores["sensitivity"] for _, scored in known])
    low, high = sizes[0] / 1.5, sizes[-1] * 1.5

    def place(size: float) -> float:
        return round(100 * math.log(size / low) / math.log(high / low), 2)

    third = max(1, len(known) // 3)
    finding, tau, p_value = _trend(sizes, found, noise)
    return Rarity(
        points=[(place(size), scored) for size, scored in known[:: math.ceil(len(known) / _MOST_POINTS)]],
        ticks=[(place(tick), tick) for tick in _ticks(low, high)],
        classes=len(known),
        finding=finding,
        third=third,
        small=float(found[:third].mean()),
        large=float(found[-third:].mean()),
        tau=tau,
        p_value=p_value,
    )


def _trend(sizes: np.ndarray, found: np.ndarray, noise: float) -> tuple[Finding, float | None, float | None]:
    if sizes.max() < _LEAST_RATIO * sizes.min():
        return "similar_sizes", None, None
    if sizes.std() < 1.5 * noise:
        return "noisy_sizes", None, None
    if len(sizes) < _FEWEST_CLASSES:
        return "few_classes", None, None
    if found.min() == found.max():
        return "no_trend", None, None
    tau, p_value = map(float, kendalltau(sizes, found))
    if p_value >= _SIGNIFICANCE:
        return "no_trend", tau, p_value
    return "rare_worse" if tau > 0 else "rare_better", tau, p_value


def _ticks(low: float, high: float) -> list[int]:
    """The finest set of round numbers that leaves room for their labels."""
    for leads in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        round_sizes = {int(lead * 10**power) for power in range(10) for lead in leads}
        ticks = sorted(size for size in round_sizes if low <= size <= high)
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks
