"""From events to ε, for adding or removing one record, by privacy-loss distributions (PLDs)."""

import math
from collections.abc import Callable, Sequence

from dp_accounting import gaussian_mechanism
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.optimize import brentq

from fedgen.errors import PrivacyError
from fedgen.privacy.events import Event, Gaussian, PoissonSgd

# Losses are rounded pessimistically, so a coarser grid can only overstate ε.
_GRID_PER_STEP_SPREAD = 0.1
_MOST_GRID_POINTS = 20_000


def gaussian_mu(epsilon: float, delta: float) -> float:
    """The largest μ for which a μ-Gaussian mechanism is (ε, δ)-DP."""
    return 1 / float(gaussian_mechanism.get_sigma_gaussian(epsilon, delta))


def epsilon(events: Sequence[Event], delta: float) -> float:
    """An upper bound on the ε of all `events` together."""
    for event in events:
        if not isinstance(event, Gaussian | PoissonSgd):
            raise PrivacyError(f"The accountant does not know the event {event!r}, so it gives no ε for it.")
    mu = math.sqrt(sum(event.mu_squared for event in events if isinstance(event, Gaussian)))
    trainings = [event for event in events if isinstance(event, PoissonSgd)]
    if not trainings:
        return float(gaussian_mechanism.get_epsilon_gaussian(1 / mu, delta)) if mu else 0.0

    grid = _grid(mu, trainings)
    total = pld.identity(grid)
    if mu:
        total = pld.from_gaussian_mechanism(1 / mu, value_discretization_interval=grid)
    for training in trainings:
        step = pld.from_gaussian_mechanism(
            training.noise_multiplier, sampling_prob=training.sample_rate, value_discretization_interval=grid
        )
        total = total.compose(step.self_compose(training.steps))
    return float(total.get_epsilon_for_delta(delta))


def _grid(mu: float, trainings: Sequence[PoissonSgd]) -> float:
    """A spacing of losses fine beside one step's spread, unless that takes too many points."""
    finest = min(training.sample_rate / training.noise_multiplier for training in trainings)
    spans = [mu * (mu + 20), *(_step_span(training) for training in trainings)]
    return max(min(_GRID_PER_STEP_SPREAD * finest, 0.01), max(spans) / _MOST_GRID_POINTS)


def _step_span(training: PoissonSgd) -> float:
    """Roughly the largest loss of one step that the PLD keeps."""
    mu = 1 / training.noise_multiplier
    unsampled = mu * (mu / 2 + 10)
    return unsampled if unsampled > 500 else math.log1p(training.sample_rate * math.expm1(unsampled))


def smallest_noise(spent: Callable[[float], float], target: float, guess: float) -> float:
    """The noise multiplier, to 0.1%, at which the falling function `spent` first stays within `target`."""
    known: dict[float, float] = {}

    def excess(log_noise: float) -> float:
        if log_noise not in known:
            known[log_noise] = min(spent(math.exp(log_noise)), 100 * target) - target
        return known[log_noise]

    low = high = math.log(guess)
    while excess(high) > 0:
        low, high = high, high + 0.4
        if high > math.log(1e9):
            raise PrivacyError(f"No amount of noise reaches ε={target:g}; raise privacy.epsilon or delta.")
    while excess(low) <= 0 and low > math.log(0.05):
        low, high = low - 0.4, low
    if excess(low) > 0:
        brentq(excess, low, high, xtol=1e-3)
    return math.exp(min(log_noise for log_noise, over in known.items() if over <= 0))
