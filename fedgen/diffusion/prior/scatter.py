"""Noised covariance matrices, and taking the noise out of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high

import torch
from torch import Tensor

from fedgen.diffusion import moments
from fedgen.privacy.records import Records

# In units of the rows' typical norm. Nearly all rows are clipped, so `_MEAN_SQUARE` restores the scale.
_CLIP = 0.9
_MEAN_SQUARE = 1.05
# Noise hides less in a smaller block, so the leading directions are looked at again by themselves.
_LEADING_BLOCKS = (96, 24)
# Of the mean variance. Classes may differ even where their records seem not to vary.
LEAST_VARIANCE = 0.05


@dataclass(frozen=True, eq=False)
class Scatter:
    """The mean of x·xᵀ (d×d) over `count` centred rows, with this `noise` on each entry off the diagonal.

    Its weight beside others is at most the `ceiling`.
    """

    matrix: Tensor
    noise: float
    count: float
    ceiling: float = math.inf

    @classmethod
    def measure(cls, centred: Records, count: float, radius: float, share: float) -> "Scatter":
        """For rows of this typical norm."""
        clip_norm = _CLIP * radius
        reach, share = moments.sensitivity(centred, count, clip_norm, 2, share)
        noise = reach * centred.noise_multiplier(share) / math.sqrt(2)
        scale = (_MEAN_SQUARE / _CLIP**2 if noise else 1) / count
        return cls(scale * centred.second_moment(clip_norm, share, reach), scale * noise, count)

    @classmethod
    def combined(cls, parts: Sequence["Scatter"]) -> "Scatter":
        """Each part weighs by its precision, which is limited by its noise and by its number of rows."""
        size = len(parts[0].matrix)
        # With the lower of two, a site that claims no spread at all would have all the weight.
        typical = max(1e-9, median_high(float(one.matrix.trace()) for one in parts)) / size
        weights = [min(one.ceiling, 1 / (one.noise**2 + typical**2 / one.count)) for one in parts]
        shares = [(weight / sum(weights), one) for weight, one in zip(weights, parts, strict=True)]
        matrix = torch.zeros(size, size, dtype=torch.float64)
        for share, one in shares:
            matrix.add_(one.matrix, alpha=share)
        noise = math.hypot(*(share * one.noise for share, one in shares))
        is_bounded = any(math.isfinite(one.ceiling) for one in parts)
        return cls(matrix, noise, sum(one.count for one in parts), sum(weights) if is_bounded else math.inf)

    def covariance(self, expected: "Covariance") -> "Covariance":
        """The estimate that falls back to `expected` wherever the noise hides the truth."""
        variances = expected.variances
        directions = expected.directions
        found = directions.T @ self.matrix.double() @ directions
        groups = moments.half_octaves(len(variances))
        level = moments.group_means(variances, groups)
        excess = moments.group_means(found.diagonal(), groups) - level
        trust = excess**2 / (excess**2 + 2 * self.noise**2 / groups.bincount() + 1e-30)
        estimate = torch.diag(variances * (1 + trust * excess / level).clamp(min=0.1)[groups])
        for size in (len(variances), *(size for size in _LEADING_BLOCKS if size < len(variances))):
            estimate[:size, :size] += _above_noise((found - estimate)[:size, :size], self.noise)
        turned = Covariance.of(estimate)
        return Covariance(turned.variances, directions @ turned.directions)

    def along_its_own_directions(self) -> "Covariance":
        """The estimate where no basis is expected (Bun, Bouchaud and Potters, arXiv 1610.08104).

        Noise pushes the eigenvalues apart, so each is drawn back by its neighbours' repulsion.
        """
        values, directions = torch.linalg.eigh(self.matrix.double())
        if self.noise:
            gaps = values[:, None] - values
            repulsion = (gaps / (gaps**2 + 4 * self.noise**2)).sum(1)
            values = (values - 2 * self.noise**2 * repulsion).clamp(min=LEAST_VARIANCE * values.mean())
        return Covariance(values.sort(descending=True).values.clamp(min=1e-9), directions.flip(1))

    def tensors(self) -> dict[str, Tensor]:
        """For storage: the matrix as its lower triangle."""
        lower = self.matrix[*torch.tril_indices(*self.matrix.shape)]
        return {"scatter": lower, "scatter_noise_and_count": torch.tensor([self.noise, self.count])}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Scatter":
        size = math.isqrt(2 * len(tensors["scatter"]))
        matrix = torch.empty(size, size)
        rows, columns = torch.tril_indices(size, size)
        matrix[rows, columns] = matrix[columns, rows] = tensors["scatter"].float()
        noise, count = tensors["scatter_noise_and_count"].tolist()
        return cls(matrix, abs(noise), max(1.0, count))


def stored_shapes(size: int) -> dict[str, tuple[int, ...]]:
    """The shapes of `Scatter.tensors`."""
    return {"scatter": (math.comb(size + 1, 2),), "scatter_noise_and_count": (2,)}


@dataclass(frozen=True, eq=False)
class Covariance:
    """The `variances` (d), largest first, along the columns of `directions` (d×d)."""

    variances: Tensor
    directions: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> "Covariance":
        variances, directions = torch.linalg.eigh(matrix)
        return cls(variances.flip(0).clamp(min=1e-9), directions.flip(1))

    @classmethod
    def diagonal(cls, variances: Tensor) -> "Covariance":
        ordered, order = variances.double().sort(descending=True, stable=True)
        return cls(ordered, torch.eye(len(order), dtype=torch.float64)[:, order])

    def matrix(self) -> Tensor:
        return self.directions * self.variances @ self.directions.T

    def shrunk(self, offset: Tensor, noise: float | Tensor) -> Tensor:
        """The `offset` (d) between two means, less its `noise`. Means differ most where records vary most."""
        groups = moments.half_octaves(len(offset))
        return self.directions @ moments.shrunk(self.directions.T @ offset, noise, groups)


def _above_noise(matrix: Tensor, noise: float) -> Tensor:
    """Estimate a symmetric matrix of low rank from a copy with independent `noise` on each entry.

    The noise alone fills a semicircle of eigenvalues. Those outside it are shrunk, and the others dropped
    (Donoho and Feldman, arXiv 2210.04488).
    """
    values, directions = torch.linalg.eigh(matrix)
    shrunk = values.sign() * (values**2 - 4 * noise**2 * len(matrix)).clamp(min=0).sqrt()
    return directions * shrunk @ directions.T
