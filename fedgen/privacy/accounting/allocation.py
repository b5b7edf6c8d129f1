"""The privacy loss of a record that joins a secret one of t Gaussian releases.

The releases are an epoch's steps, or a step's submodels. The worst case compares N(0, I) with the mixture
of its t shifts by μ along an axis (Feldman and Shenfeld, arXiv 2502.08202). Their likelihood ratio L is
the mean of t independent log-normals, and in both directions δ(ε) is the expectation of a convex function
of L. Moving probability outwards while keeping the mean can only raise such an expectation, and that holds
on through sums and products of independent ratios. So every rounding here divides a probability between
the two neighbouring points of a grid. That is pessimistic, with an error of second order in the spacing.
"""

import math
from dataclasses import dataclass

import numpy as np
from dp_accounting.pld import privacy_loss_distribution as pld
from numpy.typing import NDArray
from scipy.special import ndtr

Array = NDArray[np.float64]

# Beyond this, ratios would overflow; and there is next to no privacy left to amplify.
LARGEST_MU = 15.0
_POINTS = 500
_DEVIATIONS = 10.0
_NEGLIGIBLE = 1e-20


@dataclass(frozen=True)
class Ratio:
    """The values of L, with their `chances` without the record.

    `infinite` is the chance, with the record, of an outcome that is impossible without it.
    """

    values: Array
    chances: Array
    infinite: float

    def on(self, grid: Array) -> "Ratio":
        """A ratio that bounds this one, and takes only the values of the rising `grid`, which starts at 0."""
        values = np.minimum(self.values, grid[-1])
        below = np.minimum(np.searchsorted(grid, values, side="right") - 1, len(grid) - 2)
        upwards = self.chances * ((values - grid[below]) / np.diff(grid)[below])
        chances = np.bincount(below, self.chances - upwards, len(grid)).astype(np.float64)
        chances += np.bincount(below + 1, upwards, len(grid))
        return Ratio(grid, chances, self.infinite + float((self.chances * (self.values - values)).sum()))

    def subsampled(self, rate: float) -> "Ratio":
        return Ratio(1 - rate + rate * self.values, self.chances, rate * self.infinite)

    def span(self) -> tuple[float, float]:
        """The logarithms between which all but a negligible part lies, with or without the record."""
        likely = self.values[(self.chances * np.maximum(self.values, 1) > _NEGLIGIBLE) & (self.values > 0)]
        return math.log(likely.min()), math.log(likely.max())

    def distribution(self, spacing: float) -> pld.PrivacyLossDistribution:
        lowest, highest = self.span()
        steps = np.arange(math.floor(lowest / spacing), math.ceil(highest / spacing) + 1)
        even = self.on(np.append(0, np.exp(spacing * steps)))
        return pld.PrivacyLossDistribution.create_from_rounded_probability(
            dict(zip(steps.tolist(), (even.chances * even.values)[1:].tolist(), strict=True)),
            even.infinite,
            spacing,
            rounded_probability_mass_function_add=dict(
                zip((-steps).tolist(), even.chances[1:].tolist(), strict=True)
            ),
            infinity_mass_add=float(even.chances[0]),
            symmetric=False,
        )


def one_of(releases: int, mu: float, shared: float = 0.0) -> Ratio:
    """`shared` is the part of μ² that goes to a further release, which the record always joins."""
    own = mu * math.sqrt(1 - shared)
    single = _gaussian(own)
    mean = _gaussian(own)
    count = 1
    for digit in bin(releases)[3:]:
        mean = _blend(mean, mean, 0.5).on(_grid(own, 2 * count))
        count = 2 * count
        if digit == "1":
            mean = _blend(mean, single, 1 / (count + 1)).on(_grid(own, count + 1))
            count = count + 1
    if not shared:
        return mean
    common = _gaussian(mu * math.sqrt(shared))
    values = np.outer(mean.values, common.values)
    chances = np.outer(mean.chances, common.chances)
    product = Ratio(values.ravel(), chances.ravel(), mean.infinite + common.infinite)
    return product.on(_grid(mu, 1 / (shared + (1 - shared) / releases)))


def _blend(first: Ratio, second: Ratio, share: float) -> Ratio:
    """The weighted mean of two independent ratios."""
    values = np.add.outer((1 - share) * first.values, share * second.values)
    infinite = (1 - share) * first.infinite + share * second.infinite
    return Ratio(values.ravel(), np.outer(first.chances, second.chances).ravel(), infinite)


def _grid(mu: float, releases: float) -> Array:
    """Zero, and values whose logarithms are densest within the spread of the mean of so many `releases`."""
    spread = math.sqrt(math.log1p(math.expm1(mu**2) / releases))
    reach = math.asinh(mu * (mu / 2 + _DEVIATIONS) / spread)
    return np.append(0, np.exp(spread * np.sinh(np.linspace(-reach, reach, _POINTS))))


def _gaussian(mu: float) -> Ratio:
    grid = _grid(mu, 1)
    edges = np.concatenate([[-np.inf], np.log(grid[1:]) / mu, [np.inf]])
    without = _between(edges + mu / 2)
    with_record = _between(edges - mu / 2)
    upwards = np.clip((with_record - grid * without)[:-1] / np.diff(grid), 0, without[:-1])
    return Ratio(grid, without - np.append(upwards, 0) + np.append(0, upwards), float(with_record[-1]))


def _between(edges: Array) -> Array:
    """A standard normal's chance of each interval, precise in both tails."""
    return np.where(edges[:-1] > 0, -np.diff(ndtr(-edges)), np.diff(ndtr(edges)))
