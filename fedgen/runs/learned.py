"""What was in fact trained and learned, which can be less than the job planned. The releases show it."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedgen.config.settings import Job
from fedgen.privacy.accounting.events import Event
from fedgen.progress import silent
from fedgen.release import Release
from fedgen.release_header import untrained
from fedgen.strategies import strategy_named
from fedgen.strategies.base import ServerWork, Synthesis
from fedgen.strategies.weighting import class_weights, remainder


def trained_nowhere(releases: Collection[Release]) -> set[str]:
    return set.intersection(*(set(untrained(release)) for release in releases))


def events_that_ran(planned: Collection[Event], releases: Collection[Release]) -> tuple[Event, ...]:
    idle = trained_nowhere(releases)
    return tuple(event for event in planned if event.name not in idle)


def variant_that_ran(job: Job, releases: Collection[Release]) -> dict[str, str]:
    variant = strategy_named(job.strategy).variant(job)
    if "denoiser" not in trained_nowhere(releases):
        return variant
    # A bundle's denoiser is used even if nobody has tuned it.
    return variant | {"denoiser": "public" if variant["codec"] == "public" else "none"}


def unlearned(work: ServerWork, synthesis: Synthesis | None) -> tuple[str, ...]:
    """The classes of which nothing reached the classifier.

    A network that is trained under privacy sees every image, so noised counts prove nothing about it.
    """
    job = work.settings.job()
    sizes: NDArray
    if synthesis:
        sizes = np.bincount(synthesis.labels, minlength=len(job.classes))
    elif job.strategy == "statistics" or all(map(_has_exact_counts, work.releases)):
        sizes = _sizes(work)
    else:
        return ()
    return tuple(name for name, size in zip(job.classes, sizes, strict=True) if not size)


def noised_sizes(work: ServerWork) -> NDArray[np.float64] | None:
    """Of the classes, as the server believes them. None if the releases have no counts."""
    return _sizes(work) if all(map(has_counts, work.releases)) else None


def _sizes(work: ServerWork) -> NDArray[np.float64]:
    counts = class_weights(replace(work, progress=silent), required=False)
    return counts.sum(axis=0) + (remainder(work, counts) if work.settings.has_prior else 0)


def has_counts(release: Release) -> bool:
    """A plug-in's releases need not have a count for each class."""
    return release.shapes.get("counts") == (len(release.metadata.job.classes),)


def _has_exact_counts(release: Release) -> bool:
    return release.metadata.epsilon is None and has_counts(release)
