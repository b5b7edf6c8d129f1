"""RAPID's contrastive extractor: from an estimate of a clean latent to a key of unit length."""

import torch
from torch import Tensor, nn
from torch.nn import functional

KEY_SIZE = 64
_GRID = 8
_WIDTH = 256
_TEMPERATURE = 0.5


class Extractor(nn.Sequential):
    def __init__(self, shape: tuple[int, int, int]) -> None:
        channels, height, width = shape[0], min(_GRID, shape[1]), min(_GRID, shape[2])
        super().__init__(
            *(nn.AdaptiveAvgPool2d((height, width)), nn.Flatten()),
            *(nn.Linear(channels * height * width, _WIDTH), nn.SiLU()),
            *(nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, KEY_SIZE)),
        )

    def forward(self, estimates: Tensor) -> Tensor:
        return functional.normalize(super().forward(estimates))


def contrastive_loss(first: Tensor, second: Tensor) -> Tensor:
    """SimCLR's, for the keys (N×D) of two views of the same N images."""
    keys = torch.cat([first, second])
    likeness = (keys @ keys.T / _TEMPERATURE).fill_diagonal_(-torch.inf)
    return functional.cross_entropy(likeness, torch.arange(len(keys), device=keys.device).roll(len(first)))
