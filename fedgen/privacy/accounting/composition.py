"""From events to ε, for adding or removing one record, by privacy-loss distributions (PLDs)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from dp_accounting import gaussian_mechanism
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.optimize import brentq

from fedgen.config.privacy import Accountant
from fedgen.errors import PrivacyError
from fedgen.privacy.accounting import allocation, renyi
from fedgen.privacy.accounting.events import BalancedSgd, Event, Gaussian, Sgd

# Losses are rounded pessimistically, so a coarser grid can only overstate ε.
_GRID_PER_SPREAD = 0.1
_MOST_GRID_POINTS = 20_000
LEAST_NOISE = 0.05


def gaussian_mu(epsilon: float, delta: float, accountant: Accountant = "pld") -> float:
    """The largest μ for which a μ-Gaussian mechanism is (ε, δ)-DP."""
    noise = float(gaussian_mechanism.get_sigma_gaussian(epsilon, delta))
    if accountant == "rdp":
        noise = smallest_noise(lambda s: renyi.to_epsilon(renyi.ORDERS / (2 * s**2), delta), epsilon, noise)
    return 1 / noise


def epsilon(events: Sequence[Event], delta: float, accountant: Accountant = "pld") -> float:
    """An upper bound on the ε of all `events` together."""
    for event in events:
        if not isinstance(event, Gaussian | Sgd):
            raise PrivacyError(f"The accountant does not know the event {event!r}, so it gives no ε for it.")
    return _composed(tuple(events), delta, accountant)


def alone(events: Sequence[Event], delta: float, accountant: Accountant) -> list[tuple[Event, float]]:
    """Each event, with the ε that it would cost if nothing else were released."""
    return [(event, epsilon([event], delta, accountant)) for event in events]


@lru_cache(maxsize=1024)
def _composed(events: tuple[Event, ...], delta: float, accountant: Accountant) -> float:
    """Calibrating, stating and reporting a plan all ask for the same events."""
    if accountant == "rdp":
        return renyi.epsilon(events, delta)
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


def smallest_noise(spent: Callable[[float], float], target: float, guess: float) -> float:
    """The noise multiplier, to 0.1%, at which the falling function `spent` first stays within `target`."""
    known: dict[float, float] = {}

    def excess(log_noise: float) -> float:
        if log_noise not in known:
            known[log_noise] = min(spent(math.exp(log_noise)), 100 * target) - target
        return known[log_noise]

    low = high = math.log(max(guess, LEAST_NOISE))
    while excess(high) > 0:
        low = high
        high = high + 0.4
        if high > math.log(1e9):
            raise PrivacyError(
                f"No amount of noise reaches ε={target:g}; raise ε or δ, or use the pld accountant."
            )
    while excess(low) <= 0 and low > math.log(LEAST_NOISE):
        low, high = max(low - 0.4, math.log(LEAST_NOISE)), low
    if excess(low) > 0:
        brentq(excess, low, high, xtol=1e-3)
    return max(LEAST_NOISE, math.exp(min(log_noise for log_noise, over in known.items() if over <= 0)))
