"""Muon (Jordan et al., 2024): momentum whose singular values are all brought to about 1.

torch's own takes no convolutions, and works in bfloat16, which most CPUs only emulate.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
# Of the odd polynomial that is applied to the singular values, so many times.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
# The usual size of an entry of Adam's step, so that one learning rate serves both.
_ENTRY = 0.2


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor]) -> None:
        super().__init__(matrices, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            direction = _orthogonal(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
            weight -= group["lr"] * _ENTRY * math.sqrt(max(direction.shape)) * direction.reshape(weight.shape)


def _orthogonal(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    first, third, fifth = _COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-9)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = first * matrix + (third * gram + fifth * gram @ gram) @ matrix
    return matrix
