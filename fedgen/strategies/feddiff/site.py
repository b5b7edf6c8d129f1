"""FedDiff at a site: count the classes, describe each, and train the denoiser."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedgen import fmf
from fedgen.diffusion.codecs import make_codec
from fedgen.diffusion.descriptions import Descriptions
from fedgen.diffusion.prior import fit_mixtures
from fedgen.privacy.checkpoint import prefixed
from fedgen.privacy.gradients import Losses
from fedgen.privacy.training import Optimiser, train
from fedgen.privacy.views import augmented
from fedgen.public.manifest import Networks
from fedgen.public.tuning import tuned_weights
from fedgen.strategies.base import SiteWork
from fedgen.strategies.feddiff import budget, fine_tuning, model


def train_generator(work: SiteWork) -> dict[str, Tensor]:
    job, bundle = work.job, model.bundle_of(work.job)
    public = bundle.networks(work.device) if bundle else None
    latents = make_codec(job).encode(work.data.images)
    released = work.checkpoint.once("statistics", lambda: _describe(work, latents, public))
    if not (held := model.modelled(job, released)) or job.denoiser.kind == "none":
        return released

    if bundle and public:
        network, row_losses = fine_tuning.objective(work, bundle, public, released, held)
    else:
        network, row_losses = _objective(work, latents, released, held)
    used = torch.isin(torch.tensor(work.data.labels), torch.tensor(held)).nonzero().flatten()
    train(
        network,
        lambda batch: row_losses(batch.repeat_interleave(job.views)).view(len(batch), -1).mean(1),
        used,
        float(released["counts"][held].sum()),
        Optimiser(budget.learning_rate(job), job.denoiser.ema),
        work.ledger,
        work.checkpoint,
        work.on_step,
        job.views,
        bundle.manifest.activations() if bundle and work.wary else None,
    )
    return released | prefixed("denoiser.", tuned_weights(network))


def _describe(work: SiteWork, latents: Tensor, public: Networks | None) -> dict[str, Tensor]:
    """The noised counts, and the statistics of each class that stands out from their noise."""
    job, codec = work.job, make_codec(work.job)
    # From here on every choice follows from the noised counts, so an empty site takes the same path.
    tensors = {"counts": (counts := work.counts())}
    classes = work.by_class("magnitudes", latents)
    for label in work.present(counts):
        count, values = float(counts[label]), math.prod(codec.shape)
        tensors[f"magnitudes.{label}"] = fmf.mean_magnitudes(classes[label], count, values)
    if public and job.public.steers:
        tensors |= fine_tuning.mean_descriptors(work, public, counts)
    return tensors | (fit_priors(work, latents, counts) if job.prior.enabled else {})


def fit_priors(work: SiteWork, latents: Tensor, counts: Tensor) -> dict[str, Tensor]:
    """Spend the plan's entry "prior" on a mixture for each class that stands out."""
    held = {label: float(counts[label]) for label in work.present(counts)}
    labels = torch.tensor(work.data.labels)
    used = torch.isin(labels, torch.tensor(list(held), dtype=labels.dtype))
    _, records = work.ledger.records("prior", latents).split_by(used, 2, 1.0)
    if not held:
        return {}
    descriptions, starts = Descriptions(make_codec(work.job)), torch.Generator().manual_seed(work.job.seed)
    tensors: dict[str, Tensor] = {}
    for label, one in fit_mixtures(records, labels[used], held, descriptions, work.job.prior, starts).items():
        tensors |= prefixed(f"prior.{label}.", one.tensors())
    return tensors


def _objective(
    work: SiteWork, latents: Tensor, released: Mapping[str, Tensor], held: list[int]
) -> tuple[nn.Module, Losses]:
    """A new network, and each row's loss."""
    job, stream = work.job, work.ledger.stream
    diffusion = model.new_diffusion(
        job, model.mixtures_in(released, held if job.prior.enabled else []), work.device
    )
    latents, labels = latents.to(work.device), torch.tensor(work.data.labels, device=work.device)
    if diffusion.network is None:
        raise TypeError("There is no network to train.")
    return diffusion.network, lambda rows: diffusion.losses(
        augmented(latents[rows], job.denoiser.augment, stream), labels[rows], stream
    )
