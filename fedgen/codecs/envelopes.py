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
_VALUES_IN_CACHE = 2**20


def band_count(channels: int) -> int:
    return SCALES * ANGLES + _COLOUR_BANDS * (channels - 1)


class Envelopes(nn.Module):
    """Maps latents (N×C×H×W, brightness first) to the logarithm of each band's strength (N×bands×5×5)."""

    even: Tensor
    odd: Tensor
    colours: Tensor

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        channels, height, width = shape
        self.bands = band_count(channels)
        self._channel = [0] * SCALES * ANGLES + sorted(list(range(1, channels)) * _COLOUR_BANDS)
        self._rows_at_once = max(1, _VALUES_IN_CACHE // (self.bands * height * width))
        # A scale has no frequency beyond twice its middle.
        shares = (min(1, 2 * _FINEST / 2**scale) for scale in range(SCALES))
        self._reaches = [(math.ceil(share * height), math.ceil(share * width)) for share in shares]
        for name, masks in _masks(height, width).items():
            self.register_buffer(name, masks.contiguous(), persistent=False)
        for axis, side in (("rows", height), ("columns", width)):
            for name, matrix in _matrices(side).items():
                self.register_buffer(f"{name}_{axis}", matrix, persistent=False)

    def forward(self, latents: Tensor) -> Tensor:
        return _batch_first((self._strengths(self._split(_batch_last(latents))) + _FLOOR).log() + _OFFSET)

    def impose(self, latents: Tensor, envelopes: Tensor) -> Tensor:
        """Turn each band up or down, place by place, towards the `envelopes`."""
        wanted = ((envelopes - _OFFSET).exp() - _FLOOR).clamp(min=_FLOOR / 10)
        channel = torch.tensor(self._channel, device=latents.device)
        parts = []
        for part, goal in zip(
            latents.split(self._rows_at_once), wanted.split(self._rows_at_once), strict=True
        ):
            planes = _batch_last(part)
            bands = self._split(planes)
            gains = (_batch_last(goal) / (self._strengths(bands) + 1e-4)).clamp(_LEAST_GAIN, _MOST_GAIN)
            # exp2 takes a quarter of expm1's time.
            change = self._through("spread", gains.log2()).exp2_().sub_(1).mul_(bands)
            parts.append(_batch_first(planes.index_add(0, channel, change)))
        return torch.cat(parts)

    def spread(self, cells: Tensor) -> Tensor:
        """N×C×5×5 to N×C×H×W, smoothly."""
        return _batch_first(self._through("spread", _batch_last(cells)))

    def _through(self, name: str, planes: Tensor) -> Tensor:
        """Map both axes of C×H×W×N, which may stop short. With the batch last, the products are fast."""
        # As plain numbers, the sizes are constants to the ONNX exporter, and its graph is far smaller.
        channels, height, width = map(int, planes.shape[:3])
        rows = self.get_buffer(f"{name}_rows")[:, :height]
        columns = self.get_buffer(f"{name}_columns")[:, :width]

        def down(some: Tensor) -> Tensor:
            across = int(some.shape[2])
            return (rows @ some.reshape(channels, height, -1)).view(channels, len(rows), across, -1)

        # The narrow products go where the planes are small.
        return columns @ down(planes) if len(rows) < height else down(columns @ planes)

    def _split(self, planes: Tensor) -> Tensor:
        """C×H×W×N to bands×H×W×N, as if the image were mirrored at its borders."""
        spectra = self._through("dct", planes)
        bands = []
        for scale, (height, width) in enumerate(self._reaches):
            low = spectra[:1, :height, :width]
            even = self._through("cosines", low * self.even[scale, :, :height, :width, None])
            odd = self._through("sines", low * self.odd[scale, :, :height, :width, None])
            # The two diagonals mirror each other, so they differ only in the sign of their odd part.
            bands += [even[:1], even[1:2] - odd, even[2:], even[1:2] + odd]
        for colour in spectra.unbind()[1:]:
            bands.append(self._through("cosines", colour * self.colours[..., None]))
        return torch.cat(bands)

    def _strengths(self, bands: Tensor) -> Tensor:
        # The small term keeps the gradient finite on a flat image.
        return (self._through("average", bands * bands) + 1e-12).sqrt()


def _batch_last(planes: Tensor) -> Tensor:
    return planes.permute(1, 2, 3, 0).contiguous()


def _batch_first(planes: Tensor) -> Tensor:
    return planes.permute(3, 0, 1, 2).contiguous()


def _masks(height: int, width: int) -> dict[str, Tensor]:
    """By scale, the parts that are `even` in either frequency (3×H×W) and `odd` (1×H×W); and a colour's."""
    down, across = torch.meshgrid(torch.arange(height) / height, torch.arange(width) / width, indexing="ij")
    octave = -torch.log2(torch.hypot(down, across) / _FINEST + 1e-9).clamp(max=0)
    rings = _bump(octave - torch.arange(SCALES).view(-1, 1, 1))

    def wedges(angle: Tensor) -> Tensor:
        turns = angle * ANGLES / math.pi - torch.arange(ANGLES).view(-1, 1, 1)
        return rings[:, None] * _bump((turns + ANGLES / 2) % ANGLES - ANGLES / 2)

    one_way = wedges(torch.atan2(across, down))
    other_way = wedges(-torch.atan2(across, down))
    return {
        "even": (one_way + other_way)[:, :3] / 2,
        "odd": (one_way - other_way)[:, 1:2] / 2,
        "colours": torch.stack([rings[:-1].sum(0), rings[-1]]),
    }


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
