"""One parameter's gradient for each of B records, in the form that is cheapest to measure and to sum."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

# A norm from Gram matrices is a sum of terms of both signs, and rounding could hide a large gradient in it.
# So its square is never taken as less than this share of the most that those terms allow.
_CANCELLATION = 1e-4
# Stands in for a square that is too small for float32, and whose partner may be huge.
_UNDERFLOW = 1e-30


class Piece(Protocol):
    def squared_norms(self) -> Tensor:
        """B values."""

    def weighted_sum(self, factors: Tensor) -> Tensor:
        """In the parameter's shape. A record whose factor is 0 adds nothing, even if it is not finite."""

    def whole(self) -> Tensor:
        """B × the parameter's shape."""


def masked(factors: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The `tensors` (B×..., or K rows for each record) with zeros for the records whose factor is 0."""
    if bool(factors.all()):
        return tensors
    return tuple(values.masked_fill(per_row(factors, values) == 0, 0) for values in tensors)


def per_row(factors: Tensor, values: Tensor) -> Tensor:
    rows = factors if len(values) == len(factors) else factors.repeat_interleave(len(values) // len(factors))
    return rows.to(values.dtype).view(-1, *[1] * (values.ndim - 1))


@dataclass(frozen=True)
class Whole:
    """Every record's gradient, written out in slabs (S×B×D).

    `arrange` takes S×...×D to ... × the parameter's shape.
    """

    slabs: Tensor
    arrange: Callable[[Tensor], Tensor]
    squares: Tensor | None = None

    @classmethod
    def of(cls, gradients: Tensor) -> "Whole":
        shape = gradients.shape[1:]
        return cls(
            gradients.reshape(1, len(gradients), -1), lambda flat: flat.reshape(*flat.shape[1:-1], *shape)
        )

    def squared_norms(self) -> Tensor:
        if self.squares is not None:
            return self.squares
        return torch.linalg.vector_norm(self.slabs, dim=2).square().sum(0)

    def measured(self) -> "Whole":
        """With the norms taken now, while the gradients are still in the cache."""
        return replace(self, squares=self.squared_norms())

    def weighted_sum(self, factors: Tensor) -> Tensor:
        slabs = self.slabs if bool(factors.all()) else self.slabs.masked_fill(factors[:, None] == 0, 0)
        return self.arrange((factors.to(slabs.dtype).expand(len(slabs), 1, -1) @ slabs)[:, 0])

    def whole(self) -> Tensor:
        return self.arrange(self.slabs)


@dataclass(frozen=True)
class Outer:
    """A linear layer's gradients, never written out: `inputs` is B×P×d and `grads` B×P×p."""

    inputs: Tensor
    grads: Tensor

    def squared_norms(self) -> Tensor:
        if self.inputs.shape[1] == 1:
            # `vector_norm` would lose the small entries of a long row.
            squares = [values.square().sum((1, 2)) for values in (self.inputs, self.grads)]
            return torch.stack(squares).double().add_(_UNDERFLOW).prod(0)
        return gram_norms(self.inputs @ self.inputs.mT, self.grads @ self.grads.mT)

    def weighted_sum(self, factors: Tensor) -> Tensor:
        grads, inputs = masked(factors, self.grads, self.inputs)
        return (grads * per_row(factors, grads)).flatten(0, 1).T @ inputs.flatten(0, 1)

    def whole(self) -> Tensor:
        return self.grads.mT @ self.inputs


def gram_norms(inputs: Tensor, grads: Tensor) -> Tensor:
    """‖Σ gₚaₚᵀ‖² (B) over P positions, from the Gram matrices (B×P×P) of the inputs a and the gradients g."""
    lengths = [(gram.diagonal(dim1=1, dim2=2).double() + _UNDERFLOW).sqrt() for gram in (inputs, grads)]
    most = (lengths[0] * lengths[1]).sum(1).square()
    return torch.maximum((inputs * grads).sum((1, 2)).double().abs(), _CANCELLATION * most)


def prefers_gram(positions: int, weights: int) -> bool:
    return 2 * positions**2 < weights
