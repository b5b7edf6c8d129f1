"""A Gaussian mixture over one class's rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Mixture:
    """`weights` is K, `means` K×d, and `factors` the covariances' Cholesky factors, K×d×d.

    Any factor gives a valid covariance, so whatever a site sends can be sampled.
    """

    weights: Tensor
    means: Tensor
    factors: Tensor

    def to(self, device: torch.device) -> "Mixture":
        return Mixture(*(part.to(device, torch.float32) for part in (self.weights, self.means, self.factors)))

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """count×d."""
        component = torch.multinomial(self.weights.cpu(), count, replacement=True, generator=generator)
        draws = torch.randn(count, self.means.shape[1], generator=generator).to(self.means)
        for index, (mean, factor) in enumerate(zip(self.means, self.factors, strict=True)):
            chosen = component == index
            draws[chosen] = mean + draws[chosen] @ factor.T
        return draws

    def tensors(self) -> dict[str, Tensor]:
        """For storage: the factors as their lower triangles."""
        rows, columns = torch.tril_indices(*self.factors.shape[1:])
        return {"weights": self.weights, "means": self.means, "factors": self.factors[:, rows, columns]}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Mixture":
        components, dimensions = tensors["means"].shape
        factors = torch.zeros(components, dimensions, dimensions)
        factors[:, *torch.tril_indices(dimensions, dimensions)] = tensors["factors"]
        return cls(tensors["weights"].clamp(min=1e-9), tensors["means"], factors)


def stored_shapes(components: int, dimensions: int) -> dict[str, tuple[int, ...]]:
    """The shapes of `Mixture.tensors`."""
    return {
        "weights": (components,),
        "means": (components, dimensions),
        "factors": (components, math.comb(dimensions + 1, 2)),
    }
