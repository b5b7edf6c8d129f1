"""Two comparisons of sets of feature vectors, each N×D."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedgen.errors import FedgenError

NEIGHBOURS = 5
_DISTANCES_AT_ONCE = 2**22


def frechet_distance(first: ArrayLike, second: ArrayLike) -> float:
    """‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½), with the sets' means and sample covariances.

    With Σ = RᵀR, the trace of the root is the sum of the singular values of R₁R₂ᵀ. That needs no matrix
    square root, and so stays exact when there are fewer samples than dimensions.
    """
    one, two = _checked(first, second, least=(2, 2))
    left, right = (np.linalg.qr(x - x.mean(0), mode="r") / np.sqrt(len(x) - 1) for x in (one, two))
    shared = np.linalg.svd(left @ right.T, compute_uv=False).sum()
    apart = np.square(one.mean(0) - two.mean(0)).sum()
    return max(0.0, float(apart + np.square(left).sum() + np.square(right).sum() - 2 * shared))


def coverage(real: ArrayLike, synthetic: ArrayLike, k: int = NEIGHBOURS) -> float:
    """The share of real points with a synthetic one nearer than their k-th real neighbour (Naeem et al.)."""
    points, others = _checked(real, synthetic, least=(k + 1, 1))
    points, others = points - points.mean(0), others - points.mean(0)
    rows, covered = max(1, _DISTANCES_AT_ONCE // max(len(points), len(others))), 0
    for block in np.split(points, range(rows, len(points), rows)):
        # The nearest real point, at index 0, is the point itself.
        radius = np.partition(_squared_distances(block, points), k, axis=1)[:, k]
        covered += int((_squared_distances(block, others).min(axis=1) < radius).sum())
    return covered / len(points)


def _squared_distances(rows: NDArray[np.float64], columns: NDArray[np.float64]) -> NDArray[np.float64]:
    row_norms, column_norms = (np.einsum("ij,ij->i", x, x) for x in (rows, columns))
    return row_norms[:, None] + column_norms - 2 * (rows @ columns.T)


def _checked(
    first: ArrayLike, second: ArrayLike, least: tuple[int, int]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    one, two = np.asarray(first, np.float64), np.asarray(second, np.float64)
    if one.ndim != 2 or one.shape[1:] != two.shape[1:]:
        raise FedgenError(f"The features have shapes {one.shape} and {two.shape}; give N×D and M×D.")
    if len(one) < least[0] or len(two) < least[1]:
        raise FedgenError(
            f"Sets of {len(one)} and {len(two)} are too small to compare; "
            f"give at least {least[0]} and {least[1]} images."
        )
    if not (np.isfinite(one).all() and np.isfinite(two).all()):
        raise FedgenError("The features hold NaN or infinity; use another encoder.")
    return one, two
