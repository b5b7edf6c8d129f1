"""Scores of a classifier on labelled images, with 95% intervals. They read the images without noise.

Every interval is Wilson's. For a score that is no plain proportion, it uses the number of trials that
would give a proportion the same variance. One person's images tend to be right or wrong together, so
where people are named, the trials are divided by Kish's design effect.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedgen.data.images import ImageSet

Z = 1.959963984540054
_MOST_CLASSES_IN_CONFUSION = 1000
# Classes are uneven if one is over so many times the size of another.
_UNEVEN = 2
BINS = 10
OVERALL = ("accuracy", "balanced_accuracy", "auroc")

Measure = Literal["accuracy", "balanced_accuracy"]
# A score and its number of trials; None where the images cannot give the score.
Estimate = tuple[float, float] | None
Values = NDArray[np.float64]
# Numbers each image's person from 0. If nobody is named, each image is a person.
People = NDArray[np.intp]


def headline(*class_sizes: Iterable[float], uneven: bool = False) -> Measure:
    """The measure to lead and to compare with, on sets of these `class_sizes` and any known to be `uneven`.

    On uneven classes, plain accuracy rewards a classifier for ignoring the rare ones.
    """
    held = ([size for size in sizes if size] for sizes in class_sizes)
    uneven = uneven or any(max(sizes) > _UNEVEN * min(sizes) for sizes in held if sizes)
    return "balanced_accuracy" if uneven else "accuracy"


def share_right(right: NDArray[np.bool_], labels: NDArray[np.int64], measure: Measure) -> float:
    if measure == "accuracy":
        return float(right.mean())
    counts = np.bincount(labels)
    return float((np.bincount(labels, right)[counts > 0] / counts[counts > 0]).mean())


def class_sizes(scores: Mapping[str, Any]) -> list[int]:
    return [one["images"] for one in scores.get("classes", ())]


def barely_recognised(scores: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The classes that are missed more often than found, and not clearly found more often than by a guess.

    The worst is first.
    """
    classes = scores.get("classes", ())
    missed = (one for one in classes if one["images"] and one["sensitivity"] < 1 / 2)
    weak = (one for one in missed if one["intervals"]["sensitivity"][0] <= 1 / len(classes))
    return sorted(weak, key=lambda one: one["sensitivity"])


def people_of(data: ImageSet) -> People:
    return np.arange(len(data)) if data.people is None else np.unique(data.people, return_inverse=True)[1]


def bins_of(probabilities: NDArray[np.floating]) -> NDArray[np.intp]:
    return np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], probabilities)


def calibration_error(labels: NDArray[np.int64], probabilities: NDArray[np.floating]) -> float:
    """The expected one: how far the likeliest class's probability is from how often it is right, by bins."""
    stated = probabilities.max(1)
    gaps = np.bincount(bins_of(stated), stated - (probabilities.argmax(1) == labels))
    return float(np.abs(gaps).sum() / len(labels))


def score(
    data: ImageSet, probabilities: NDArray[np.floating], predicted: NDArray[np.integer] | None = None
) -> dict[str, Any]:
    """`probabilities` is N×classes, and by default the likeliest class is the `predicted` one.

    Means over classes leave out those that `data` lacks.
    """
    predicted = probabilities.argmax(1) if predicted is None else predicted
    counts = data.counts()
    right = predicted == data.labels
    people = people_of(data)

    def sizes(images: NDArray[np.bool_]) -> dict[str, Any]:
        named = None if data.people is None else len(np.unique(people[images]))
        return {"images": int(images.sum()), "people": named}

    everyone = np.ones(len(data), bool)
    aurocs, mean_auroc = _aurocs(data, probabilities, people)
    overall = with_intervals(
        accuracy=proportion(right, everyone, people),
        balanced_accuracy=_balanced(right, data, people),
        auroc=mean_auroc,
    )
    classes = []
    for label, name in enumerate(data.classes):
        inside = data.labels == label
        found = with_intervals(
            sensitivity=proportion(right, inside, people),
            specificity=proportion(predicted != label, ~inside, people),
            auroc=aurocs[label],
        )
        classes.append({"name": name} | sizes(inside) | found)
    confusion = None
    if len(counts) <= _MOST_CLASSES_IN_CONFUSION:
        cells = np.bincount(data.labels * len(counts) + predicted, minlength=len(counts) ** 2)
        confusion = cells.reshape(len(counts), -1).tolist()
    heading = sizes(everyone) | {"private": False, "confidence": 0.95}
    return heading | overall | {"classes": classes, "confusion": confusion}


