"""The server's half for generators: sample each in proportion to its site's noised counts, then filter."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from fedgen import fmf
from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet
from fedgen.diffusion.codecs import make_codec
from fedgen.progress import Step
from fedgen.release import Release
from fedgen.strategies import gallery
from fedgen.strategies.base import ServerWork, Synthesis
from fedgen.strategies.claims import apportion, is_balancing

# Gives so many images of one site's class.
Draw = Callable[[int, torch.Generator], NDArray[np.uint8]]

_SAMPLES_PER_RECORD, _RECORDS_PER_PERSON = 2, 4
_FEWEST_SAMPLES, _MOST_SAMPLES = 24_000, 100_000
_MOST_BYTES = 2**28
_LATENT_PIXELS_AT_ONCE = 2**19


def sample_sites(
    work: ServerWork, counts: NDArray[np.float64], load: Callable[[Release, int], Draw], *, filtered: bool
) -> Synthesis:
    """`counts` is sites×classes. If `filtered`, each release has the magnitudes of the classes that count."""
    settings, job = work.settings, work.settings.job()
    codec, total = make_codec(job), sample_count(settings, counts.sum())
    totals = counts.sum(axis=0)
    quotas = apportion(counts / totals.clip(1e-9) if is_balancing(settings, totals) else counts, total)

    images = np.empty((total, *job.size, job.channels), dtype=np.uint8)
    labels = np.empty(total, dtype=np.int64)
    generator, chance = torch.Generator().manual_seed(settings.seed), np.random.default_rng(settings.seed)
    batch = max(1, _LATENT_PIXELS_AT_ONCE // math.prod(codec.shape[1:]))
    largest = set(np.argsort(-quotas, axis=None, kind="stable")[: gallery.MOST_GROUPS].tolist())
    shortfall = settings.fmf.score == "shortfall"
    excerpts, drawn, kept = [], 0, 0
    for site, label in np.argwhere(quotas).tolist():
        release, quota = work.releases[site], int(quotas[site, label])
        draw, group, scores = load(release, label), images[kept : kept + quota], chance.random(quota)
        by_magnitudes = filtered and settings.fmf.score != "random"
        reference = release.tensor(f"magnitudes.{label}") if by_magnitudes else None
        for start in range(0, quota, batch):
            group[start : start + batch] = part = draw(min(batch, quota - start), generator)
            if reference is not None:
                scores[start : start + batch] = fmf.distances(
                    codec.encode(part), reference, shortfall=shortfall
                )
            drawn += len(part)
            work.progress(Step("Sampling", drawn, total))
        # Each site's class is filtered by itself, so that the filter keeps the proportions.
        passed = fmf.keep(scores, settings.fmf.drop if filtered else 0)
        if site * len(job.classes) + label in largest:
            excerpts.append(gallery.excerpt(release.metadata.site, label, group, scores, passed))
        good = group[passed]
        images[kept : kept + len(good)], labels[kept : kept + len(good)] = good, label
        kept += len(good)
    return Synthesis(ImageSet(images[:kept], labels[:kept], job.classes), drawn, gallery.join(excerpts))


def sample_count(settings: Settings, records: float) -> int:
    job = settings.job()
    # How many records a person has is not released.
    records *= _RECORDS_PER_PERSON if job.privacy.by_person else 1
    wanted = min(max(_SAMPLES_PER_RECORD * records, _FEWEST_SAMPLES), _MOST_SAMPLES)
    fitting = max(1, _MOST_BYTES // (math.prod(job.size) * job.channels))
    return settings.sampling.count or int(min(wanted * math.sqrt(settings.effort), fitting))
