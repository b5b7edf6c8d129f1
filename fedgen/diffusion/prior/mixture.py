"""A Gaussian mixture over one class's latents."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_VARIANCE = 1e-6


@dataclass(frozen=True, eq=False)
class Mixture:
    """`weights` is K, `means` K×d, and each of the `factors` (K×d×·) times its transpose is a covariance.

    Any factor gives a valid covariance, so whatever a site sends can be sampled.
    """

    weights: Tensor
    means: Tensor
    factors: Tensor

    def to(self, device: torch.device) -> "Mixture":
        return Mixture(*(part.to(device, torch.float32) for part in (self.weights, self.means, self.factors)))

    @property
    def mean(self) -> Tensor:
        return self.weights @ self.means / self.weights.sum()

    def covariance(self) -> Tensor:
        offsets = self.means - self.mean
        shares = self.weights / self.weights.sum()
        return (offsets.T * shares) @ offsets + (
            shares[:, None, None] * (self.factors @ self.factors.mT)
        ).sum(0)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """count×d."""
        return self.draws(_one_of(self.weights.expand(count, -1), generator), generator)

    def draws(self, components: Tensor, generator: torch.Generator) -> Tensor:
        """A row from each of these `components` (N). A component's several rows have exactly its mean."""
        rows = self.means[components]
        for index, factor in enumerate(self.factors):
            count = int((own := components == index).sum())
            draws = torch.randn(count, factor.shape[1], generator=generator).to(rows)
            if count > 1:
                draws = (draws - draws.mean(0)) * math.sqrt(count / (count - 1))
            rows[own] += draws @ factor.T
        return rows

    @cached_property
    def spectra(self) -> tuple[Tensor, Tensor]:
        """Each component's variances (K×d) and their directions (the columns of K×d×d)."""
        variances, directions = torch.linalg.eigh(self.factors.double() @ self.factors.double().mT)
        return variances.clamp(min=_LEAST_VARIANCE).float(), directions.float()

    def components(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """For each row of `x`, a draw of the component that it came from."""
        return _one_of(self._given(x, x.new_zeros(len(x)))[0], generator)

    def posterior(self, x: Tensor, sigma: Tensor, generator: torch.Generator | None) -> Tensor:
        """A draw of the rows behind `x` (N×d) at the noise levels `sigma` (N), or else their mean."""
        (chances, offsets) = self._given(x, sigma)
        (variances, directions) = self.spectra
        kept = variances[:, None] / (variances[:, None] + sigma[:, None] ** 2)
        offsets = offsets * kept
        if generator is not None:
            chances = functional.one_hot(_one_of(chances, generator), len(variances)).to(x)
            offsets += kept.sqrt() * sigma[:, None] * torch.randn(x.shape, generator=generator).to(x)
        return chances @ self.means + (chances.T[:, :, None] * offsets @ directions.mT).sum(0)

    def _given(self, x: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """Each component's chance (N×K), and `x` along its directions (K×N×d)."""
        variances, directions = self.spectra
        offsets = (x - self.means[:, None]) @ directions
        total = variances[:, None] + sigma[:, None] ** 2
        return (self.weights.log() - (offsets**2 / total + total.log()).sum(2).T / 2).softmax(1), offsets

    def tensors(self) -> dict[str, Tensor]:
        """For storage: Cholesky factors as their lower triangles."""
        rows, columns = torch.tril_indices(*self.factors.shape[1:])
        return {"weights": self.weights, "means": self.means, "factors": self.factors[:, rows, columns]}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Mixture":
        components, dimensions = tensors["means"].shape
        factors = torch.zeros(components, dimensions, dimensions)
        factors[:, *torch.tril_indices(dimensions, dimensions)] = tensors["factors"]
        return cls(tensors["weights"].clamp(min=1e-9), tensors["means"], factors)


def factor(covariance: Tensor) -> Tensor:
    ridge = 1e-6 * covariance.diagonal().mean() + 1e-12
    return torch.linalg.cholesky(covariance + ridge * torch.eye(len(covariance)))


def _one_of(chances: Tensor, generator: torch.Generator) -> Tensor:
    """A column for each row."""
    safe = chances.cpu().nan_to_num().clamp(min=1e-30)
    return torch.multinomial(safe, 1, generator=generator)[:, 0].to(chances.device)


def stored_shapes(components: int, dimensions: int) -> dict[str, tuple[int, ...]]:
    """The shapes of `Mixture.tensors`."""
    return {
        "weights": (components,),
        "means": (components, dimensions),
        "factors": (components, math.comb(dimensions + 1, 2)),
    }
