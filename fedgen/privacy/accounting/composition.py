"""From events to ε, for adding or removing one record.

`distributions` is imported on first use: dp_accounting takes a second, and some commands account for nothing.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import scipy

from fedgen.config.privacy import Accountant
from fedgen.errors import PrivacyError
from fedgen.privacy.accounting import renyi
from fedgen.privacy.accounting.events import Event, Gaussian, Sgd

LEAST_NOISE = 0.05


def gaussian_mu(epsilon: float, delta: float, accountant: Accountant = "pld") -> float:
    """The largest μ for which a μ-Gaussian mechanism is (ε, δ)-DP."""
    from fedgen.privacy.accounting import distributions

    noise = distributions.gaussian_noise(epsilon, delta)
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
    from fedgen.privacy.accounting import distributions

    return distributions.epsilon(events, delta)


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
        scipy.optimize.brentq(excess, low, high, xtol=1e-3)
    return max(LEAST_NOISE, math.exp(min(log_noise for log_noise, over in known.items() if over <= 0)))
