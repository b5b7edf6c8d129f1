"""What a bundle is made of: its manifest, and the networks that follow from that."""

import math
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedgen.codecs.autoencoder import LearnedCodec
from fedgen.config.base import MAX_CLASSES, Channels, ClassName, Section, Size
from fedgen.diffusion.denoisers import NetworkDenoiser, Prediction
from fedgen.diffusion.networks import through_unet
from fedgen.public.architectures import Autoencoder, UNet
from fedgen.public.steering import Describer

KEY_SIZE = 64
_GRID = 8
_WIDTH = 256
_TEMPERATURE = 0.5


class Extractor(nn.Sequential):
    def __init__(self, shape: tuple[int, int, int]) -> None:
        channels = shape[0]
        height = min(_GRID, shape[1])
        width = min(_GRID, shape[2])
        super().__init__(
            *(nn.AdaptiveAvgPool2d((height, width)), nn.Flatten()),
            *(nn.Linear(channels * height * width, _WIDTH), nn.SiLU()),
            *(nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, KEY_SIZE)),
        )

    def forward(self, estimates: Tensor) -> Tensor:
        return functional.normalize(super().forward(estimates))


def contrastive_loss(first: Tensor, second: Tensor) -> Tensor:
    """SimCLR's, for the keys (N×D) of two views of the same N images."""
    keys = torch.cat([first, second])
    likeness = (keys @ keys.T / _TEMPERATURE).fill_diagonal_(-torch.inf)
    return functional.cross_entropy(likeness, torch.arange(len(keys), device=keys.device).roll(len(first)))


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


FORMAT = 1


class Manifest(Section):
    """Without an `autoencoder`, latents are pixels. It takes each `patch`×`patch` square as channels."""

    format: Literal[1] = 1
    size: Size
    channels: Channels
    entries: int = Field(ge=1, le=10_000_000)
    classes: tuple[ClassName, ...] = Field(max_length=MAX_CLASSES)
    autoencoder: Autoencoder | None
    patch: int = Field(ge=1, le=256)
    denoiser: UNet
    prediction: Prediction
    timesteps: int = Field(ge=10, le=10_000)
    key_step: float = Field(gt=0, le=1)
    descriptors: int = Field(ge=1, le=2048)

    @property
    def stride(self) -> int:
        return self.patch * (self.autoencoder.stride if self.autoencoder else 1)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one latent."""
        height, width = (math.ceil(side / self.stride) for side in self.size)
        return self.denoiser.in_channels, height, width

    def activations(self) -> int:
        """About the most values that one layer holds for one image."""
        grid = self.shape[1:]
        coder = self.autoencoder
        unet = self.denoiser
        denoising = math.prod(side + 2 * unet.stride for side in grid) * max(unet.width, unet.in_channels)
        padded = math.prod(grid) * (coder.stride if coder else 1) ** 2
        widths = (coder.width, coder.in_channels, coder.out_channels, coder.latent_channels) if coder else ()
        return max(denoising, padded * max(self.channels * self.patch**2, *widths, 0))

    def base_shapes(self) -> dict[str, tuple[int, ...]]:
        columns = {"latents": self.shape, "keys": (KEY_SIZE,), "descriptors": (self.descriptors,)}
        return {name: (self.entries, *rest) for name, rest in (columns | {"labels": (), "marks": ()}).items()}


class Networks(nn.Module):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        coder = manifest.autoencoder.build() if manifest.autoencoder else None
        self.codec = LearnedCodec(
            coder, manifest.patch, manifest.stride, manifest.size, manifest.channels, manifest.shape
        )
        bound = 6.0 if manifest.autoencoder else 1.0
        self.denoiser = PublicDenoiser(manifest.denoiser, manifest.prediction, manifest.timesteps, bound)
        self.extractor = Extractor(manifest.shape)
        self.describer = Describer(manifest.size, manifest.channels, manifest.descriptors)


def network_shapes(manifest: Manifest) -> dict[str, tuple[int, ...]]:
    """Found without allocating."""
    with torch.device("meta"):
        return {name: tuple(value.shape) for name, value in Networks(manifest).state_dict().items()}
