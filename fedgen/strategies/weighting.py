"""How much weight the server gives to the numbers of records that sites claim."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedgen.config.settings import Job, Settings
from fedgen.errors import FedgenError
from fedgen.privacy.accounting.events import Gaussian
from fedgen.privacy.plan import Plan
from fedgen.progress import Notice
from fedgen.release import Release
from fedgen.strategies import strategy_named
from fedgen.strategies.base import EVIDENCE, ServerWork, count_noise, present, smallest_class, strength

_UNEVEN = 2.0
# In place of `EVIDENCE`, for a class that would be lost beside others. An absent one passes in 0.6%.
_EVIDENCE_IF_UNMODELLED = 2.5


class NothingLearned(FedgenError):
    """No class stands out from the noise."""


def class_weights(
    work: ServerWork, usable: Callable[[Release], list[int]] | None = None, required: bool = True
) -> NDArray[np.float64]:
    """Sites×classes: the noised counts of the `usable` classes, by default those that stand out.

    Unless some are `required`, all may be zero.
    """
    counts = _counts(work, usable)
    if required:
        require_some(counts)
    if idle := (~counts.any(axis=1)).sum():
        work.progress(
            Notice(f"{idle:,} of {len(counts):,} sites had too few images of any class to model it alone.")
        )
    return counts


def remainder(work: ServerWork, modelled: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each class's noised count over the sites that have not `modelled` it, if that stands out, or 0."""
    left, plans = modelled == 0, [plan_of(release) for release in work.releases]
    # An honest site's count of such a class lies within these bounds.
    claimed = np.stack([one.tensor("counts").numpy() for one in work.releases]).astype(np.float64)
    bounds = np.array([[smallest_class(plan)] for plan in plans])
    totals = (claimed.clip(-2 * bounds, bounds) * left).sum(axis=0)
    noises = np.sqrt(np.array([count_noise(plan) ** 2 for plan in plans]) @ left)
    is_learning = modelled.any() or (totals >= np.maximum(1, EVIDENCE * noises)).any()
    evidence = np.where(left.all(axis=0) & is_learning, _EVIDENCE_IF_UNMODELLED, EVIDENCE)
    return totals * (totals >= np.maximum(1, evidence * noises))


def plan_of(release: Release) -> Plan:
    """The job's plan, with the noise of a site that chose a stricter ε. None is believed to have less."""
    plan = strategy_named(release.metadata.job.strategy).plan(release.metadata.job)
    if (release.metadata.epsilon or 0) >= 0.999 * (plan.epsilon or 0):
        return plan
    stated = {one.name: one.mu_squared for one in release.metadata.events if isinstance(one, Gaussian)}
    own = tuple((name, min(most, max(1e-9 * most, stated.get(name, most)))) for name, most in plan.statistics)
    return replace(plan, statistics=own)


def _clarity(release: Release) -> float:
    """The job's noise over the release's."""
    job = release.metadata.job
    usual, own = count_noise(strategy_named(job.strategy).plan(job)), count_noise(plan_of(release))
    return usual / own if own else 1.0


def require_some(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    if not counts.any():
        raise NothingLearned(
            "No site had enough images of any class to stand out from the noise; "
            "raise privacy.epsilon, or use fewer clients or more images."
        )
    return counts


def usual_strength(work: ServerWork) -> float:
    """The `strength` of the median class, over all sites."""
    job = work.settings.job()
    clarity = np.array([_clarity(release) for release in work.releases])
    sizes = clarity @ claimed_counts(job, work.releases)
    return strength(max(1.0, float(np.median(sizes))), strategy_named(job.strategy).plan(job))


def is_uneven(totals: NDArray[np.float64]) -> bool:
    """For the noised size of each class, over all sites. A class that no site has does not count."""
    return bool(totals.max() > _UNEVEN * totals[totals > 0].min())


def is_balancing(settings: Settings, totals: NDArray[np.float64]) -> bool:
    return is_uneven(totals) if settings.sampling.balance is None else settings.sampling.balance


def site_weights(work: ServerWork) -> NDArray[np.float64]:
    """A site with more noise weighs as a smaller one would."""
    counts = claimed_counts(work.settings.job(), work.releases)
    belief = belief_in(require_some(counts), work.settings.sampling.cap)
    return counts.sum(axis=1) * belief * [_clarity(release) for release in work.releases]


def claimed_counts(
    job: Job, releases: Collection[Release], usable: Callable[[Release], list[int]] | None = None
) -> NDArray[np.float64]:
    """Sites×classes, as the sites state them: without the cap, and perhaps all zero."""
    counts = np.zeros((len(releases), len(job.classes)))
    for row, release in zip(counts, releases, strict=True):
        claimed = release.tensor("counts")
        labels = usable(release) if usable else present(claimed, plan_of(release))
        row[labels] = claimed.clamp(min=0).numpy()[labels]
    return counts


def _counts(work: ServerWork, usable: Callable[[Release], list[int]] | None) -> NDArray[np.float64]:
    """Within each class, a site with more noise gives up weight to those with less."""
    counts = claimed_counts(work.settings.job(), work.releases, usable)
    counts *= belief_in(counts, work.settings.sampling.cap)[:, None]
    weighed = counts * np.array([[_clarity(release)] for release in work.releases])
    return weighed * (counts.sum(axis=0) / weighed.sum(axis=0).clip(1e-30))


def belief_in(counts: NDArray[np.float64], cap: float) -> NDArray[np.float64]:
    """A factor for each site of `counts` (sites×classes) that keeps the largest to `cap` times the next."""
    totals = counts.sum(axis=1)
    if np.count_nonzero(totals) < 2:
        return np.ones(len(totals))
    limit = cap * np.sort(totals)[-2]
    return limit / np.maximum(totals, limit)


def apportion(weights: NDArray[np.float64], total: int) -> NDArray[np.int64]:
    """Whole numbers in proportion to `weights` that add up to `total`, by largest remainders."""
    exact = weights.ravel() * total / weights.sum()
    whole = exact.astype(np.int64)
    whole[np.argsort(whole - exact, kind="stable")[: total - whole.sum()]] += 1
    return whole.reshape(weights.shape)
