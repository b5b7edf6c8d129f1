"""A bundle's denoiser: a diffusers U-Net with its noise schedule."""

from typing import Any

import torch
from torch import Tensor

from fedgen.diffusion.denoisers import NetworkDenoiser, Prediction
from fedgen.diffusion.networks import through_unet
from fedgen.public.architectures import UNet


class PublicDenoiser(NetworkDenoiser):
    def __init__(self, architecture: UNet, prediction: Prediction, timesteps: int, bound: float) -> None:
        super().__init__(torch.ones(timesteps), prediction, bound)
        self.unet: Any = architecture.build()
        self.stride = architecture.stride

    def forward(self, scaled: Tensor, timesteps: Tensor, labels: Tensor | None) -> Tensor:
        return through_unet(self.unet, self.stride, scaled, timesteps, labels)

    def estimate(self, clean: Tensor, noise: Tensor, share: float) -> Tensor:
        """What one step recovers of the `clean` latents, from this `share` of the way to pure noise."""
        sigma = self.sigma_at(share)
        return self.denoise(clean + sigma * noise, sigma.expand(len(clean)), None).clamp(
            -self.bound, self.bound
        )
