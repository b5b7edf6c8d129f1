"""The default accountant: privacy-loss distributions (PLDs), composed by dp_accounting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from dp_accounting import gaussian_mechanism
from dp_accounting.pld import privacy_loss_distribution as pld

from fedgen.privacy.accounting import allocation
from fedgen.privacy.accounting.events import BalancedSgd, Event, Gaussian, Sgd

# Losses are rounded pessimistically, so a coarser grid can only overstate ε.
_GRID_PER_SPREAD = 0.1
_MOST_GRID_POINTS = 20_000


def gaussian_noise(epsilon: float, delta: float) -> float:
    """The least noise multiplier with which one Gaussian release is (ε, δ)-DP."""
    return float(gaussian_mechanism.get_sigma_gaussian(epsilon, delta))


def epsilon(events: Sequence[Event], delta: float) -> float:
    mu = math.sqrt(sum(event.mu_squared for event in events if isinstance(event, Gaussian)))
    trainings = [_repeated(event) for event in events if not isinstance(event, Gaussian)]
    if not trainings:
        return float(gaussian_mechanism.get_epsilon_gaussian(1 / mu, delta)) if mu else 0.0

    # Fine beside one repetition's spread, unless that takes too many points.
    finest = min(0.01, *(_GRID_PER_SPREAD * training.spread for training in trainings))
    grid = max(finest, max(mu * (mu + 20), *(training.span for training in trainings)) / _MOST_GRID_POINTS)
    total = _gaussian(mu, grid)
    for training in trainings:
        total = total.compose(training.on_grid(grid).self_compose(training.times))
    return float(total.get_epsilon_for_delta(delta))


@lru_cache(maxsize=8)
def _gaussian(mu: float, grid: float) -> pld.PrivacyLossDistribution:
    """It is the same at each noise that a calibration tries, unless the grid changes."""
    if not mu:
        return pld.identity(grid)
    return pld.from_gaussian_mechanism(1 / mu, value_discretization_interval=grid)


@dataclass(frozen=True)
class _Repeated:
    """A step or an epoch, with roughly the `spread` and the `span` of its privacy loss."""

    on_grid: Callable[[float], pld.PrivacyLossDistribution]
    times: int
    spread: float
    span: float


def _repeated(event: Sgd) -> _Repeated:
    mu = 1 / event.noise_multiplier
    if isinstance(event, BalancedSgd):
        times = event.participations
        rate = 1.0
        parts = event.epoch
        shared = 0.0
    else:
        times = event.steps
        rate = event.sample_rate
        parts = event.submodels
        shared = event.shared
    if parts > 1 and mu < allocation.LARGEST_MU:
        # The parts of a step are composed first and subsampled together. The other order would understate ε.
        ratio = allocation.one_of(parts, mu, shared).subsampled(rate)
        lowest, highest = ratio.span()
        return _Repeated(ratio.distribution, times, rate * mu / math.sqrt(parts), highest - lowest)

    def on_grid(grid: float) -> pld.PrivacyLossDistribution:
        return pld.from_gaussian_mechanism(1 / mu, sampling_prob=rate, value_discretization_interval=grid)

    unsampled = mu * (mu / 2 + 10)
    span = unsampled if unsampled > 500 else math.log1p(rate * math.expm1(unsampled))
    return _Repeated(on_grid, times, rate * mu, span)
