"""Diffusion that starts from the private prior: the network learns only what the prior's denoiser misses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedgen.config.settings import SamplingSettings
from fedgen.diffusion.frequencies import Frequencies
from fedgen.diffusion.mixture import Mixture
from fedgen.diffusion.networks import in_parts
from fedgen.privacy.randomness import SecretStream

# The late steps run between these noise levels, on latents in about [−1, 1].
SIGMA_START = 1.0
SIGMA_END = 0.08
# About how far the prior's estimate is from the truth when the noise hides all detail.
_MISSED = 0.25
_STEPS = 4


def sigma_at(level: Tensor) -> Tensor:
    """Level 1 is where sampling starts and level 0 where it ends."""
    return SIGMA_END * torch.exp(level * math.log(SIGMA_START / SIGMA_END))


@dataclass(frozen=True, eq=False)
class FromPrior:
    """`mixtures` has the classes that the site could model. Without a `network` this is the prior alone."""

    frequencies: Frequencies
    mixtures: Mapping[int, Mixture]
    network: nn.Module | None

    def denoise(self, noisy: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        """The estimate of the clean latents (N×C×H×W)."""
        sigma = sigma_at(level)
        coefficients = self.frequencies.coefficients(noisy)
        for label in labels.unique().tolist():
            chosen = labels == label
            coefficients[chosen] = self.mixtures[label].denoise(coefficients[chosen], sigma[chosen])
        estimate = self.frequencies.latents(coefficients)
        if self.network is None:
            return estimate
        sigma = sigma.view(-1, 1, 1, 1)
        inputs = torch.cat([estimate, (noisy - estimate) / sigma], dim=1)
        return estimate + _error_scale(sigma) * in_parts(self.network, inputs, level, labels)

    def losses(self, latents: Tensor, labels: Tensor, stream: SecretStream) -> Tensor:
        """Each record's denoising error (N) at a random level, scaled so that all levels count alike."""
        level = stream.uniform(len(latents)).to(latents)
        sigma = sigma_at(level).view(-1, 1, 1, 1)
        noisy = latents + sigma * stream.normal(*latents.shape).to(latents)
        return (((self.denoise(noisy, level, labels) - latents) / _error_scale(sigma)) ** 2).mean((1, 2, 3))

    @torch.no_grad()
    def sample(
        self, label: int, count: int, settings: SamplingSettings, generator: torch.Generator
    ) -> Tensor:
        """Draw from the mixture, and take the share `settings.refined` through the late steps."""
        latents = self.frequencies.latents(self.mixtures[label].sample(count, generator))
        chosen = torch.rand(count, generator=generator) < settings.refined
        if self.network is not None and chosen.any():
            latents[chosen] = self._refine(latents[chosen], label, settings, generator)
        return latents

    def _refine(
        self, latents: Tensor, label: int, settings: SamplingSettings, generator: torch.Generator
    ) -> Tensor:
        def noise() -> Tensor:
            return torch.randn(latents.shape, generator=generator).to(latents)

        count = len(latents)
        labels = torch.full((count,), label, device=latents.device)
        levels = torch.linspace(1, 0, settings.steps or _STEPS, device=latents.device)
        noisy = latents + SIGMA_START * noise()
        for level, following in pairwise(levels):
            clean = self.denoise(noisy, level.expand(count), labels)
            ratio = sigma_at(following) / sigma_at(level)
            if settings.scheduler == "ddim":
                noisy = clean + ratio * (noisy - clean)
            else:
                noisy = clean + ratio**2 * (noisy - clean)
                noisy += sigma_at(following) * (1 - ratio**2).sqrt() * noise()
        return self.denoise(noisy, levels[-1].expand(count), labels)


def _error_scale(sigma: Tensor) -> Tensor:
    return sigma * _MISSED / (sigma**2 + _MISSED**2).sqrt()
