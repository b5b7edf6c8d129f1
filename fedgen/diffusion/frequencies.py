"""The orthonormal discrete cosine transform (DCT), and latents as lists of coefficients."""

import math

import torch
from torch import Tensor

_BANDS_PER_OCTAVE = 2
# Colour varies more smoothly than brightness, so its coefficients rank like these higher frequencies.
_COLOUR_PENALTY = 2.0


def dct_matrix(size: int) -> Tensor:
    """Row k is the k-th cosine over `size` points."""
    points = torch.arange(size, dtype=torch.float64)
    matrix = torch.cos(math.pi / size * points[:, None] * (points + 0.5)) * math.sqrt(2 / size)
    matrix[0] /= math.sqrt(2)
    return matrix.float()


class Frequencies:
    """Turns latents (N×C×H×W) into coefficients (N×D), lowest frequency first, and back.

    `bands` (D) numbers the groups of coefficients that share a channel and about one frequency.
    """

    def __init__(self, shape: tuple[int, int, int]) -> None:
        channels, height, width = self.shape = shape
        self._rows, self._columns = dct_matrix(height), dct_matrix(width)
        channel, row, column = (
            grid.flatten() for grid in torch.meshgrid(*map(torch.arange, shape), indexing="ij")
        )
        radius = torch.hypot(row.double(), column.double())
        rank = (radius + 1) * torch.where(channel > 0, _COLOUR_PENALTY, 1.0)
        self._order = rank.argsort(stable=True)
        self._inverse = self._order.argsort()
        ring = (_BANDS_PER_OCTAVE * torch.log2(radius + 1) + 1e-6).long()
        self.bands = (ring * channels + channel)[self._order].unique(return_inverse=True)[1]

    def coefficients(self, latents: Tensor) -> Tensor:
        rows, columns = self._rows.to(latents), self._columns.to(latents)
        return (rows @ latents @ columns.T).flatten(1)[:, self._order]

    def latents(self, coefficients: Tensor) -> Tensor:
        rows, columns = self._rows.to(coefficients), self._columns.to(coefficients)
        return rows.T @ coefficients[:, self._inverse].unflatten(1, self.shape) @ columns
