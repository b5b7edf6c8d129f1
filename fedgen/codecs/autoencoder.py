"""The learned codec of a bundle."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.codecs.base import Codec


class LearnedCodec(Codec):
    """A diffusers `autoencoder`, if there is one, on images with each `patch`×`patch` square as channels.

    Together they shrink by `stride`. `shift` and `scale` bring each channel of the latents to about zero mean
    and unit spread.
    """

    shape: tuple[int, int, int]
    shift: Tensor
    scale: Tensor

    def __init__(
        self,
        autoencoder: nn.Module | None,
        patch: int,
        stride: int,
        size: tuple[int, int],
        channels: int,
        shape: tuple[int, int, int],
    ) -> None:
        # The bundle's hash, which the job holds, says which weights these are.
        super().__init__(size, channels, shape, "autoencoder of the bundle")
        self.autoencoder: Any = autoencoder
        self.patch = patch
        self.stride = stride
        self.register_buffer("shift", torch.zeros(shape[0], 1, 1))
        self.register_buffer("scale", torch.ones(shape[0], 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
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
