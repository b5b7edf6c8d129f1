"""FedDiff at a site: count the classes, describe each, and train the denoiser."""

import math

import torch
from torch import Tensor

from fedgen import fmf
from fedgen.diffusion.codecs import make_codec
from fedgen.diffusion.frequencies import Frequencies
from fedgen.diffusion.prior import fit_mixture
from fedgen.privacy.checkpoint import prefixed
from fedgen.privacy.training import Optimiser, train
from fedgen.privacy.views import augmented
from fedgen.strategies.base import SiteWork
from fedgen.strategies.feddiff import model


def train_generator(work: SiteWork) -> dict[str, Tensor]:
    job, ledger = work.job, work.ledger
    latents, labels = make_codec(job).encode(work.data.images), torch.tensor(work.data.labels)
    tensors = work.checkpoint.once("statistics", lambda: _describe(work, latents))

    modelled = model.modelled(job, tensors)
    mixtures = model.mixtures_in(tensors, modelled if job.prior.enabled else [])
    diffusion = model.new_diffusion(job, mixtures, work.device)
    if not modelled or diffusion.network is None:
        return tensors
    used = torch.isin(labels, torch.tensor(modelled))
    latents, labels = latents[used].to(work.device), labels[used].to(work.device)

    def losses(batch: Tensor) -> Tensor:
        rows = batch.repeat_interleave(job.views)
        views = augmented(latents[rows], job.denoiser.augment, ledger.stream)
        return diffusion.losses(views, labels[rows], ledger.stream).view(len(batch), -1).mean(1)

    train(
        diffusion.network,
        losses,
        len(latents),
        float(tensors["counts"][modelled].sum()),
        Optimiser(job.denoiser.learning_rate, job.denoiser.ema),
        ledger,
        work.checkpoint,
        work.on_step,
        job.views,
    )
    return tensors | prefixed("denoiser.", diffusion.network.state_dict())


def _describe(work: SiteWork, latents: Tensor) -> dict[str, Tensor]:
    """The noised counts, and the magnitudes and prior of each class that stands out from their noise."""
    job, shape = work.job, make_codec(work.job).shape
    # From here on every choice follows from the noised counts, so an empty site takes the same path.
    tensors = {"counts": (counts := work.counts())}
    classes = work.by_class("magnitudes", latents)
    for label in work.present(counts):
        tensors[f"magnitudes.{label}"] = fmf.mean_magnitudes(
            classes[label], float(counts[label]), math.prod(shape)
        )
    return tensors | (fit_priors(work, latents, counts) if job.prior.enabled else {})


def fit_priors(work: SiteWork, latents: Tensor, counts: Tensor) -> dict[str, Tensor]:
    """Spend the plan's entry "prior" on a mixture for each class that stands out."""
    classes, frequencies = work.by_class("prior", latents), Frequencies(make_codec(work.job).shape)
    starts = torch.Generator().manual_seed(work.job.seed)
    tensors: dict[str, Tensor] = {}
    for label in work.present(counts):
        records = classes[label].map(frequencies.coefficients)
        mixture = fit_mixture(records, float(counts[label]), frequencies.bands, work.job.prior, starts)
        tensors |= prefixed(f"prior.{label}.", mixture.tensors())
    return tensors
