"""A statistic that has a row for each class that a site models, and the server's mean of those rows."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedgen.diffusion import moments
from fedgen.privacy.records import Records
from fedgen.strategies import strategy_named
from fedgen.strategies.base import ServerWork, SiteWork
from fedgen.strategies.belief import Claim, beyond_noise, ceilings, least_multiplier
from fedgen.strategies.sampling import Counts

_NORM_SHARE = 0.1


@dataclass(frozen=True)
class Pooled:
    """A class's `mean` over the sites, and the `noise` on each of its entries."""

    mean: Tensor
    noise: float


def measured(
    work: SiteWork, name: str, rows: Tensor, counts: Tensor, clip_norm: float, longest: float
) -> Tensor:
    """Spend the plan's entry `name` on each modelled class's mean of `rows`, of which each image has one.

    For a class whose rows are longer, the `clip_norm` grows, up to the `longest`.
    """
    classes = work.by_class(name, rows)

    def mean(records: Records, count: float) -> Tensor:
        if longest == clip_norm:
            return records.sum(clip_norm, 1.0) / count
        typical = moments.typical_norm(records, count, longest, _NORM_SHARE)
        return records.sum(max(clip_norm, typical), 1 - _NORM_SHARE) / count

    return torch.stack([mean(classes[label], float(counts[label])) for label in work.present(counts)]).float()


def pooled(
    work: ServerWork, name: str, counts: Counts, clip_norm: float, longest: float
) -> dict[int, Pooled]:
    """By label. Rows were clipped to about `clip_norm`, and no honest mean is above `longest`."""
    multiplier = least_multiplier(strategy_named("feddiff").plan(work.settings.job()), name)
    sites = len(work.releases)

    def claims(site: int) -> dict[int, Claim]:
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
    total = sum(weight for weight, _ in weighted)
    mean = torch.stack([weight / total * claim.value for weight, claim in weighted]).sum(0)
    return Pooled(mean.float(), math.hypot(*(weight / total * claim.noise for weight, claim in weighted)))
