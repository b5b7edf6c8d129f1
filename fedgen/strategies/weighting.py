"""How much weight the server gives to the numbers of records that sites claim."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgen.config.settings import Job, Settings
from fedgen.diffusion.prior.released import expected_counts
from fedgen.diffusion.prior.total import Total
from fedgen.errors import FedgenError
from fedgen.privacy.accounting.events import Gaussian
from fedgen.privacy.plan import Plan
from fedgen.progress import Notice
from fedgen.release import Release
from fedgen.strategies import strategy_named
from fedgen.strategies.base import EVIDENCE, ServerWork, count_noise, present, smallest_class, strength
from fedgen.strategies.belief import capped, plausibility_among

_UNEVEN = 2.0
# In place of `EVIDENCE`, for a class that would be lost beside others. An absent one seldom passes.
_EVIDENCE_IF_UNMODELLED = 2.5


class NothingLearned(FedgenError):
    """No class stands out from the noise."""


def class_weights(work: ServerWork, required: bool = True) -> NDArray[np.float64]:
    """Sites×classes: the noised counts of the classes that stand out.

    Unless some are `required`, all may be zero.
    """
    counts = _counts(work)
    if required:
        require_some(counts)
    if idle := sum(not row.any() and not one.total for row, one in zip(counts, work.releases, strict=True)):
        work.progress(
            Notice(f"{idle:,} of {len(counts):,} sites had too few images of any class to model it alone.")
        )
    return counts


def remainder(work: ServerWork, modelled: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each class's noised count over the sites that have not `modelled` it, if that stands out, or 0."""
    left = modelled == 0
    stated = np.array([count_noise(plan_of(release)) for release in work.releases])
    weights = plausibility_among(stated)
    totals = weights @ (_small_counts(work) * left)
    variances = (weights * stated) ** 2 @ left
    for total, members in totals_of(work.releases).items():
        # The shared count corrects the sum of the members' own, and these have their part in its error.
        part = (weights * stated)[members] ** 2 @ left[members]
        gain = part / (float(total.count_noises.square().sum()) + total.noises["counts"] ** 2)
        totals += gain * (total.sums["counts"] - total.stated.sum(0)).numpy()
        variances -= gain * part
    noises = np.sqrt(variances.clip(0))
    is_learning = modelled.any() or (totals >= np.maximum(1, EVIDENCE * noises)).any()
    is_at_risk = left.all(axis=0) & is_learning
    evidence = np.where(is_at_risk, _EVIDENCE_IF_UNMODELLED, EVIDENCE)
    # Where the classes' sizes differ by little more than their noise, a low count is likely to be bad luck.
    expected = expected_counts(
        torch.from_numpy(totals + modelled.sum(axis=0))[None], torch.from_numpy(noises)
    )
    totals = np.maximum(totals, expected[0].numpy(), where=is_at_risk, out=totals)
    return totals * (totals >= np.maximum(1, evidence * noises))


def totals_of(releases: Sequence[Release]) -> dict[Total, list[int]]:
    """Each roster's total, with the positions of its sites."""
    members: dict[Total, list[int]] = {}
    for at, release in enumerate(releases):
        if release.total:
            members.setdefault(release.total, []).append(at)
    return members


def class_sizes(job: Job, releases: Sequence[Release], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Over sites of these `weights`: the counts that stand out at each, or in a roster's total."""
    counts = weights[:, None] * claimed_counts(job, releases)
    for total, members in totals_of(releases).items():
        counts[members] = (total.cells * (total.counts >= EVIDENCE * total.count_noise)).numpy()
    return counts.sum(axis=0)


def _small_counts(work: ServerWork) -> NDArray[np.float64]:
    """Sites×classes: the noised counts, within what an honest site has of a class that it does not model."""
    claimed = np.stack([one.tensor("counts").numpy() for one in work.releases]).astype(np.float64)
    bounds = np.array([[smallest_class(plan_of(release))] for release in work.releases])
    return claimed.clip(-2 * bounds, bounds)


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
    usual = count_noise(strategy_named(job.strategy).plan(job))
    own = count_noise(plan_of(release))
    return usual / own if own else 1.0


def require_some(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    if not counts.any():
        raise NothingLearned(
            "No site had enough images of any class to stand out from the noise; "
            "raise privacy.epsilon, or use fewer clients or more images."
        )
    return counts


def usual_strength(work: ServerWork) -> float:
    """The `strength` of the median class, over all sites.

    It has no cap, which would blur a large site's samples. A false count can only lessen the jitter.
    """
    job = work.settings.job()
    clarity = np.array([_clarity(release) for release in work.releases])
    sizes = class_sizes(job, work.releases, clarity)
    return strength(max(1.0, float(np.median(sizes))), strategy_named(job.strategy).plan(job))


def is_uneven(totals: NDArray[np.float64]) -> bool:
    """For the noised size of each class, over all sites. A class that no site has does not count."""
    return bool(totals.max() > _UNEVEN * totals[totals > 0].min())


def is_balancing(settings: Settings, totals: NDArray[np.float64]) -> bool:
    return is_uneven(totals) if settings.sampling.balance is None else settings.sampling.balance


def site_weights(work: ServerWork) -> NDArray[np.float64]:
    """Of the sites' networks. A site with more noise weighs as a smaller one would."""
    sizes = require_some(capped_counts(work)).sum(axis=1)
    lengths = np.array([_length(release.tensors("model.")) for release in work.releases])
    return sizes * plausibility_among(lengths * (sizes > 0)) * [_clarity(one) for one in work.releases]


def _length(state: Mapping[str, Tensor]) -> float:
    values = (value for name, value in state.items() if not name.endswith("num_batches_tracked"))
    return math.hypot(*(float(value.double().norm()) for value in values))


def claimed_counts(job: Job, releases: Collection[Release]) -> NDArray[np.float64]:
    """Sites×classes, as the sites state them: without the cap, and perhaps all zero."""
    counts = np.zeros((len(releases), len(job.classes)))
    for row, release in zip(counts, releases, strict=True):
        claimed = release.tensor("counts")
        labels = release.modelled if job.strategy == "feddiff" else present(claimed, plan_of(release))
        row[labels] = claimed.clamp(min=0).numpy()[labels]
    return counts


def capped_counts(work: ServerWork) -> NDArray[np.float64]:
    """Sites×classes, with the largest site scaled down to `sampling.cap` times the next."""
    counts = claimed_counts(work.settings.job(), work.releases)
    return counts * capped(counts.sum(axis=1), work.settings.sampling.cap)[:, None]


def _counts(work: ServerWork) -> NDArray[np.float64]:
    """Within each class, a site with more noise gives up weight to those with less."""
    counts = capped_counts(work)
    weighed = counts * np.array([[_clarity(release)] for release in work.releases])
    return weighed * (counts.sum(axis=0) / weighed.sum(axis=0).clip(1e-30))


def apportion(weights: NDArray[np.float64], total: int) -> NDArray[np.int64]:
    """Whole numbers in proportion to `weights` that add up to `total`, by largest remainders."""
    exact = weights.ravel() * total / weights.sum()
    whole = exact.astype(np.int64)
    whole[np.argsort(whole - exact, kind="stable")[: total - whole.sum()]] += 1
    return whole.reshape(weights.shape)
