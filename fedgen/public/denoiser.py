"""A diffusers U-Net with its noise schedule, and any stretch of its sampling trajectory."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fedgen.diffusion.networks import through_unet
from fedgen.public.architectures import UNet

Prediction = Literal["epsilon", "v_prediction"]


class Denoiser(nn.Module):
    """`signal` has ᾱ for each timestep. Clean latents are taken to lie within ± `bound`."""

    signal: Tensor

    def __init__(self, architecture: UNet, prediction: Prediction, timesteps: int, bound: float) -> None:
        super().__init__()
        self.unet: Any = architecture.build()
        self.stride, self.prediction, self.bound = architecture.stride, prediction, bound
        self.register_buffer("signal", torch.ones(timesteps))

    def forward(self, noisy: Tensor, timesteps: Tensor, labels: Tensor | None) -> Tensor:
        return through_unet(self.unet, self.stride, noisy, timesteps, labels)

    def timestep(self, share: float) -> int:
        """The one that lies this `share` of the way from the clean latent to pure noise."""
        return max(0, round(share * len(self.signal)) - 1)

    def trajectory(self, steps: int, first: float = 1.0, last: float | None = None) -> list[int]:
        """The timesteps from `first` down to `last`, or to the end, at the pace of `steps` for the whole."""
        count = max(1, round(steps * (first - (last or 0))))
        shares = torch.linspace(first, last or 0, count + 1).tolist()
        return list(dict.fromkeys(map(self.timestep, shares if last else shares[:-1])))

    def amounts(self, timesteps: Tensor | int) -> tuple[Tensor, Tensor]:
        """√ᾱ and √(1 − ᾱ), each N×1×1×1."""
        signal = self.signal[timesteps].clamp(1e-9, 1 - 1e-6).view(-1, 1, 1, 1)
        return signal.sqrt(), (1 - signal).sqrt()

    def noised(self, clean: Tensor, noise: Tensor, timesteps: Tensor | int) -> Tensor:
        kept, added = self.amounts(timesteps)
        return kept * clean + added * noise

    def losses(self, clean: Tensor, noise: Tensor, timesteps: Tensor, labels: Tensor | None) -> Tensor:
        kept, added = self.amounts(timesteps)
        target = noise if self.prediction == "epsilon" else kept * noise - added * clean
        return (
            (self(self.noised(clean, noise, timesteps), timesteps, labels) - target).square().mean((1, 2, 3))
        )

    def estimate(self, noisy: Tensor, timestep: int, labels: Tensor | None = None) -> Tensor:
        """Of the clean latents, in one step."""
        kept, added = self.amounts(timestep)
        found = self(noisy, torch.full((len(noisy),), timestep, device=noisy.device), labels)
        clean = (
            (noisy - added * found) / kept if self.prediction == "epsilon" else kept * noisy - added * found
        )
        return clean.clamp(-self.bound, self.bound)

    @torch.no_grad()
    def follow(
        self, noisy: Tensor, timesteps: Sequence[int], labels: Tensor | None, chance: torch.Generator | None
    ) -> Tensor:
        """The estimate at the last of the `timesteps`, after DDIM's steps or, with `chance`, DDPM's."""
        for timestep, following in pairwise(timesteps):
            clean = self.estimate(noisy, timestep, labels)
            (kept, added), (more, less) = self.amounts(timestep), self.amounts(following)
            noise = (noisy - kept * clean) / added
            if chance is not None:
                old = (kept * less / (more * added)).clamp(max=1)
                noise = old * noise + (1 - old**2).sqrt() * torch.randn(noise.shape, generator=chance).to(
                    noise
                )
            noisy = self.noised(clean, noise, following)
        return self.estimate(noisy, timesteps[-1], labels)
