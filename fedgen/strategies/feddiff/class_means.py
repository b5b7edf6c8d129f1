"""The server's mean of a statistic that has a row for each class that a site models."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedgen.strategies.base import ServerWork
from fedgen.strategies.belief import Claim, beyond_noise, ceilings, within_reach
from fedgen.strategies.sampling import Counts
from fedgen.strategies.weighting import plan_of


@dataclass(frozen=True)
class Pooled:
    """A class's `mean` over the sites, and the `noise` on each of its entries."""

    mean: Tensor
    noise: float


def pooled(
    work: ServerWork, name: str, counts: Counts, clip_norm: float, longest: float
) -> dict[int, Pooled]:
    """By label. Rows were clipped to about `clip_norm`, and no honest mean is above `longest`."""
    sites = len(work.releases)

    def claims(site: int) -> dict[int, Claim]:
        multiplier = dict(plan_of(work.releases[site]).statistics)[name] ** -0.5
        found = {}
        for label in np.flatnonzero(counts[site]).tolist() if name in work.releases[site].shapes else ():
            mean = work.releases[site].row(name, label).double()
            noise = multiplier * clip_norm / counts[site, label]
            excess = beyond_noise(mean, noise) / longest
            bounded = mean * (longest + noise * math.sqrt(len(mean))) / mean.norm() if excess > 1 else mean
            found[label] = Claim(label, bounded, counts[site, label], noise, excess=excess)
        return found

    believed: dict[int, list[tuple[float, Claim]]] = {}
    for site, most in enumerate(ceilings(claims, sites, work.settings.sampling.cap)):
        for label, claim in claims(site).items():
            weight = max(1e-30, min(claim.precision(), most.get(label, math.inf)))
            believed.setdefault(label, []).append((weight, claim))
    return {label: _mean(weighted) for label, weighted in sorted(believed.items())}


def _mean(weighted: list[tuple[float, Claim]]) -> Pooled:
    weights = torch.tensor([weight for weight, _ in weighted], dtype=torch.float64)
    shares = weights / weights.sum()
    values = torch.stack([claim.value for _, claim in weighted])
    noises = torch.tensor([claim.noise for _, claim in weighted], dtype=torch.float64)
    mean = shares @ within_reach(values, noises * math.sqrt(2 * values.shape[1]))
    return Pooled(mean.float(), float((shares * noises).norm()))
