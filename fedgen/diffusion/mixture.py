"""A Gaussian mixture over one class's coefficients, with its ideal denoiser."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Mixture:
    """K components over the first d of D coefficients; the others are independent, and alike in all K.

    `weights` is K, `means` K×d, `covariances` K×d×d, and `tail_mean` and `tail_variance` are D − d.
    """

    weights: Tensor
    means: Tensor
    covariances: Tensor
    tail_mean: Tensor
    tail_variance: Tensor

    def to(self, device: torch.device) -> "Mixture":
        parts = (self.weights, self.means, self.covariances, self.tail_mean, self.tail_variance)
        return Mixture(*(part.to(device, torch.float32) for part in parts))

    @cached_property
    def _axes(self) -> tuple[Tensor, Tensor]:
        """Each component's variances (K×d) along its principal directions (the columns of K×d×d)."""
        variances, directions = torch.linalg.eigh(self.covariances.double())
        return variances.clamp(min=0).to(self.means), directions.to(self.means)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """count×D coefficients."""
        variances, directions = self._axes
        dimensions = self.means.shape[1]
        component = torch.multinomial(self.weights.cpu(), count, replacement=True, generator=generator)
        draws = torch.randn(count, dimensions + len(self.tail_mean), generator=generator).to(self.means)
        for index, mean in enumerate(self.means):
            chosen = component == index
            head = draws[chosen, :dimensions] * variances[index].sqrt()
            draws[chosen, :dimensions] = mean + head @ directions[index].T
        draws[:, dimensions:] = self.tail_mean + draws[:, dimensions:] * self.tail_variance.sqrt()
        return draws

    def denoise(self, noisy: Tensor, sigma: Tensor) -> Tensor:
        """The expected clean coefficients, given `noisy` (N×D) = clean + `sigma` (N) × standard noise."""
        variances, directions = self._axes
        head, tail = noisy.tensor_split([self.means.shape[1]], dim=1)
        noise = sigma[:, None] ** 2
        along = (head - self.means[:, None]) @ directions  # K×N×d
        spread = variances[:, None] + noise
        fit = self.weights.log()[:, None] - (along**2 / spread + spread.log()).sum(2) / 2
        estimates = self.means[:, None] + (along * variances[:, None] / spread) @ directions.mT
        head = (fit.softmax(0)[:, :, None] * estimates).sum(0)
        tail = self.tail_mean + (tail - self.tail_mean) * self.tail_variance / (self.tail_variance + noise)
        return torch.cat([head, tail], dim=1)

    def tensors(self) -> dict[str, Tensor]:
        """For storage: covariances as their upper triangles."""
        rows, columns = torch.triu_indices(*self.covariances.shape[1:])
        return {
            "weights": self.weights,
            "means": self.means,
            "covariances": self.covariances[:, rows, columns],
            "tail_mean": self.tail_mean,
            "tail_variance": self.tail_variance,
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Mixture":
        components, dimensions = tensors["means"].shape
        rows, columns = torch.triu_indices(dimensions, dimensions)
        covariances = torch.empty(components, dimensions, dimensions)
        covariances[:, rows, columns] = covariances[:, columns, rows] = tensors["covariances"]
        return cls(
            tensors["weights"].clamp(min=1e-9),
            tensors["means"],
            covariances,
            tensors["tail_mean"],
            tensors["tail_variance"].clamp(min=0),
        )


def stored_shapes(components: int, dimensions: int, coefficients: int) -> dict[str, tuple[int, ...]]:
    """The shapes of `Mixture.tensors`."""
    return {
        "weights": (components,),
        "means": (components, dimensions),
        "covariances": (components, math.comb(dimensions + 1, 2)),
        "tail_mean": (coefficients - dimensions,),
        "tail_variance": (coefficients - dimensions,),
    }
