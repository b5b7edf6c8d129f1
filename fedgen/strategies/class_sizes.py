"""What is known locally about the sizes of classes, in records or people. None of it leaves a site."""

import numpy as np
from numpy.typing import NDArray

from fedgen.config.settings import Job
from fedgen.data.images import ImageSet
from fedgen.formatting import listing, unit_plural
from fedgen.privacy.assumption import SHARED
from fedgen.privacy.plan import Plan
from fedgen.progress import Notice, Progress
from fedgen.strategies import strategy_named
from fedgen.strategies.base import EVIDENCE, smallest_class

# A class is modelled from four times the noise on its count, and nearly always from six.
_MARGIN = 1.5


def unit_counts(data: ImageSet, job: Job, share: NDArray[np.int64] | None = None) -> NDArray[np.float64]:
    """Each class's true size in a `share` of the images. A person is divided among their classes."""
    chosen = slice(None) if share is None else share
    weights = None
    if job.privacy.by_person and data.people is not None:
        _, owners, sizes = np.unique(data.people[chosen], return_inverse=True, return_counts=True)
        weights = 1 / sizes[owners]
    return np.bincount(data.labels[chosen], weights, len(data.classes)).astype(np.float64)


def counted_unit(data: ImageSet, job: Job) -> str:
    """What `unit_counts` counts."""
    return "people" if job.privacy.by_person and data.people is not None else "images"


def warn_of_small_classes(
    counts: NDArray[np.float64], job: Job, progress: Progress, *, alone: bool = False, unit: str = ""
) -> None:
    """`counts` is sites×classes. A site that is `alone` here need not hold every class.

    `unit` is what they count, from `counted_unit`, where the job's own unit does not tell.
    """
    unit = unit or unit_plural(job.privacy.unit if job.privacy.by_person else "record")
    plan = strategy_named(job.strategy).plan(job)
    if job.privacy.is_shared:
        if not alone:
            _warn_of_small_totals(counts.sum(axis=0), job, plan, unit, progress)
        return
    largest = counts.max(axis=0)
    needed = smallest_class(plan) * (_MARGIN if plan.epsilon else 1)
    need = f"a site needs about {needed:.0f} {unit} of a class to model it alone at this ε"
    is_left = counts < needed
    left = (counts * is_left).sum(axis=0)
    # The server adds up the sums of the sites that have too few, and their noise with them.
    is_pooled = job.has_prior & (left >= needed * np.sqrt(is_left.sum(axis=0)))
    is_small = (largest < needed) & ~is_pooled & ((largest > 0) | (not alone))
    if small := [name for name, is_so in zip(job.classes, is_small, strict=True) if is_so]:
        lack = f"{listing(small)} has fewer here" if alone else f"no site has that many of {listing(small)}"
        progress(Notice(f"Warning: {need}, and {lack}."))
    is_thin = (left > counts.sum(axis=0) / 2) & ~is_pooled & ~is_small
    if thin := [name for name, is_so in zip(job.classes, is_thin, strict=True) if is_so]:
        progress(Notice(f"Warning: {need}, and most of {listing(thin)} lies at sites with fewer."))


def _warn_of_small_totals(
    totals: NDArray[np.float64], job: Job, plan: Plan, unit: str, progress: Progress
) -> None:
    share = strategy_named(job.strategy).shared(job)["counts"].share
    needed = _MARGIN * EVIDENCE * (share * dict(plan.statistics)[SHARED]) ** -0.5
    if small := [name for name, total in zip(job.classes, totals, strict=True) if total < needed]:
        need = f"the sites together need about {needed:.0f} {unit} of a class at this ε"
        progress(Notice(f"Warning: {need}, and have fewer of {listing(small)}."))
