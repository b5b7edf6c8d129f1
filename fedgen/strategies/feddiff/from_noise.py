"""FedDiff as in its paper: a network alone, on the job's grid, sampled from pure noise."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedgen.codecs.planes import planes_of
from fedgen.devices import seeded
from fedgen.diffusion import process
from fedgen.diffusion.denoisers import NoisePredictor
from fedgen.diffusion.networks import make_network
from fedgen.privacy.views import augmented
from fedgen.strategies.base import ServerWork, SiteWork
from fedgen.strategies.feddiff.variant import LEARNING_RATE, Objective, Variant
from fedgen.strategies.sampling import Load, Sampler
from fedgen.strategies.weighting import class_weights

_SAMPLING_STEPS = 50


class FromNoise(Variant):
    def names(self) -> dict[str, str]:
        return {"codec": self.job.codec.kind, "start": "noise", "denoiser": self.job.denoiser.kind}

    def networks(self) -> dict[str, nn.Module]:
        with seeded(self.job.seed):
            return {
                "denoiser": make_network(self.job.denoiser, self.codec.shape, len(self.job.classes), True)
            }

    def denoiser(self, device: torch.device) -> NoisePredictor:
        return NoisePredictor(self.networks()["denoiser"], planes_of(self.job).bound).to(device).eval()

    def objectives(self, work: SiteWork, released: Mapping[str, Tensor]) -> Iterator[Objective]:
        denoiser, stream = self.denoiser(work.device), work.budget.stream
        latents = self.codec.encode(work.data.images).to(work.device)
        labels = torch.tensor(work.data.labels, device=work.device)

        def losses(rows: Tensor) -> Tensor:
            views = augmented(latents[rows], self.job.denoiser.augment, stream)
            return process.private_losses(denoiser, views, labels[rows], stream)

        optimiser = self.denoiser_optimiser(LEARNING_RATE)
        yield Objective("denoiser", denoiser.network, losses, optimiser, self.job.views)

    def generators(self, work: ServerWork) -> tuple[NDArray[np.float64], Load]:
        denoiser, settings, shape = self.denoiser(work.device), work.settings.sampling, self.codec.shape
        sigmas = process.trajectory(denoiser, settings.steps or _SAMPLING_STEPS)

        def load(site: int, label: int) -> Sampler:
            def draw(count: int, generator: torch.Generator) -> Tensor:
                start = torch.zeros(count, *shape, device=work.device)
                labels = torch.full((count,), label, device=work.device)
                return process.sample(denoiser, start, sigmas, labels, settings.scheduler, generator)

            denoiser.network.load_state_dict(work.releases[site].tensors("denoiser."), strict=False)
            return Sampler(draw)

        return class_weights(work), load
