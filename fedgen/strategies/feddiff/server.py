"""FedDiff at the server: sample each generator in proportion to its noised counts, then filter."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from fedgen import fmf
from fedgen.config.settings import Job
from fedgen.data.images import ImageSet
from fedgen.diffusion.codecs import make_codec
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Step
from fedgen.release import Release
from fedgen.strategies import gallery
from fedgen.strategies.base import ServerWork, Synthesis
from fedgen.strategies.claims import apportion, believed
from fedgen.strategies.feddiff import model

_SAMPLES_PER_RECORD = 2
_FEWEST_SAMPLES, _MOST_SAMPLES = 24_000, 100_000
_MOST_BYTES = 2**28
_LATENT_PIXELS_AT_ONCE = 2**16


def synthesise(work: ServerWork) -> Synthesis:
    settings, job = work.settings, work.settings.job()
    codec = make_codec(job)
    counts = np.stack([_modelled_counts(release) for release in work.releases])
    if not counts.any():
        raise FedgenError(
            "No site had enough images of any class to stand out from the noise; "
            "raise privacy.epsilon, or use fewer clients or more images."
        )
    if idle := (~counts.any(axis=1)).sum():
        work.progress(
            Notice(f"{idle:,} of {len(counts):,} sites had too few images of any class to model it.")
        )
    counts = believed(counts, settings.sampling.cap)
    total = settings.sampling.count or _default_count(job, counts.sum())
    quotas = apportion(counts, total)

    images = np.empty((total, *job.size, job.channels), dtype=np.uint8)
    labels = np.empty(total, dtype=np.int64)
    generator = torch.Generator().manual_seed(settings.seed)
    batch = max(1, _LATENT_PIXELS_AT_ONCE // math.prod(codec.shape[1:]))
    largest = set(np.argsort(-quotas, axis=None, kind="stable")[: gallery.MOST_GROUPS].tolist())
    excerpts, drawn, kept = [], 0, 0
    for site, label in np.argwhere(quotas).tolist():
        release, quota = work.releases[site], int(quotas[site, label])
        diffusion = model.load_diffusion(release, [label], work.device)
        reference = release.tensor(f"magnitudes.{label}")
        group, scores = images[kept : kept + quota], np.empty(quota)
        for start in range(0, quota, batch):
            part = codec.decode(
                diffusion.sample(label, min(batch, quota - start), settings.sampling, generator)
            )
            group[start : start + batch] = part
            scores[start : start + batch] = fmf.distances(codec.encode(part), reference)
            drawn += len(part)
            work.progress(Step("Sampling", drawn, total))
        # Each site's class is filtered by itself, so that the filter keeps the proportions.
        passed = fmf.keep(scores, settings.fmf.drop)
        if site * len(job.classes) + label in largest:
            excerpts.append(gallery.excerpt(release.metadata.site, label, group, scores, passed))
        good = group[passed]
        images[kept : kept + len(good)], labels[kept : kept + len(good)] = good, label
        kept += len(good)
    return Synthesis(ImageSet(images[:kept], labels[:kept], job.classes), drawn, gallery.join(excerpts))


def _modelled_counts(release: Release) -> NDArray[np.float64]:
    counts = release.tensor("counts").double().clamp(min=0).numpy()
    labels = model.modelled(release.metadata.job, release.shapes)
    return np.where(np.isin(np.arange(len(counts)), labels), counts, 0)


def _default_count(job: Job, records: float) -> int:
    wanted = min(max(_SAMPLES_PER_RECORD * records, _FEWEST_SAMPLES), _MOST_SAMPLES)
    return int(min(wanted, max(1, _MOST_BYTES // (math.prod(job.size) * job.channels))))
