"""Denoisers. Each estimates the clean latents behind x = clean + σ·noise."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from fedgen.diffusion.networks import TIMESTEPS
from fedgen.diffusion.prior.mixture import Mixture

Prediction = Literal["epsilon", "v_prediction"]

# For latents of unit variance. Above the highest, a mixture's score is the true one.
_LOWEST_SIGMA = 0.27
_HIGHEST_SIGMA = 3.0
_LEVELS = 100
_PIXELS_IN_CACHE = 2**15


def per_row(values: Tensor, latents: Tensor) -> Tensor:
    """`values` (N), shaped to multiply the `latents`."""
    return values.view(-1, *[1] * (latents.ndim - 1))


class Denoiser(nn.Module):
    """Clean latents are taken to lie within ± `bound`."""

    bound = math.inf

    @property
    def sigmas(self) -> Tensor:
        """The schedule: the rising noise levels at which it is trained."""
        raise NotImplementedError

    def denoise(self, x: Tensor, sigma: Tensor, labels: Tensor | None) -> Tensor:
        """The mean of the clean latents, given `x` at the noise levels `sigma` (N)."""
        raise NotImplementedError

    def draw(self, x: Tensor, sigma: Tensor, labels: Tensor | None, generator: torch.Generator) -> Tensor:
        """What the sampler steps towards: a draw of the clean latents or, if that is unknown, their mean."""
        return self.denoise(x, sigma, labels)

    def error_scale(self, sigma: Tensor) -> Tensor:
        """How far a unit of the network's output moves the estimate."""
        return sigma / (1 + sigma**2).sqrt()

    def timestep(self, share: float) -> int:
        """The index that lies this `share` of the way through the schedule."""
        return max(0, round(share * len(self.sigmas)) - 1)

    def sigma_at(self, share: float) -> Tensor:
        return self.sigmas[self.timestep(share)]

    def timesteps(self, sigma: Tensor) -> Tensor:
        return torch.searchsorted(self.sigmas, sigma.contiguous()).clamp(max=len(self.sigmas) - 1)


class MixtureDenoiser(Denoiser):
    """The closed form of each class's Gaussian mixture, plus what a residual `network` adds to it.

    It draws from the mixture's posterior, so with a zero network, or none, any number of steps gives exactly
    the mixture. Stepping towards the posterior's mean would narrow the samples.
    """

    schedule: Tensor

    def __init__(self, mixtures: Mapping[int, Mixture], network: nn.Module | None) -> None:
        super().__init__()
        self.mixtures = mixtures
        self.network = network
        schedule = torch.logspace(math.log10(_LOWEST_SIGMA), math.log10(_HIGHEST_SIGMA), _LEVELS)
        self.register_buffer("schedule", schedule.to(next(iter(mixtures.values())).means.device))

    @property
    def sigmas(self) -> Tensor:
        return self.schedule

    def denoise(self, x: Tensor, sigma: Tensor, labels: Tensor | None) -> Tensor:
        return self.draw(x, sigma, labels, None)

    def draw(
        self, x: Tensor, sigma: Tensor, labels: Tensor | None, generator: torch.Generator | None
    ) -> Tensor:
        clean = torch.empty_like(x)
        for label, mixture in self.mixtures.items():
            own = labels == label
            clean[own] = mixture.posterior(x[own], sigma[own], generator)
        if self.network is None:
            return clean
        inputs = x / per_row((1 + sigma**2).sqrt(), x)
        level = self.timesteps(sigma) / _LEVELS
        return clean + per_row(self.error_scale(sigma), x) * self.network(inputs, level, labels)


class NetworkDenoiser(Denoiser):
    """A network alone, as in DDPM. `signal` has ᾱ for each timestep.

    A call maps x scaled to unit variance, its timesteps and its labels to the `prediction`.
    """

    signal: Tensor

    def __init__(self, signal: Tensor, prediction: Prediction, bound: float) -> None:
        super().__init__()
        self.prediction = prediction
        self.bound = bound
        self.register_buffer("signal", signal)

    @property
    def sigmas(self) -> Tensor:
        signal = self.signal.clamp(1e-9, 1 - 1e-6)
        return ((1 - signal) / signal).sqrt()

    def denoise(self, x: Tensor, sigma: Tensor, labels: Tensor | None) -> Tensor:
        variance = per_row(1 + sigma**2, x)
        found = self(x / variance.sqrt(), self.timesteps(sigma), labels)
        return (x if self.prediction == "epsilon" else x / variance) - per_row(
            self.error_scale(sigma), x
        ) * found

    def draw(self, x: Tensor, sigma: Tensor, labels: Tensor | None, generator: torch.Generator) -> Tensor:
        """A CPU takes so few rows at a time that the activations stay in the cache."""
        size = len(x) if x.is_cuda else max(1, _PIXELS_IN_CACHE // x[0, 0].numel())
        parts = (slice(start, start + size) for start in range(0, len(x), size))
        return torch.cat(
            [self.denoise(x[at], sigma[at], None if labels is None else labels[at]) for at in parts]
        )

    def error_scale(self, sigma: Tensor) -> Tensor:
        return sigma if self.prediction == "epsilon" else super().error_scale(sigma)


class NoisePredictor(NetworkDenoiser):
    """The FedDiff paper's: a `network` that predicts the noise, on DDPM's linear schedule."""

    def __init__(self, network: nn.Module, bound: float) -> None:
        from diffusers import DDPMScheduler  # takes seconds to import

        super().__init__(DDPMScheduler(TIMESTEPS).alphas_cumprod, "epsilon", bound)
        self.network = network

    def forward(self, scaled: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        return self.network(scaled, timesteps / TIMESTEPS, labels)
