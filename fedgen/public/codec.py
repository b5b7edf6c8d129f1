"""Images to a bundle's latents and back."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedgen.classifier.training import as_input
from fedgen.public.architectures import Autoencoder

_PIXELS_AT_ONCE = 2**16


class LearnedCodec(nn.Module):
    """`shift` and `scale` bring each channel of the latents to about zero mean and unit spread."""

    shift: Tensor
    scale: Tensor

    def __init__(
        self, architecture: Autoencoder | None, patch: int, size: tuple[int, int], shape: tuple[int, int, int]
    ) -> None:
        super().__init__()
        self.autoencoder: Any = architecture.build() if architecture else None
        self.patch, self.size, self.shape = patch, size, shape
        self.stride = patch * (architecture.stride if architecture else 1)
        self.at_once = max(1, _PIXELS_AT_ONCE // math.prod(size))
        self.register_buffer("shift", torch.zeros(shape[0], 1, 1))
        self.register_buffer("scale", torch.ones(shape[0], 1, 1))

    def latents(self, pixels: Tensor) -> Tensor:
        """From N×C×H×W in [0, 1]."""
        down, across = (-side % self.stride for side in self.size)
        found = functional.pad(2 * pixels - 1, (0, across, 0, down), mode="replicate")
        found = functional.pixel_unshuffle(found, self.patch)
        if self.autoencoder is not None:
            [found] = self.autoencoder.encode(found, return_dict=False)
        return ((found if isinstance(found, Tensor) else found.mode()) - self.shift) / self.scale

    def pixels(self, latents: Tensor) -> Tensor:
        found = latents * self.scale + self.shift
        if self.autoencoder is not None:
            [found] = self.autoencoder.decode(found, return_dict=False)
        return (functional.pixel_shuffle(found, self.patch)[:, :, : self.size[0], : self.size[1]] + 1) / 2

    @torch.no_grad()
    def encode(self, images: NDArray[np.uint8]) -> Tensor:
        """uint8 N×H×W×C to float32 N×c×h×w, on the CPU."""
        latents = torch.empty(len(images), *self.shape)
        for start in range(0, len(images), self.at_once):
            part = slice(start, start + self.at_once)
            latents[part] = self.latents(as_input(images[part], self.scale.device))
        return latents

    @torch.no_grad()
    def decode(self, latents: Tensor) -> NDArray[np.uint8]:
        pixels = torch.cat([self.pixels(part.to(self.scale)) for part in latents.split(self.at_once)])
        return (
            (pixels.nan_to_num() * 255)
            .round()
            .clamp(0, 255)
            .to(torch.uint8)
            .permute(0, 2, 3, 1)
            .cpu()
            .numpy()
        )
