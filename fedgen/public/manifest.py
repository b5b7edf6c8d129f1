"""What a bundle is made of, and the networks that follow from that."""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import nn

from fedgen.codecs.autoencoder import LearnedCodec
from fedgen.config.base import MAX_CLASSES, Channels, ClassName, Section, Size
from fedgen.diffusion.denoisers import Prediction
from fedgen.public.architectures import Autoencoder, UNet
from fedgen.public.denoiser import PublicDenoiser
from fedgen.public.extractor import KEY_SIZE, Extractor
from fedgen.public.steering import Describer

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
        grid, coder, unet = self.shape[1:], self.autoencoder, self.denoiser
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