def _design_effect(people: People, weights: Values, influence: Values) -> float:
    """A score's variance over people, as a multiple of that over images; at least 1.

    Each image has a weight in the score, and an `influence`: that weight times its residual. A few
    people, or a score near 1, can hide the rare person whose images all fail. So both variances also
    get what Wilson's interval adds to a sample: z² more people, half of them wholly wrong.
    """
    shares = np.bincount(people, weights)
    added = Z**2 / 4 * np.square(shares).sum() / shares.sum() ** 2
    together = np.square(np.bincount(people, influence)).sum() + added * np.square(shares).sum()
    apart = np.square(influence).sum() + added * np.square(weights).sum()
    return max(1.0, float(together / apart))


def proportion(successes: NDArray[np.bool_], counted: NDArray[np.bool_], people: People) -> Estimate:
    if not (trials := int(counted.sum())):
        return None
    share = np.count_nonzero(successes & counted) / trials
    weights = counted / trials
    return share, trials / _design_effect(people, weights, weights * (successes - share))


def _balanced(right: NDArray[np.bool_], data: ImageSet, people: People) -> Estimate:
    """Residuals are from the mean of all classes, as a class with one person would leave none of its own."""
    counts = data.counts()
    share = share_right(right, data.labels, "balanced_accuracy")
    weights = 1 / (np.count_nonzero(counts) * counts[data.labels])
    return share, 1 / np.square(weights).sum() / _design_effect(people, weights, weights * (right - share))


def share_below(values: NDArray[np.floating], limits: NDArray[np.floating]) -> Values:
    """For each of the `limits`, the share of the `values` that are lower. A tie counts half."""
    ordered = np.sort(values)
    return (ordered.searchsorted(limits, "left") + ordered.searchsorted(limits, "right")) / (2 * len(values))


def _aurocs(
    data: ImageSet, probabilities: NDArray[np.floating], people: People
) -> tuple[list[Estimate], Estimate]:
    """Each class against the rest, and their mean, with DeLong's variance."""
    estimates: list[Estimate] = []
    all_weights = np.zeros(len(data))
    all_influence = np.zeros(len(data))
    smaller_sides = []
    for label, count in enumerate(data.counts()):
        others = len(data) - count
        if not (count and others):
            estimates.append(None)
            continue
        scores = probabilities[:, label]
        inside = data.labels == label
        wins = np.empty(len(data))
        wins[inside] = share_below(scores[~inside], scores[inside])
        wins[~inside] = 1 - share_below(scores[inside], scores[~inside])
        area = wins[inside].mean()
        weights = np.where(inside, 1 / count, 1 / others)
        influence = weights * (wins - area)
        trials = _equivalent_trials(area, influence, min(count, others))
        estimates.append((area, trials / _design_effect(people, weights, influence)))
        all_weights += weights
        all_influence += influence
        smaller_sides.append(min(count, others))
    areas = [estimate[0] for estimate in estimates if estimate]
    if not areas:
        return estimates, None
    mean = float(np.mean(areas))
    fewest = len(areas) / sum(1 / side for side in smaller_sides) * max(1, len(areas) / 2)
    trials = _equivalent_trials(mean, all_influence / len(areas), fewest)
    return estimates, (mean, trials / _design_effect(people, all_weights, all_influence))


def _equivalent_trials(area: float, influence: Values, images: float) -> float:
    """DeLong's variance vanishes near a perfect score, so few `images` also bound the trials."""
    variance = float(np.square(influence).sum())
    return min(area * (1 - area) / variance, 2 * images) if variance > 0 else images


def with_intervals(**estimates: Estimate) -> dict[str, Any]:
    values = {name: estimate and float(estimate[0]) for name, estimate in estimates.items()}
    return values | {
        "intervals": {name: estimate and wilson(*estimate) for name, estimate in estimates.items()}
    }


def wilson(share: float, trials: float) -> list[float]:
    pull = Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return [float(max(0, min(share, centre - half))), float(min(1, max(share, centre + half)))]
