"""FedDiff (Mendieta, Sun and Chen, arXiv 2405.01494).

Each site trains a class-conditioned latent diffusion model under differential privacy and sends it once,
with its noised class counts and mean Fourier magnitudes. The server samples every model in proportion to
those counts, drops the samples whose magnitudes stray most, and trains the classifier on the rest.

Which codec, denoiser and start that model has is its variant, which `variant_of` chooses from the job.
"""

import math

import torch
from torch import Tensor

from fedgen import fmf
from fedgen.codecs.planes import planes_of
from fedgen.config.settings import Job
from fedgen.privacy.checkpoint import prefixed
from fedgen.privacy.plan import Plan
from fedgen.public.tuning import tuned_weights
from fedgen.release import Shapes
from fedgen.strategies.base import ServerWork, SiteWork, Strategy, Synthesis
from fedgen.strategies.feddiff.from_noise import FromNoise
from fedgen.strategies.feddiff.from_prior import FromPrior
from fedgen.strategies.feddiff.from_retrieval import FromPriorAndRetrieval
from fedgen.strategies.feddiff.restored import Restored
from fedgen.strategies.feddiff.tuned import Tuned, TunedBesidePrior
from fedgen.strategies.feddiff.variant import Variant, modelled
from fedgen.strategies.sampling import sample_sites


def variant_of(job: Job) -> Variant:
    if job.codec.is_encoder:
        return FromPrior(job)
    if not job.prior.enabled:
        return Tuned(job) if job.public.bundle else FromNoise(job)
    if job.public.bundle and not job.denoiser.is_residual:
        return TunedBesidePrior(job)
    return FromPriorAndRetrieval(job) if job.public.retrieves else Restored(job)


def plan(job: Job) -> Plan:
    return variant_of(job).plan()


def site(work: SiteWork) -> dict[str, Tensor]:
    """Every choice follows from the noised counts, so an empty site takes the same path as any other."""
    variant, counts = variant_of(work.job), work.counts()
    if too_small := variant.is_too_small(work, counts):
        work.budget.forgo_training("prior")
    released = work.checkpoint.once(
        "statistics",
        lambda: {"counts": counts} | _magnitudes(work, counts) | variant.statistics(work, counts),
    )
    if too_small or not modelled(work.job, released):
        return released
    for objective in variant.objectives(work, released):
        objective.train(work, released)
        released = released | prefixed(f"{objective.name}.", tuned_weights(objective.network))
    return released


def _magnitudes(work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
    held = work.present(counts)
    found = {"modelled": torch.isin(torch.arange(len(counts)), torch.tensor(held)).float()}
    if held and work.job.codec.has_pictures:
        planes = planes_of(work.job)
        classes = work.by_class("magnitudes", planes.encode(work.data.images))
        values = math.prod(planes.shape)
        found["magnitudes"] = torch.stack(
            [fmf.mean_magnitudes(classes[c], float(counts[c]), values) for c in held]
        )
    return found


def synthesise(work: ServerWork) -> Synthesis:
    variant, filtered = variant_of(work.settings.job()), work.settings.codec.has_pictures
    with torch.no_grad():
        return sample_sites(work, variant.codec.to(work.device), *variant.generators(work), filtered=filtered)


def shapes(job: Job, claimed: Shapes) -> Shapes:
    """A site chooses its classes, and the size of its prior within the job's bounds."""
    rows = claimed.get("magnitudes", (0,))[0]
    shapes = {"counts": (len(job.classes),), "modelled": (len(job.classes),)}
    if rows:
        shapes["magnitudes"] = (rows, math.prod(planes_of(job).shape) * job.codec.has_pictures)
    return {**shapes, **variant_of(job).shapes(claimed, list(range(len(job.classes))))}


STRATEGY = Strategy(
    plan=plan,
    site=site,
    shapes=shapes,
    synthesise=synthesise,
    workload=lambda job: variant_of(job).workload(),
    variant=lambda job: variant_of(job).names(),
    codec=lambda job: variant_of(job).codec,
)
