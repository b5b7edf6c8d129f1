"""The orthonormal discrete cosine transform (DCT), and planes as lists of coefficients."""

import math

import torch
from torch import Tensor, nn

_RINGS_PER_OCTAVE = 2
# Colour varies more smoothly than brightness, so its coefficients rank like these higher frequencies.
_COLOUR_PENALTY = 2.0


def dct_matrix(size: int) -> Tensor:
    """Row k is the k-th cosine over `size` points."""
    points = torch.arange(size, dtype=torch.float64)
    matrix = torch.cos(math.pi / size * points[:, None] * (points + 0.5)) * math.sqrt(2 / size)
    matrix[0] /= math.sqrt(2)
    return matrix.float()


class Frequencies(nn.Module):
    """Turns planes (N×C×H×W) into coefficients (N×D), lowest frequency first, and back."""

    rows: Tensor
    columns: Tensor
    order: Tensor

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.shape = shape
        channel, row, column = (
            grid.flatten() for grid in torch.meshgrid(*map(torch.arange, shape), indexing="ij")
        )
        radius = torch.hypot(row.double(), column.double())
        rank = (radius + 1) * torch.where(channel > 0, _COLOUR_PENALTY, 1.0)
        order = rank.argsort(stable=True)
        # Of each coefficient: its channel, and the number of its ring of frequencies.
        self.channel = channel[order]
        self.ring = (_RINGS_PER_OCTAVE * torch.log2(radius[order] + 1) + 1e-6).long()
        self.register_buffer("rows", dct_matrix(shape[1]), persistent=False)
        self.register_buffer("columns", dct_matrix(shape[2]), persistent=False)
        self.register_buffer("order", order, persistent=False)

    def coefficients(self, planes: Tensor, count: int | None = None) -> Tensor:
        return (self.rows @ planes @ self.columns.T).flatten(1)[:, self.order[:count]]

    def planes(self, coefficients: Tensor) -> Tensor:
        """Where the coefficients stop short, the others are zero."""
        spectra = coefficients.new_zeros(len(coefficients), len(self.order))
        spectra[:, self.order[: coefficients.shape[1]]] = coefficients
        return self.rows.T @ spectra.unflatten(1, self.shape) @ self.columns
