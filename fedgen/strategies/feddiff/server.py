"""FedDiff at the server: sample each generator in proportion to its noised counts, then filter."""

import numpy as np
from numpy.typing import NDArray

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
        sampling = sampling.model_copy(update={"refined": _refined_share(work, counts.sum(axis=1))})
    if bundle := model.bundle_of(job):
        sampler = FromPublic(work, sampling, bundle, counts)
        return sample_sites(work, counts, sampler.load, filtered=True)
    codec = make_codec(job)

    def load(release: Release, label: int) -> Draw:
        diffusion = model.load_diffusion(release, [label], work.device)
        return lambda count, generator: codec.decode(diffusion.sample(label, count, sampling, generator))

    return sample_sites(work, counts, load, filtered=True)


def _refined_share(work: ServerWork, sizes: NDArray[np.float64]) -> float:
    """One for all sites, or the look of a sample would give away its site, and so its class."""
    job = work.settings.job()
    if job.public.bundle:
        return _REFINED
    share = _REFINED * min(1.0, float(np.average(sizes, weights=sizes)) / _RECORDS_FOR_A_NETWORK) ** 2
    if share < _REFINED / 10 and job.prior.enabled and job.denoiser.kind != "none":
        work.progress(
            Notice(
                f"The sites are too small to train good networks, so only {share:.1%} of the samples go "
                "through them; denoiser.kind=none would give the prior their budget."
            )
        )
    return share
