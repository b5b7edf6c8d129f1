"""Rényi accounting, with the bound of Dong, Chen and Özgür (arXiv 2503.03043) for partitioning.

Orders are whole and start at 2: below that the paper's bound fails.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, logsumexp, xlog1py

from fedgen.privacy.accounting.events import BalancedSgd, Event, Gaussian

Array = NDArray[np.float64]

ORDERS = np.arange(2, 257)
_POWERS = np.arange(ORDERS[-1] + 1)


def epsilon(events: Sequence[Event], delta: float) -> float:
    """The paper's bound is for any k of T steps, which can hide a record better than one in each epoch.

    So the result is never less than the one from the exact divergences of the sampling that is really used.
    """
    return max(to_epsilon(sum(divergences(e, exact) for e in events), delta) for exact in (False, True))


def to_epsilon(total: Array | float, delta: float) -> float:
    return max(0.0, float((total + np.log1p(-1 / ORDERS) - np.log(delta * ORDERS) / (ORDERS - 1)).min()))


def divergences(event: Event, exact: bool) -> Array:
    """One for each order."""
    if isinstance(event, Gaussian):
        return ORDERS * event.mu_squared / 2
    mu_squared = event.noise_multiplier**-2
    if isinstance(event, BalancedSgd):
        if exact:
            return event.participations * exact_divergences(event.epoch, mu_squared)
        return paper_bound(event.steps, event.participations, mu_squared)
    own = (1 - event.shared) * mu_squared
    parts = event.submodels
    step = exact_divergences(parts, own) if exact else paper_bound(parts, 1, own)
    return event.steps * _subsampled(step + ORDERS * event.shared * mu_squared / 2, event.sample_rate)


def paper_bound(total: int, chosen: int, mu_squared: float) -> Array:
    """For a record that joins `chosen` of `total` Gaussian releases: the larger of the two directions."""
    overlap = np.arange(max(0, 2 * chosen - total), chosen + 1)
    chances = _log_choose(chosen, overlap) + _log_choose(total - chosen, chosen - overlap)
    chances -= logsumexp(chances)
    forward = np.array([logsumexp(chances + order * overlap * mu_squared / 2) for order in ORDERS])
    x = chosen * (total - chosen) * mu_squared / total**2
    inner = (ORDERS - 1) * x - np.log1p(-(ORDERS - 1) * math.expm1(-x))
    reverse = ORDERS * chosen**2 * mu_squared / (2 * total) + total * inner / (2 * (ORDERS - 1))
    return np.maximum(forward, reverse)


def exact_divergences(total: int, mu_squared: float) -> Array:
    """For one of `total`, from the power series whose coefficients are the likelihood ratio's moments."""
    single = _POWERS * (_POWERS - 1) * mu_squared / 2 - gammaln(_POWERS + 1)
    series = single
    for digit in bin(total)[3:]:
        series = _times(series, series)
        series = _times(series, single) if digit == "1" else series
    return (series + gammaln(_POWERS + 1) - _POWERS * math.log(total))[2:] / (ORDERS - 1)


def _times(first: Array, second: Array) -> Array:
    """The product of two series, all by the logarithms of their coefficients."""
    rest = _POWERS[:, None] - _POWERS
    return logsumexp(np.where(rest >= 0, first + second[rest], -np.inf), axis=1)


def _subsampled(step: Array, rate: float) -> Array:
    moments = np.append([0, 0], (ORDERS - 1) * step)
    rest = ORDERS[:, None] - _POWERS
    chances = _log_choose(ORDERS[:, None], _POWERS) + xlog1py(rest.clip(0), -rate) + _POWERS * math.log(rate)
    return logsumexp(np.where(rest >= 0, chances + moments, -np.inf), axis=1) / (ORDERS - 1)


def _log_choose(total: int | NDArray[np.int64], chosen: NDArray[np.int64]) -> Array:
    return gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1)
