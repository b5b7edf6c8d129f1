"""How much weight the server gives to the numbers of records that sites claim."""

import numpy as np
from numpy.typing import NDArray


def believed(counts: NDArray[np.float64], cap: float) -> NDArray[np.float64]:
    """`counts` (sites×classes), with the largest site scaled to at most `cap` times the next largest."""
    totals = counts.sum(axis=1)
    if np.count_nonzero(totals) < 2:
        return counts
    limit = cap * np.sort(totals)[-2]
    return counts * (limit / np.maximum(totals, limit))[:, None]


def apportion(weights: NDArray[np.float64], total: int) -> NDArray[np.int64]:
    """Whole numbers in proportion to `weights` that add up to `total`, by largest remainders."""
    exact = weights.ravel() * total / weights.sum()
    whole = exact.astype(np.int64)
    whole[np.argsort(whole - exact, kind="stable")[: total - whole.sum()]] += 1
    return whole.reshape(weights.shape)
