"""The linear codec, whose latents are small images."""

import math
from typing import Self

import torch
from torch import Tensor

from fedgen.codecs.base import Codec
from fedgen.codecs.frequencies import dct_matrix
from fedgen.config.codec import CodecMethod
from fedgen.config.settings import Job


def opponent_colours(channels: int) -> Tensor:
    """Brightness, red against blue, and green against both: orthonormal, and hardly correlated in photos."""
    rows = [[1.0, 1, 1], [1, 0, -1], [-1, 2, -1]] if channels == 3 else [[1.0]]
    return torch.nn.functional.normalize(torch.tensor(rows))


def mix_channels(matrix: Tensor, planes: Tensor) -> Tensor:
    """Apply a C×C `matrix` to each pixel of N×C×H×W."""
    return (matrix @ planes.flatten(2)).view(planes.shape)


class Planes(Codec):
    """A linear map on pixels in [−1, 1], with one matrix (latent × image) for each axis.

    For `pixels` and `rgb` it changes nothing. Otherwise it keeps the frequencies that fit a side of at most
    `codec.size`. A latent's values lie within about ± `bound`.
    """

    shape: tuple[int, int, int]
    colours: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(self, settings: CodecMethod, size: tuple[int, int], channels: int) -> None:
        plain = settings.kind in ("pixels", "rgb")
        shrink = min(1.0, settings.size / max(size))
        height, width = size if plain else (max(4, round(side * shrink)) for side in size)
        kind = "pixels" if plain else settings.kind
        super().__init__(size, channels, (channels, height, width), f"{kind} {height}x{width}")
        self.bound = 1.0 if plain else math.sqrt(channels)
        # Keeps a flat image's value when it shrinks.
        self._gain = math.sqrt(height * width / math.prod(size))
        colours = torch.eye(channels) if plain else opponent_colours(channels)
        self.register_buffer("colours", colours, persistent=False)
        self.register_buffer("rows", low_pass(size[0], height), persistent=False)
        self.register_buffer("columns", low_pass(size[1], width), persistent=False)

    @classmethod
    def of(cls, settings: CodecMethod, size: tuple[int, int], channels: int, coefficients: int) -> Self:
        return cls(settings, size, channels)

    def forward(self, pixels: Tensor) -> Tensor:
        return mix_channels(self.colours, self.rows @ (2 * pixels - 1) @ self.columns.T) * self._gain

    def pixels(self, latents: Tensor) -> Tensor:
        return (self.rows.T @ mix_channels(self.colours.T, latents) @ self.columns / self._gain + 1) / 2

    def as_planes(self, latents: Tensor, planes: Codec) -> Tensor:
        return self.within_range(latents)

    def within_range(self, latents: Tensor) -> Tensor:
        """With each pixel's red, green and blue in [−1, 1]."""
        return mix_channels(self.colours, mix_channels(self.colours.T, latents).clamp(-1, 1))


def planes_of(job: Job) -> Planes:
    return Planes(job.codec, job.size, job.channels)


def low_pass(side: int, kept: int) -> Tensor:
    """kept×side: resamples one axis by its lowest frequencies."""
    return torch.eye(side) if kept == side else dct_matrix(kept)[:side].T @ dct_matrix(side)[:kept]
