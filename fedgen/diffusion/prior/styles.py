"""Telling a site's style from its classes.

A site's mean for a class is the class's own mean, plus the site's style, plus how that class looks at that
site. Only sites that hold one class show how far styles differ, so a site is never taken to have a style
just because it has other classes.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# The part of the variance between sites that all of a site's classes have in common.
_COMMON = 2 / 3
# Sites are taken to be alike unless they differ by so many standard errors.
_EVIDENCE = 3.0
# Sites differ by no more than their records do, and a mean that is far noisier than a record cannot show it.
_MOST_VARIANCE = 1.0
_LEAST_PRECISION = 0.1


@dataclass(frozen=True, eq=False)
class Styles:
    """The classes' `means` (classes×d) without any style, and the `weights` (sites×classes) that gave them.

    The `offsets` (sites×classes×d) lead from those to the mean of each site's own records. A site's further
    records would have the `lasting` offsets, even in a class that it lacks.
    """

    means: Tensor
    weights: Tensor
    offsets: Tensor
    lasting: Tensor

    @classmethod
    def of(cls, means: Tensor, precisions: Tensor, counts: Tensor, modelled: Tensor) -> "Styles":
        """From noised `means` (sites×classes×d) of records whose entries vary by about 1.

        The others are sites×classes. A class that is not `modelled` may be absent, and is no evidence.
        """
        evidence = precisions * (modelled & (precisions > _LEAST_PRECISION))
        between = min(_MOST_VARIANCE, _variance_between(means, evidence))
        own = (1 - _COMMON) * between
        weights = precisions / (1 + own * precisions)
        styles = _styles(means, weights, _COMMON * between)[:, None]
        of_classes = weighted_mean(means - styles, weights)
        rest = means - styles - of_classes
        offsets = torch.addcmul(styles, ((own + 1 / counts) * weights)[..., None], rest)
        return cls(of_classes, weights, offsets, torch.addcmul(styles, (own * weights)[..., None], rest))


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """classes×d, over the sites of `values` (sites×classes×d)."""
    return torch.einsum("sc,scd->cd", weights / weights.sum(0).clamp(min=1e-300), values)


def _variance_between(means: Tensor, precisions: Tensor) -> float:
    """Of an entry, among the sites' true means for one class (DerSimonian and Laird, 1986)."""
    freedom = float(((precisions > 0).sum(0) - 1).clamp(min=0).sum())
    found = float((precisions * (means - weighted_mean(means, precisions)).square().mean(2)).sum())
    excess = found - freedom - _EVIDENCE * math.sqrt(2 * freedom / means.shape[2])
    totals = precisions.sum(0).clamp(min=1e-300)
    scale = float((totals - precisions.square().sum(0) / totals).sum())
    return excess / scale if excess > 0 and freedom and scale > 0 else 0.0


def _styles(means: Tensor, weights: Tensor, variance: float) -> Tensor:
    """sites×d: the posterior mean, where styles have this `variance` and classes their observed one."""
    if not variance:
        return torch.zeros_like(means[:, 0])
    totals = weights.sum(0)
    of_classes = weighted_mean(means, weights)
    centre = totals @ of_classes / totals.sum()
    of_classes = of_classes - centre
    spread = (totals @ of_classes.square().mean(1) / totals.sum()).clamp(min=1e-9)
    # The classes' means are eliminated, which leaves an equation for each site.
    through = weights / (totals + 1 / spread)
    system = torch.diag(weights.sum(1) + 1 / variance) - through @ weights.T
    sums = torch.einsum("sc,scd->sd", weights, means - centre)
    return torch.linalg.solve(system, sums - through * totals @ of_classes)
