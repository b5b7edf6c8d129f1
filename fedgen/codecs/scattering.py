"""Scattering features (Bruna and Mallat, arXiv 1203.1513): fixed wavelets, moduli and averages."""

import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.codecs.base import VectorCodec
from fedgen.config.codec import CodecMethod

_WORKING_SIDE = 32
_ANGLES = 8
_GRID = 4
# Below this a coefficient is mostly noise, and its logarithm is flattened.
_FLOOR = 0.02
# Cancels most of any image's logarithms, so that a clip norm is spent on the differences.
OFFSET = 2.5


def morlets(scale: int) -> Tensor:
    """16×1×k×k: the real parts at each angle, then the imaginary ones."""
    spread = 0.8 * 2**scale
    frequency = 0.75 * math.pi / 2**scale
    reach = 3 + 2 * scale
    down, across = torch.meshgrid(*[torch.arange(-reach, reach + 1.0)] * 2, indexing="ij")
    angles = (torch.arange(_ANGLES) * math.pi / _ANGLES).view(-1, 1, 1)
    along = across * angles.cos() + down * angles.sin()
    beside = down * angles.cos() - across * angles.sin()
    envelope = torch.exp(-(along**2 + (beside / 2) ** 2) / (2 * spread**2))
    envelope = envelope / envelope.sum((1, 2), keepdim=True)
    waves = torch.stack([torch.cos(frequency * along), torch.sin(frequency * along)]) * envelope
    return (waves - envelope * waves.sum((2, 3), keepdim=True)).flatten(0, 1)[:, None]


def _averages(points: int) -> Tensor:
    """4×points: a Gaussian window about the middle of each cell."""
    offsets = (torch.arange(points) + 0.5) * _GRID / points - (torch.arange(_GRID) + 0.5)[:, None]
    return (-(offsets**2) / (2 * 0.4**2)).softmax(1)


class Scattering(nn.Module):
    """N×C×H×W to N×`features`. Colours go to the first order, and their mean to the second."""

    fine: Tensor
    coarse: Tensor

    def __init__(self, size: tuple[int, int], channels: int) -> None:
        super().__init__()
        self.features = _GRID**2 * (channels * (1 + 2 * _ANGLES) + _ANGLES**2)
        self.register_buffer("fine", morlets(0), persistent=False)
        self.register_buffer("coarse", morlets(1), persistent=False)
        for name, side in zip(("rows", "columns"), size, strict=True):
            self.register_buffer(f"{name}_1", _averages(side), persistent=False)
            self.register_buffer(f"{name}_2", _averages(math.ceil(side / 2)), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        first = _moduli(images, self.fine, 1)
        second = _moduli(first.unflatten(1, (-1, _ANGLES)).mean(1), self.coarse, 2)
        textures = [
            self._average(first, 1),
            self._average(_moduli(images, self.coarse, 2), 2),
            self._average(second, 2),
        ]
        return torch.cat([self._average(images, 1) / 2, torch.log(torch.cat(textures, 1) + _FLOOR)], 1)

    def _average(self, planes: Tensor, stride: int) -> Tensor:
        rows = self.get_buffer(f"rows_{stride}")
        columns = self.get_buffer(f"columns_{stride}")
        return (rows @ (planes @ columns.T)).flatten(1)


class ScatteringCodec(VectorCodec):
    """The features of an image that is averaged down to at most 32 pixels a side. They do not decode."""

    separable = True

    def __init__(self, size: tuple[int, int], channels: int) -> None:
        shrink, working = shrinking(size)
        scattering = Scattering(working, channels)
        super().__init__(size, channels, (scattering.features,), f"scattering at {working[0]}x{working[1]}")
        self.shrink = shrink
        self.scattering = scattering
        self.longest = 1.3 * math.sqrt(scattering.features)

    @classmethod
    def of(cls, settings: CodecMethod, size: tuple[int, int], channels: int, coefficients: int) -> Self:
        return cls(size, channels)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.scattering((self.shrink(pixels) - 0.5) * 4) + OFFSET


def shrinking(size: tuple[int, int]) -> tuple[nn.Module, tuple[int, int]]:
    """A layer that averages large images down to at most 32 pixels a side, and the size that it gives."""
    down, across = (math.ceil(side / _WORKING_SIDE) for side in size)
    layer = nn.AvgPool2d((down, across), ceil_mode=True) if down * across > 1 else nn.Identity()
    return layer, (math.ceil(size[0] / down), math.ceil(size[1] / across))


def _moduli(planes: Tensor, wavelets: Tensor, stride: int) -> Tensor:
    """N×C×H×W to N×8C×h×w."""
    channels = planes.shape[1]
    reach = wavelets.shape[-1] // 2
    padded = functional.pad(planes.flatten(0, 1)[:, None], [reach] * 4, mode="replicate")
    real, imaginary = functional.conv2d(padded, wavelets, stride=stride).square().chunk(2, dim=1)
    return (real + imaginary).sqrt().reshape(-1, channels * _ANGLES, *real.shape[2:])
