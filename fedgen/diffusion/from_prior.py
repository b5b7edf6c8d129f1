"""Diffusion that starts from the private prior: the network takes only the last steps.

The forward process damages an image as the prior does: it keeps the envelopes and the low frequencies, adds
noise to both, and renders them. The network learns to restore the image from any level of that noise.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.config.settings import SamplingSettings
from fedgen.diffusion.descriptions import Descriptions
from fedgen.diffusion.envelopes import ANGLES, SCALES
from fedgen.diffusion.mixture import Mixture
from fedgen.diffusion.networks import in_parts
from fedgen.privacy.randomness import SecretStream

# The noise on the lowest coefficients at levels 0 and 1, for 28×28 latents in about [−1, 1].
_LEAST_NOISE, _MOST_NOISE, _SIDE = 0.4, 2.0, 28
_ENVELOPE_NOISE = 0.15
_STEPS, _LAST_LEVEL = 3, 0.4


def network_inputs(channels: int) -> int:
    """The rough latent, and the envelope at each scale."""
    return channels + SCALES


@dataclass(frozen=True, eq=False)
class FromPrior:
    """`mixtures` has at least one of the site's classes. Without a `network` this is the prior alone."""

    descriptions: Descriptions
    mixtures: Mapping[int, Mixture]
    network: nn.Module | None

    def denoise(self, rough: Tensor, level: Tensor, labels: Tensor, envelopes: Tensor) -> Tensor:
        """The estimate of the clean latents (N×C×H×W), which have about these `envelopes`."""
        if self.network is not None:
            by_scale = envelopes[:, : SCALES * ANGLES].unflatten(1, (SCALES, ANGLES)).mean(2)
            inputs = torch.cat([rough, self.descriptions.envelopes.spread(by_scale)], 1)
            rough = rough + in_parts(self.network, inputs, level, labels)
        # Overshooting is free, so a flat black or white background is easy to learn.
        return self.descriptions.within_range(rough)

    def losses(self, latents: Tensor, labels: Tensor, stream: SecretStream) -> Tensor:
        """Each record's mean absolute error (N) at a random level."""
        level = stream.uniform(len(latents)).to(latents)
        sigma = _LEAST_NOISE * (_MOST_NOISE / _LEAST_NOISE) ** level[:, None]
        sigma = sigma * math.sqrt(latents.shape[2] * latents.shape[3]) / _SIDE
        # As many entries as the site's own prior has.
        rows = self.descriptions.describe(latents)[:, : next(iter(self.mixtures.values())).means.shape[1]]
        spread = (
            sigma * (1 + torch.arange(rows.shape[1] - self.descriptions.envelope_size).to(rows) / 30) ** -0.2
        )
        spread = functional.pad(spread, (self.descriptions.envelope_size, 0), value=_ENVELOPE_NOISE)
        rows = rows + spread * stream.normal(*rows.shape).to(rows)
        noisy, envelopes = self.descriptions.parts(rows, stream.normal)
        rough = self.descriptions.impose(noisy, envelopes, 1)
        return (self.denoise(rough, level, labels, envelopes) - latents).abs().mean((1, 2, 3))

    @torch.no_grad()
    def sample(
        self, label: int, count: int, settings: SamplingSettings, generator: torch.Generator
    ) -> Tensor:
        """Draw from the mixture, and take the share `settings.refined` through the network's steps."""
        rows = self.mixtures[label].sample(count, generator)
        latents, envelopes = self.descriptions.parts(rows, partial(torch.randn, generator=generator))
        share = 0 if self.network is None else settings.refined or 0
        chosen = torch.rand(count, generator=generator) < share
        if chosen.any():
            latents[chosen] = self._refine(latents[chosen], envelopes[chosen], label, settings)
        if not chosen.all():
            latents[~chosen] = self.descriptions.impose(latents[~chosen], envelopes[~chosen])
        return latents

    def _refine(self, latents: Tensor, envelopes: Tensor, label: int, settings: SamplingSettings) -> Tensor:
        labels = torch.full((len(latents),), label, device=latents.device)
        for level in torch.linspace(1, _LAST_LEVEL, settings.steps or _STEPS, device=latents.device):
            rough = self.descriptions.impose(latents, envelopes, 1)
            latents = self.denoise(rough, level.expand(len(rough)), labels, envelopes)
        return latents
