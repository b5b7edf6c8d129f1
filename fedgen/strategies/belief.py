"""The most weight that the server gives to what a site claims, wherever the sites' values are combined.

A release states its own counts and noise, and nothing proves them. Three rules bound its weight, and none
changes a value: it has at least the noise that the plan allows, values that are too large for honest
records count for less, and a site outweighs the next by more than `sampling.cap` only where the others
bear it out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fedgen.privacy.plan import Plan

# Honest sites' values differ in size by less than this factor.
_SPREAD = 5.0
# A vector of noise seldom has this many times its usual power.
_NOISE_MARGIN = 1.5
_REACH = 2.0

# A label, or a word for what concerns several classes.
Name = int | str


@dataclass(frozen=True, eq=False)
class Claim:
    """A site's mean `value` over `count` records, with this `noise` on each entry.

    The claims of one `quantity` estimate the same thing. The entries of a record have about this `variance`.
    `excess` is the value's size over the most that is to be expected, and `least_noise` is what the plan
    would add to such a value. One that `is_faint` may be of no records at all, and so caps no other.
    """

    quantity: Name
    value: Tensor
    count: float
    noise: float
    variance: float = 1.0
    excess: float = 0.0
    least_noise: float = 0.0
    is_faint: bool = False

    def precision(self, least_noise: float = 0.0) -> float:
        return 1 / (max(self.noise, least_noise) ** 2 + self.variance / self.count)

    def weight(self) -> float:
        """As far as the claim itself is plausible."""
        return self.precision(self.least_noise) * float(plausibility(self.excess))


# From the index of a site to its claims. They are read when needed, since they can be large.
Claims = Callable[[int], Mapping[Any, Claim]]


def ceilings(claims: Claims, sites: int, cap: float) -> list[dict[Name, float]]:
    """For each site, the most precision that a claim is given, if that is less than it states."""
    weights = []
    found = []
    quantities: dict[Name, NDArray[np.float64]] = defaultdict(lambda: np.zeros(sites))
    for site in range(sites):
        own = claims(site)
        weights.append({name: claim.weight() for name, claim in own.items()})
        found.append({name: most for name, most in weights[site].items() if most < own[name].precision()})
        for name, claim in own.items():
            quantities[claim.quantity][site] += 0 if claim.is_faint else weights[site][name]
    # The cap holds for each quantity too, or a site could put all its allowed weight into one class.
    overall = capped(sum(quantities.values(), np.zeros(sites)), cap)
    factors = {one: np.minimum(overall, capped(totals, cap)) for one, totals in quantities.items()}
    if not (heavy := {site for one in factors.values() for site in np.flatnonzero(one < 1).tolist()}):
        return found

    sums: dict[Name, Tensor | float] = defaultdict(float)
    precisions: dict[Name, float] = defaultdict(float)
    for site in range(sites):
        for name, claim in claims(site).items():
            if factors[claim.quantity][site] == 1:
                sums[claim.quantity] += weights[site][name] * claim.value
                precisions[claim.quantity] += weights[site][name]
    for site in heavy:
        for name, claim in claims(site).items():
            borne_out = _borne_out(claim, sums[claim.quantity], precisions[claim.quantity])
            most = max(borne_out, float(factors[claim.quantity][site]) * weights[site][name])
            if most < weights[site][name]:
                found[site][name] = most
    return found


def _borne_out(claim: Claim, others: Tensor | float, precision: float) -> float:
    """A claim's precision, judged by its distance from the mean of the `others`, which is their weighted sum.

    With that weight, it moves their mean by less than their own noise does.
    """
    if not precision:
        return 0.0
    error = float((claim.value - others / precision).square().mean()) - _NOISE_MARGIN / precision
    return 1 / error if error > 0 else math.inf


def capped(totals: NDArray[np.float64], cap: float) -> NDArray[np.float64]:
    """A factor for each site that keeps the largest of these `totals` to `cap` times the next."""
    if np.count_nonzero(totals) < 2:
        return np.ones(len(totals))
    limit = cap * np.sort(totals)[-2]
    return limit / np.maximum(totals, limit)


def plausibility(excess: ArrayLike) -> NDArray[np.float64]:
    """The weight of a value that is `excess` times the largest to be expected.

    It falls faster than the value grows, so that a larger lie moves an estimate less.
    """
    return np.less(excess, _SPREAD) / np.maximum(excess, 1.0) ** 2


def plausibility_among(lengths: ArrayLike) -> NDArray[np.float64]:
    """For a value from each site, of these `lengths`, where only the other sites show what to expect.

    A length of 0 is a site without one. Of two sites, either could be the one that is wrong.
    """
    found = np.asarray(lengths, dtype=np.float64)
    if np.count_nonzero(found) < 3:
        return np.ones(len(found))
    return plausibility(found / (_SPREAD * np.sort(found)[-2]))


def within_reach(values: Tensor, least: Tensor | float = 0.0) -> Tensor:
    """A row from each site, none further from their median than `least` or twice the usual distance.

    Of two sites, either could be the one that is wrong.
    """
    if len(values) < 3:
        return values
    median = values.median(0).values
    distances = (values - median).norm(dim=1)
    reach = (_REACH * distances.median()).maximum(torch.as_tensor(least))
    return median + (values - median) * (reach / distances.clamp(min=1e-30)).clamp(max=1)[:, None]


def beyond_noise(value: Tensor, noise: float) -> float:
    """The least norm that `value` had before it got this `noise` on each entry."""
    return max(0.0, float(value.norm()) - noise * math.sqrt(_NOISE_MARGIN * value.numel()))


def least_multiplier(plan: Plan, *names: str) -> float:
    """The least noise multiplier of these entries together, for which a site may give up its trainings."""
    planned = sum(mu_squared for name, mu_squared in plan.statistics if name in names)
    return (planned + sum(one.gaussian_worth for one in plan.trainings.values())) ** -0.5
