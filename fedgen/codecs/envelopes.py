"""Envelopes: how strong an image's edges and textures are, by place, scale and direction.

They are Fourier magnitudes taken locally. Unlike pixels, their logarithms are close to Gaussian, and they
tell classes apart far better.
"""

import math

import torch
from torch import Tensor, nn

from fedgen.codecs.frequencies import dct_matrix

CELLS = 5
SCALES = 3
ANGLES = 4
# Each colour has a fine band and a coarse one, and no directions.
_COLOUR_BANDS = 2
# The finest band's middle, as a share of the highest frequency.
_FINEST = 0.75
# Below this a band is mostly noise, and its logarithm is flattened. Pixels span −1 to 1.
_FLOOR = 0.01
# Brings a usual image's logarithms near zero.
_OFFSET = 2.5
# A band that is far too weak has only rounding errors to amplify.
_LEAST_GAIN, _MOST_GAIN = 0.2, 3.0
_VALUES_IN_CACHE = 2**19


def band_count(channels: int) -> int:
    return SCALES * ANGLES + _COLOUR_BANDS * (channels - 1)


class Envelopes(nn.Module):
    """Maps latents (N×C×H×W, brightness first) to the logarithm of each band's strength (N×bands×5×5)."""

    even: Tensor
    odd: Tensor

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        channels, height, width = shape
        self.bands = band_count(channels)
        self._channel = [0] * SCALES * ANGLES + sorted(list(range(1, channels)) * _COLOUR_BANDS)
        self._rows_at_once = max(1, _VALUES_IN_CACHE // (self.bands * height * width))
        even, odd = _masks(shape)
        self.register_buffer("even", even, persistent=False)
        self.register_buffer("odd", odd[1 : SCALES * ANGLES : 2], persistent=False)
        for axis, side in (("rows", height), ("columns", width)):
            for name, matrix in _matrices(side).items():
                self.register_buffer(f"{name}_{axis}", matrix, persistent=False)

    def forward(self, latents: Tensor) -> Tensor:
        return (self._strengths(self._split(latents)) + _FLOOR).log() + _OFFSET

    def impose(self, latents: Tensor, envelopes: Tensor) -> Tensor:
        """Turn each band up or down, place by place, towards the `envelopes`."""
        wanted = ((envelopes - _OFFSET).exp() - _FLOOR).clamp(min=_FLOOR / 10)
        channel = torch.tensor(self._channel, device=latents.device)
        parts = []
        for part, goal in zip(
            latents.split(self._rows_at_once), wanted.split(self._rows_at_once), strict=True
        ):
            bands = self._split(part)
            gains = (goal / (self._strengths(bands) + 1e-4)).clamp(_LEAST_GAIN, _MOST_GAIN)
            parts.append(part.index_add(1, channel, bands * self.spread(gains.log()).expm1()))
        return torch.cat(parts)

    def spread(self, cells: Tensor) -> Tensor:
        """...×5×5 to ...×H×W, smoothly."""
        return self._through("spread", cells)

    def _through(self, name: str, planes: Tensor) -> Tensor:
        return self.get_buffer(f"{name}_rows") @ (planes @ self.get_buffer(f"{name}_columns").T)

    def _split(self, latents: Tensor) -> Tensor:
        """N×bands×H×W, as if the image were mirrored at its borders."""
        spectra = self._through("dct", latents)
        bands = self._through("cosines", spectra[:, self._channel] * self.even)
        bands[:, 1 : SCALES * ANGLES : 2] -= self._through("sines", spectra[:, :1] * self.odd)
        return bands

    def _strengths(self, bands: Tensor) -> Tensor:
        # The small term keeps the gradient finite on a flat image.
        return (self._through("average", bands * bands) + 1e-12).sqrt()


def _masks(shape: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
    """The parts of each band's mask (bands×H×W) that are even, and odd, in either frequency."""
    channels, height, width = shape
    down, across = torch.meshgrid(torch.arange(height) / height, torch.arange(width) / width, indexing="ij")
    octave = -torch.log2(torch.hypot(down, across) / _FINEST + 1e-9).clamp(max=0)
    rings = _bump(octave - torch.arange(SCALES).view(-1, 1, 1))

    def wedges(angle: Tensor) -> Tensor:
        turns = angle * ANGLES / math.pi - torch.arange(ANGLES).view(-1, 1, 1)
        return (rings[:, None] * _bump((turns + ANGLES / 2) % ANGLES - ANGLES / 2)).flatten(0, 1)

    one_way = wedges(torch.atan2(across, down))
    other_way = wedges(-torch.atan2(across, down))
    colours = torch.stack([rings[:-1].sum(0), rings[-1]]).repeat(channels - 1, 1, 1)
    return torch.cat([(one_way + other_way) / 2, colours]), (one_way - other_way) / 2


def _bump(distance: Tensor) -> Tensor:
    """Bumps that lie 1 apart add up to 1."""
    return torch.cos(distance.clamp(-1, 1) * math.pi / 2) ** 2


def _matrices(side: int) -> dict[str, Tensor]:
    points = torch.arange(side) + 0.5
    dct = dct_matrix(side)
    places = (points * CELLS / side).clamp(0.5, CELLS - 0.5)
    windows = (1 - (places[:, None] - torch.arange(CELLS) - 0.5).abs()).clamp(min=0)
    return {
        "dct": dct,
        "cosines": dct.T.contiguous(),
        "sines": torch.sin(math.pi / side * points[:, None] * torch.arange(side)) * math.sqrt(2 / side),
        "average": (windows / windows.sum(0)).T.contiguous(),
        "spread": windows,
    }
