"""The default codec. An image's description is its envelopes, then its lowest DCT coefficients."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from fedgen.codecs.base import Codec, VectorCodec
from fedgen.codecs.envelopes import ANGLES, CELLS, SCALES, Envelopes, band_count
from fedgen.codecs.frequencies import Frequencies, dct_matrix
from fedgen.codecs.planes import Planes, mix_channels, opponent_colours, planes_of
from fedgen.config.codec import CodecMethod
from fedgen.config.settings import Job

# The norm of the coefficients of an all-white image, in the envelopes' units.
_COEFFICIENTS_WEIGHT = 8.0
_GRAIN = 0.6
ROUNDS = 5
# Most of the work is on the small planes, where batches of two or three images waste it on overhead.
_LARGE_IMAGES_AT_ONCE = 16
_MOST_PIXELS_AT_ONCE = 2**19

# Usual standard deviations, by ring of frequencies. They differ little among public data sets.
_ENVELOPE_SPREADS = (
    (4.4, 2.1, 1.7, 0.55, 0.15),  # the mean over all scales and directions
    (2.4, 0.95, 0.66, 0.26, 0.10),  # differences among directions
    (1.3, 0.58, 0.53, 0.25, 0.10),  # differences among scales
    (0.67, 0.40, 0.31, 0.15, 0.07),  # differences among both
    (3.0, 0.89, 0.57, 0.21, 0.08),  # the mean of a colour's bands
    (0.61, 0.31, 0.24, 0.14, 0.07),  # their difference
)
_MEAN_BRIGHTNESS_SPREAD = 2.0
_FALL_PER_RING = 0.68
# Of the opponent colours, over that of brightness.
_CHANNEL_SPREADS = (1.0, 0.3, 0.12)

# Gives standard normal numbers: so many rows of so many.
Noise = Callable[[int, int], Tensor]


class Descriptions(VectorCodec):
    """Describes what the codec `planes` gives (N×C×h×w), with at most so many `coefficients`."""

    longest = 60.0
    opponent: Tensor
    basis: Tensor

    def __init__(self, planes: Planes, coefficients: int) -> None:
        channels = planes.shape[0]
        values = math.prod(planes.shape)
        self.envelope_size = band_count(channels) * CELLS**2
        self.coefficients = min(coefficients, values)
        fingerprint = f"envelopes and {self.coefficients} coefficients of {planes.fingerprint}"
        super().__init__(planes.size, channels, (self.envelope_size + self.coefficients,), fingerprint)
        self.planes = planes
        self.at_once = max(
            self.at_once, min(_LARGE_IMAGES_AT_ONCE, _MOST_PIXELS_AT_ONCE // math.prod(self.size))
        )
        self.frequencies = Frequencies(planes.shape)
        self.envelopes = Envelopes(planes.shape)
        self.weight = _COEFFICIENTS_WEIGHT / math.sqrt(values)
        across_bands = [torch.kron(dct_matrix(SCALES), dct_matrix(ANGLES))] + [dct_matrix(2)] * (channels - 1)
        across_cells = torch.kron(dct_matrix(CELLS), dct_matrix(CELLS))
        self.register_buffer("basis", torch.kron(torch.block_diag(*across_bands), across_cells), False)
        self.register_buffer("opponent", opponent_colours(channels), persistent=False)

    @classmethod
    def of(cls, settings: CodecMethod, size: tuple[int, int], channels: int, coefficients: int) -> Self:
        return cls(Planes(settings, size, channels), coefficients)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.describe(self.planes(pixels))

    def describe(self, planes: Tensor) -> Tensor:
        envelopes = self.envelopes(mix_channels(self.opponent @ self.planes.colours.T, planes))
        coefficients = self.frequencies.coefficients(planes, self.coefficients)
        return torch.cat([envelopes.flatten(1) @ self.basis.T, self.weight * coefficients], dim=1)

    def pixels(self, latents: Tensor) -> Tensor:
        return self.planes.pixels(self.render(latents, torch.Generator().manual_seed(0)))

    @property
    def picture_codec(self) -> Codec:
        return self.planes

    def render(self, latents: Tensor, generator: torch.Generator) -> Tensor:
        return self.impose(*self.parts(latents, partial(torch.randn, generator=generator)))

    def as_planes(self, latents: Tensor, planes: Codec) -> Tensor:
        return self.frequencies.planes(latents[:, self.envelope_size :] / self.weight)

    def grain(self, first: int, end: int) -> Tensor:
        """The spread, in a latent's units, that rendering gives to these coefficients where it lacks them."""
        return self.weight * _GRAIN * torch.arange(first, end) ** -0.5

    def parts(self, latents: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Planes with the latents' coefficients and a grain for `impose` to shape, and their envelopes."""
        envelopes, coefficients = latents.tensor_split([self.envelope_size], dim=1)
        spread = self.grain(coefficients.shape[1], len(self.frequencies.order))
        grain = (spread * noise(len(latents), len(spread))).to(latents)
        planes = self.frequencies.planes(torch.cat([coefficients, grain], dim=1) / self.weight)
        return planes, (envelopes @ self.basis).unflatten(1, (-1, CELLS, CELLS))

    def impose(self, planes: Tensor, envelopes: Tensor, rounds: int = ROUNDS) -> Tensor:
        """Planes near these that have the `envelopes`, and pixels within their range."""
        to_opponent = self.opponent @ self.planes.colours.T
        planes = mix_channels(to_opponent, planes)
        for _ in range(rounds):
            pixels = mix_channels(self.opponent.T, planes).clamp(-1, 1)
            planes = self.envelopes.impose(mix_channels(self.opponent, pixels), envelopes)
        return mix_channels(to_opponent.T, planes)

    @cached_property
    def _kinds_and_rings(self) -> tuple[Tensor, Tensor]:
        """For each entry of the envelopes, its row and column among the usual spreads."""
        band = torch.arange(self.envelopes.bands)
        cell = torch.arange(CELLS).float()
        kinds = torch.where(band < SCALES * ANGLES, 2 * (band >= ANGLES) + (band % ANGLES > 0), 4 + band % 2)
        rings = (2 * torch.log2(torch.hypot(cell[:, None], cell) + 1)).long().flatten()
        return kinds.repeat_interleave(CELLS**2), rings.unique(return_inverse=True)[1].repeat(len(band))

    @property
    def groups(self) -> Tensor:
        (kinds, rings) = self._kinds_and_rings
        kept = slice(self.coefficients)
        kinds = torch.cat([kinds, len(_ENVELOPE_SPREADS) + self.frequencies.channel[kept]])
        rings = torch.cat([rings, self.frequencies.ring[kept]])
        return (kinds * (rings.max() + 1) + rings).unique(return_inverse=True)[1]

    @property
    def spread(self) -> Tensor:
        ring, channel = (
            one[: self.coefficients] for one in (self.frequencies.ring, self.frequencies.channel)
        )
        by_channel = torch.tensor(_CHANNEL_SPREADS)[channel] if self.planes.bound > 1 else 1
        falling = _MEAN_BRIGHTNESS_SPREAD * _FALL_PER_RING**ring * by_channel
        return torch.cat([torch.tensor(_ENVELOPE_SPREADS)[self._kinds_and_rings], falling])


def descriptions_of(job: Job) -> Descriptions:
    return Descriptions(planes_of(job), job.prior.dimensions)
