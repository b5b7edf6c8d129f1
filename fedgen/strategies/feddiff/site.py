"""FedDiff at a site: count the classes, describe each, and train the denoiser."""

import math

import torch
from torch import Tensor

from fedgen import fmf
from fedgen.diffusion.codecs import make_codec
from fedgen.diffusion.frequencies import Frequencies
from fedgen.diffusion.mixture import Mixture
from fedgen.diffusion.prior import fit_mixture
from fedgen.privacy.checkpoint import prefixed, unprefixed
from fedgen.privacy.training import Optimiser, train
from fedgen.strategies.base import SiteWork
from fedgen.strategies.feddiff import model


def train_generator(work: SiteWork) -> dict[str, Tensor]:
    job, ledger = work.job, work.ledger
    latents, labels = make_codec(job).encode(work.data.images), torch.tensor(work.data.labels)
    tensors = work.checkpoint.once("statistics", lambda: _describe(work, latents))

    modelled = model.modelled(job, tensors)
    with_prior = modelled if job.prior.enabled else []
    mixtures = {label: Mixture.from_tensors(unprefixed(f"prior.{label}.", tensors)) for label in with_prior}
    diffusion = model.new_diffusion(job, mixtures, work.device)
    if not modelled or diffusion.network is None:
        return tensors
    used = torch.isin(labels, torch.tensor(modelled))
    latents, labels = latents[used].to(work.device), labels[used].to(work.device)
    train(
        diffusion.network,
        lambda batch: diffusion.losses(latents[batch], labels[batch], ledger.stream),
        len(latents),
        float(tensors["counts"][modelled].sum()),
        Optimiser(job.denoiser.learning_rate, job.denoiser.ema),
        ledger,
        work.checkpoint,
        work.on_step,
    )
    return tensors | prefixed("denoiser.", diffusion.network.state_dict())


def _describe(work: SiteWork, latents: Tensor) -> dict[str, Tensor]:
    """The noised counts, and the magnitudes and prior of each class that stands out from their noise."""
    job, shape = work.job, make_codec(work.job).shape
    # From here on every choice follows from the noised counts, so an empty site takes the same path.
    tensors = {"counts": (counts := work.counts())}
    modelled = {label: float(counts[label]) for label in work.present(counts)}

    classes = work.by_class("magnitudes", latents)
    for label, count in modelled.items():
        tensors[f"magnitudes.{label}"] = fmf.mean_magnitudes(classes[label], count, math.prod(shape))

    if job.prior.enabled:
        classes, frequencies = work.by_class("prior", latents), Frequencies(shape)
        starts = torch.Generator().manual_seed(job.seed)
        for label, count in modelled.items():
            records = classes[label].map(frequencies.coefficients)
            mixture = fit_mixture(records, count, frequencies.bands, job.prior, starts)
            tensors |= prefixed(f"prior.{label}.", mixture.tensors())
    return tensors
