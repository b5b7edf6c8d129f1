"""FedDiff at a site: count the classes, describe each, and train the denoiser."""

import math

import torch
from torch import Tensor

from fedgen import fmf
from fedgen.diffusion.codecs import make_codec
from fedgen.diffusion.frequencies import Frequencies
from fedgen.diffusion.mixture import Mixture
from fedgen.diffusion.prior import fit_mixture
from fedgen.diffusion.training import train_denoiser
from fedgen.privacy.statistics import Records
from fedgen.strategies.base import SiteWork
from fedgen.strategies.feddiff import budget, model


def train_generator(work: SiteWork) -> dict[str, Tensor]:
    job, ledger = work.job, work.ledger
    codec = make_codec(job)
    latents, labels = codec.encode(work.data.images), torch.tensor(work.data.labels)

    def by_class(name: str) -> list[Records]:
        return ledger.records(name, latents).split_by(labels, len(job.classes), 1.0)

    # From here on every choice follows from the noised counts, so an empty site takes the same path.
    counts = [records.count(1.0) for records in by_class("counts")]
    smallest = budget.smallest_class(ledger.plan)
    modelled = {label: count for label, count in enumerate(counts) if count >= smallest}
    tensors = {"counts": torch.tensor(counts)}

    classes = by_class("magnitudes")
    for label, count in modelled.items():
        tensors[f"magnitudes.{label}"] = fmf.mean_magnitudes(classes[label], count, math.prod(codec.shape))

    mixtures: dict[int, Mixture] = {}
    if job.prior.enabled:
        classes, frequencies = by_class("prior"), Frequencies(codec.shape)
        starts = torch.Generator().manual_seed(job.seed)
        for label, count in modelled.items():
            records = classes[label].map(frequencies.coefficients)
            mixtures[label] = fit_mixture(records, count, frequencies.bands, job.prior, starts)
            tensors |= model.prefixed(f"prior.{label}.", mixtures[label].tensors())

    diffusion = model.new_diffusion(job, mixtures, work.device)
    if modelled and diffusion.network is not None:
        used = torch.isin(labels, torch.tensor(list(modelled)))
        latents, labels = latents[used].to(work.device), labels[used].to(work.device)
        train_denoiser(
            diffusion.network,
            lambda batch: diffusion.losses(latents[batch], labels[batch], ledger.stream),
            len(latents),
            sum(modelled.values()),
            job.denoiser,
            ledger,
            work.on_step,
        )
        tensors |= model.prefixed("denoiser.", diffusion.network.state_dict())
    return tensors
