"""FedDiff at a site: count the classes, describe each, and train the denoiser."""

import math

import torch
from torch import Tensor

from fedgen import fmf
from fedgen.config.settings import Job
from fedgen.diffusion.codecs import make_codec
from fedgen.diffusion.frequencies import Frequencies
from fedgen.diffusion.mixture import Mixture
from fedgen.diffusion.prior import fit_mixture
from fedgen.diffusion.training import train_denoiser
from fedgen.privacy.checkpoint import prefixed, unprefixed
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.statistics import Records
from fedgen.strategies.base import SiteWork
from fedgen.strategies.feddiff import budget, model


def train_generator(work: SiteWork) -> dict[str, Tensor]:
    job, ledger = work.job, work.ledger
    latents, labels = make_codec(job).encode(work.data.images), torch.tensor(work.data.labels)
    tensors = work.checkpoint.once("statistics", lambda: _describe(job, latents, labels, ledger))

    modelled = model.modelled(job, tensors)
    with_prior = modelled if job.prior.enabled else []
    mixtures = {label: Mixture.from_tensors(unprefixed(f"prior.{label}.", tensors)) for label in with_prior}
    diffusion = model.new_diffusion(job, mixtures, work.device)
    if not modelled or diffusion.network is None:
        return tensors
    used = torch.isin(labels, torch.tensor(modelled))
    latents, labels = latents[used].to(work.device), labels[used].to(work.device)
    train_denoiser(
        diffusion.network,
        lambda batch: diffusion.losses(latents[batch], labels[batch], ledger.stream),
        len(latents),
        float(tensors["counts"][modelled].sum()),
        job.denoiser,
        ledger,
        work.checkpoint,
        work.on_step,
    )
    return tensors | prefixed("denoiser.", diffusion.network.state_dict())


def _describe(job: Job, latents: Tensor, labels: Tensor, ledger: Ledger) -> dict[str, Tensor]:
    """The noised counts, and the magnitudes and prior of each class that stands out from their noise."""
    shape = make_codec(job).shape

    def by_class(name: str) -> list[Records]:
        return ledger.records(name, latents).split_by(labels, len(job.classes), 1.0)

    # From here on every choice follows from the noised counts, so an empty site takes the same path.
    counts = [records.count(1.0) for records in by_class("counts")]
    smallest = budget.smallest_class(ledger.plan)
    modelled = {label: count for label, count in enumerate(counts) if count >= smallest}
    tensors = {"counts": torch.tensor(counts)}

    classes = by_class("magnitudes")
    for label, count in modelled.items():
        tensors[f"magnitudes.{label}"] = fmf.mean_magnitudes(classes[label], count, math.prod(shape))

    if job.prior.enabled:
        classes, frequencies = by_class("prior"), Frequencies(shape)
        starts = torch.Generator().manual_seed(job.seed)
        for label, count in modelled.items():
            records = classes[label].map(frequencies.coefficients)
            mixture = fit_mixture(records, count, frequencies.bands, job.prior, starts)
            tensors |= prefixed(f"prior.{label}.", mixture.tensors())
    return tensors
