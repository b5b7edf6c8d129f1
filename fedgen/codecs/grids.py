"""The linear codecs `dct` and `pixels`, whose latents are small images."""

import math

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


class Grid(Codec):
    """A linear map on pixels in [−1, 1], with one matrix (latent × image) for each axis.

    `pixels` changes nothing. `dct` keeps the frequencies that fit a grid of at most `codec.size`. A latent's
    values lie within about ± `bound`.
    """

    shape: tuple[int, int, int]
    colours: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(self, settings: CodecMethod, size: tuple[int, int], channels: int) -> None:
        plain, shrink = settings.kind == "pixels", min(1.0, settings.size / max(size))
        height, width = size if plain else (max(4, round(side * shrink)) for side in size)
        super().__init__(size, channels, (channels, height, width), f"{settings.kind} {height}x{width}")
        self.bound = 1.0 if plain else math.sqrt(channels)
        # Keeps a flat image's value when the grid shrinks.
        self._gain = math.sqrt(height * width / math.prod(size))
        colours = torch.eye(channels) if plain else opponent_colours(channels)
        self.register_buffer("colours", colours, persistent=False)
        self.register_buffer("rows", low_pass(size[0], height), persistent=False)
        self.register_buffer("columns", low_pass(size[1], width), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return mix_channels(self.colours, self.rows @ (2 * pixels - 1) @ self.columns.T) * self._gain

    def pixels(self, latents: Tensor) -> Tensor:
        return (self.rows.T @ mix_channels(self.colours.T, latents) @ self.columns / self._gain + 1) / 2

    def on_grid(self, latents: Tensor, grid: Codec) -> Tensor:
        return self.within_range(latents)

    def within_range(self, latents: Tensor) -> Tensor:
        """With each pixel's red, green and blue in [−1, 1]."""
        return mix_channels(self.colours, mix_channels(self.colours.T, latents).clamp(-1, 1))


def grid_of(job: Job) -> Grid:
    return Grid(job.codec, job.size, job.channels)


def low_pass(side: int, kept: int) -> Tensor:
    """kept×side: resamples one axis by its lowest frequencies."""
    return torch.eye(side) if kept == side else dct_matrix(kept)[:side].T @ dct_matrix(side)[:kept]
