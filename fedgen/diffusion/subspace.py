"""A class's leading axes, in which its diffusion runs. Along the others, the mixture is left as it is."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedgen.diffusion.prior.mixture import Mixture

_ITERATIONS = 6


def leading_axes(mixture: Mixture, count: int) -> Tensor:
    """count×d. Along them the mixture is half-way to white, and has a mean variance of 1.

    A site and the server must find the same axes. Eigenvectors would flip or swap with the last digits of the
    covariance, but subspace iteration from a fixed start is smooth in it.
    """
    covariance = mixture.covariance().double()
    steps = torch.arange(1, len(covariance) + 1).to(covariance)
    directions = torch.outer(steps, steps[:count]).sin()
    for _ in range(_ITERATIONS):
        directions, triangle = torch.linalg.qr(covariance @ directions)
        directions = directions * triangle.diagonal().sign()
    variances = (covariance @ directions * directions).sum(0).clamp(min=1e-9)
    return (directions / variances**0.25 / variances.sqrt().mean().sqrt()).T.float()


@dataclass(frozen=True, eq=False)
class Subspace:
    """Coordinates along the `axes` (m×d), about the mean of the `whole` mixture."""

    whole: Mixture
    axes: Tensor

    def to(self, device: torch.device) -> "Subspace":
        return Subspace(self.whole.to(device), self.axes.to(device))

    @cached_property
    def mixture(self) -> Mixture:
        return Mixture(self.whole.weights, self.project(self.whole.means), self.axes @ self.whole.factors)

    def project(self, latents: Tensor) -> Tensor:
        return (latents - self.whole.mean) @ self.axes.T

    def complete(self, coordinates: Tensor, generator: torch.Generator) -> Tensor:
        """Latents that have these `coordinates`, drawn from the whole mixture given those."""
        components = self.mixture.components(coordinates, generator)
        latents = self.whole.draws(components, generator)
        missing = coordinates - self.project(latents)
        for index, slopes in enumerate(self._slopes):
            latents[components == index] += missing[components == index] @ slopes
        return latents

    @cached_property
    def _slopes(self) -> Tensor:
        """K×m×d: each component's regression of a latent on its coordinates."""
        variances, directions = self.mixture.spectra
        return directions / variances[:, None] @ directions.mT @ self.mixture.factors @ self.whole.factors.mT
