"""Distances between sets of points, such as feature vectors N×D."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgen.data.spool import Array

NEIGHBOURS = 5
_VALUES_AT_ONCE = 2**22


def frechet_distance(one: NDArray[np.float64], two: NDArray[np.float64]) -> float:
    """‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½), with the sets' means and sample covariances.

    With Σ = RᵀR, the trace of the root is the sum of the singular values of R₁R₂ᵀ. That needs no matrix
    square root, and so stays exact when there are fewer samples than dimensions.
    """
    left, right = (np.linalg.qr(x - x.mean(0), mode="r") / np.sqrt(len(x) - 1) for x in (one, two))
    shared = np.linalg.svd(left @ right.T, compute_uv=False).sum()
    apart = np.square(one.mean(0) - two.mean(0)).sum()
    return max(0.0, float(apart + np.square(left).sum() + np.square(right).sum() - 2 * shared))


def coverage(real: NDArray[np.float64], synthetic: NDArray[np.float64], k: int = NEIGHBOURS) -> float:
    """The share of real points with a synthetic one nearer than their k-th real neighbour (Naeem et al.)."""
    centre = torch.tensor(real.mean(0))
    # The nearest real point, at index 0, is the point itself.
    radii = nearest(real, real, k + 1, centre)[:, k]
    return int((nearest(real, synthetic, 1, centre)[:, 0] < radii).sum()) / len(real)


def nearest(points: NDArray, among: Array, count: int, centre: Tensor | float) -> Tensor:
    """Each point's distances (N×count, rising) to its nearest ones. A `centre` near them limits rounding."""
    size = max(1, min(2048, _VALUES_AT_ONCE // points[0].size))
    parts = []
    for first in range(0, len(points), size):
        rows = torch.tensor(points[first : first + size]).flatten(1) - centre
        best = torch.empty(len(rows), 0)
        for start in range(0, len(among), size):
            distances = torch.cdist(rows, torch.tensor(among[start : start + size]).flatten(1) - centre)
            best = torch.cat([best, distances], dim=1)
            best = best.topk(min(count, best.shape[1]), largest=False).values
        parts.append(best)
    return torch.cat(parts)
