"""Features from a model's middle layers, which hold the texture that its own summary has lost."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def usual_layers(depth: int) -> tuple[int, ...]:
    """Those at a half and at three quarters of the depth, counted from 1."""
    return tuple(sorted({depth // 2, 3 * depth // 4} - {0}))


def centre(states: Tensor, patches: int) -> Tensor:
    """N×D: the mean of the layer-normed positions in the middle half of each side.

    `states` are a square map, with its channels first or last, or N×T×D tokens. Of those the last form a
    square, of at most so many `patches` along a side; class tokens and registers come before them.
    """
    if states.ndim == 3:
        side = min(math.isqrt(int(states.shape[1])), patches)
        states = states[:, -(side**2) :].reshape(-1, side, side, int(states.shape[2]))
    elif int(states.shape[2]) == int(states.shape[3]):
        states = states.permute(0, 2, 3, 1)
    side = int(states.shape[1])
    middle = slice(side // 4, side - side // 4)
    return functional.layer_norm(states[:, middle, middle].float(), [int(states.shape[3])]).mean((1, 2))


def folding(given: int, wanted: int) -> Tensor:
    """given×wanted: sums entries in groups, or repeats them, with alternating signs.

    That keeps distances on average, but for a common factor.
    """
    places = torch.arange(max(given, wanted))
    signs = 1.0 - 2 * (places // min(given, wanted) % 2)
    return torch.zeros(given, wanted).index_put((places % given, places % wanted), signs)


def combined(summary: Tensor, centres: Sequence[Tensor]) -> Tensor:
    """Parts of one width are added, since side by side they would cost more noise.

    The summary has half of the squared length, and the `centres` share the other half.
    """
    if not centres:
        return summary
    return math.sqrt(len(centres)) * functional.normalize(summary) + sum(map(functional.normalize, centres))
