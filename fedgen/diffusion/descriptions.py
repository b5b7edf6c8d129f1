"""What the prior models of a latent: its envelopes, then its DCT coefficients, lowest frequency first."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fedgen.diffusion.codecs import Codec, mix_channels, opponent_colours
from fedgen.diffusion.envelopes import ANGLES, CELLS, SCALES, Envelopes, band_count
from fedgen.diffusion.frequencies import Frequencies, dct_matrix

# The norm of the coefficients of an all-white image, in the envelopes' units.
_COEFFICIENTS_WEIGHT = 8.0
_GRAIN = 0.6
_ROUNDS = 5

# Gives standard normal numbers: so many rows of so many.
Noise = Callable[[int, int], Tensor]


def envelope_size(channels: int) -> int:
    return band_count(channels) * CELLS**2


class Descriptions:
    """Turns latents into rows of `envelope_size` + D numbers, and back.

    The rows' entries are nearly uncorrelated. Those in one of the `groups` have about one variance, and
    `weights` brings all into one unit.
    """

    def __init__(self, codec: Codec, device: torch.device | None = None) -> None:
        channels = codec.shape[0]
        self.frequencies = Frequencies(codec.shape)
        self._from_rgb = opponent_colours(channels).to(device)
        self._colours = codec.colours.to(device)
        self._from_latent = self._from_rgb @ codec.colours.T.to(device)
        self.envelopes, self.envelope_size = Envelopes(codec.shape).to(device), envelope_size(channels)
        across_bands = [torch.kron(dct_matrix(SCALES), dct_matrix(ANGLES))] + [dct_matrix(2)] * (channels - 1)
        across_cells = torch.kron(dct_matrix(CELLS), dct_matrix(CELLS))
        self._basis = torch.kron(torch.block_diag(*across_bands), across_cells).to(device)

        band, cell = torch.arange(self.envelopes.bands), torch.arange(CELLS).float()
        kinds = torch.where(band < SCALES * ANGLES, 2 * (band >= ANGLES) + (band % ANGLES > 0), 4 + band % 2)
        rings = (2 * torch.log2(torch.hypot(cell[:, None], cell) + 1)).long().flatten()
        groups = (kinds[:, None] * (rings.max() + 1) + rings).flatten()
        self.groups = torch.cat([groups, groups.max() + 1 + self.frequencies.bands]).unique(
            return_inverse=True
        )[1]
        self.weights = torch.ones(len(self.groups))
        self.weights[self.envelope_size :] = _COEFFICIENTS_WEIGHT / math.sqrt(math.prod(codec.shape))

    def measure(self, latents: Tensor) -> Tensor:
        """The latents' envelopes."""
        return self.envelopes.measure(mix_channels(self._from_latent, latents))

    def describe(self, latents: Tensor) -> Tensor:
        envelopes = self.measure(latents).flatten(1) @ self._basis.T
        return torch.cat([envelopes, self.frequencies.coefficients(latents)], dim=1)

    def parts(self, rows: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """The latents that the rows' coefficients give, and the rows' envelopes.

        Where the rows stop short, `noise` gives the finer coefficients a grain for `impose` to shape.
        """
        envelopes, coefficients = rows.tensor_split([self.envelope_size], dim=1)
        missing = torch.arange(coefficients.shape[1], len(self.frequencies.bands))
        grain = (_GRAIN * missing**-0.5 * noise(len(rows), len(missing))).to(rows)
        latents = self.frequencies.latents(torch.cat([coefficients, grain], dim=1))
        return latents, (envelopes @ self._basis).unflatten(1, (-1, CELLS, CELLS))

    def within_range(self, latents: Tensor) -> Tensor:
        """With each pixel's red, green and blue in [−1, 1]."""
        return mix_channels(self._colours, mix_channels(self._colours.T, latents).clamp(-1, 1))

    def impose(self, latents: Tensor, envelopes: Tensor, rounds: int = _ROUNDS) -> Tensor:
        """Latents near these that have the `envelopes`, and pixels within their range."""
        latents = mix_channels(self._from_latent, latents)
        for _ in range(rounds):
            pixels = mix_channels(self._from_rgb.T, latents).clamp(-1, 1)
            latents = self.envelopes.impose(mix_channels(self._from_rgb, pixels), envelopes)
        return mix_channels(self._from_latent.T, latents)

    def render(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        return self.impose(*self.parts(rows, partial(torch.randn, generator=generator)))
