"""FedDiff at the server: sample each generator in proportion to its noised counts, then filter."""

import numpy as np
from numpy.typing import NDArray

from fedgen.config.settings import Settings
from fedgen.diffusion.codecs import make_codec
from fedgen.progress import Notice
from fedgen.release import Release
from fedgen.strategies.base import ServerWork, Synthesis
from fedgen.strategies.claims import class_weights
from fedgen.strategies.feddiff import model
from fedgen.strategies.feddiff.from_public import FromPublic
from fedgen.strategies.sampling import Draw, sample_sites

# More makes the set look more real, and costs accuracy: a network narrows the spread of its samples.
_REFINED = 0.3
# A network that has seen fewer records spoils more samples than it mends.
_RECORDS_FOR_A_NETWORK = 2000


def synthesise(work: ServerWork) -> Synthesis:
    job, sampling = work.settings.job(), work.settings.sampling
    counts = class_weights(work, lambda release: model.modelled(release.metadata.job, release.shapes))
    if sampling.refined is None:
        sampling = sampling.model_copy(update={"refined": _refined_share(work.settings, counts.sum(axis=1))})
    if warning := idle_networks(work.settings, counts.sum(axis=1)):
        work.progress(Notice(warning))
    if bundle := model.bundle_of(job):
        sampler = FromPublic(work, sampling, bundle, counts)
        return sample_sites(work, counts, sampler.load, filtered=True)
    codec = make_codec(job)

    def load(release: Release, label: int) -> Draw:
        diffusion = model.load_diffusion(release, [label], work.device)
        return lambda count, generator: codec.decode(diffusion.sample(label, count, sampling, generator))

    return sample_sites(work, counts, load, filtered=True)


def idle_networks(settings: Settings, sizes: NDArray[np.float64]) -> str | None:
    """A warning if sites of these sizes pay for networks that the server will hardly use."""
    paid = settings.strategy == "feddiff" and settings.prior.enabled and settings.denoiser.kind != "none"
    if paid and settings.sampling.refined is None and _refined_share(settings, sizes) < _REFINED / 10:
        return (
            "The sites are too small to train good networks, so few samples, if any, go through them; "
            "in a new job, denoiser.kind=none gives the prior their budget."
        )
    return None


def _refined_share(settings: Settings, sizes: NDArray[np.float64]) -> float:
    """One for all sites, or the look of a sample would give away its site, and so its class."""
    if settings.public.bundle:
        return _REFINED
    return _REFINED * min(1.0, float(np.average(sizes, weights=sizes)) / _RECORDS_FOR_A_NETWORK) ** 2
