"""One frozen plan fixes a job's sampling, noise and accounting together, from settings alone."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from fedgen.config.settings import PrivacySettings
from fedgen.errors import PrivacyError
from fedgen.privacy import accounting
from fedgen.privacy.events import Event, Gaussian, PoissonSgd

# Keeps rounding in the sum of the shares from passing the target.
_MARGIN = 1 - 1e-9


@dataclass(frozen=True)
class Training:
    """A run of DP-SGD. A noise multiplier of 0 means that privacy is off."""

    name: str
    sample_rate: float
    steps: int
    noise_multiplier: float = 0.0

    def event(self, noise_multiplier: float) -> PoissonSgd:
        return PoissonSgd(
            name=self.name, noise_multiplier=noise_multiplier, sample_rate=self.sample_rate, steps=self.steps
        )


@dataclass(frozen=True)
class Plan:
    """`statistics` gives each name its μ², which is infinite, and `epsilon` None, with privacy off."""

    statistics: tuple[tuple[str, float], ...]
    training: Training | None
    events: tuple[Event, ...]
    epsilon: float | None
    delta: float


@lru_cache(maxsize=64)
def make_plan(
    privacy: PrivacySettings,
    shares: tuple[tuple[str, float], ...],
    training: Training | None = None,
    rounds: int = 1,
) -> Plan:
    """Spend (ε, δ) on named statistics and, with what their `shares` leave, on `training`.

    A share is a part of the μ² that one Gaussian release could have at this (ε, δ). Without training,
    the shares are scaled to use all of it. `training` is one round's; the events cover all `rounds`.
    """
    if len(dict(shares)) < len(shares) or not all(share > 0 for _, share in shares):
        raise PrivacyError("Each entry of a plan needs a name of its own and a positive share.")
    if sum(share for _, share in shares) >= 1 if training else not shares:
        raise PrivacyError("A plan needs something to spend on, and shares that leave its training a part.")
    if math.isinf(privacy.epsilon):
        return Plan(tuple((name, math.inf) for name, _ in shares), training, (), None, privacy.delta)

    whole = _MARGIN * accounting.gaussian_mu(privacy.epsilon, privacy.delta) ** 2
    used = sum(share for _, share in shares)
    statistics = tuple((name, whole * share / (used if training is None else 1)) for name, share in shares)
    events: tuple[Event, ...] = tuple(Gaussian(name=name, mu_squared=amount) for name, amount in statistics)
    if training is not None:
        in_all = replace(training, steps=training.steps * rounds)
        noise = _calibrate(in_all, events, privacy, whole * (1 - used))
        events, training = (*events, in_all.event(noise)), replace(training, noise_multiplier=noise)
    return Plan(statistics, training, events, accounting.epsilon(events, privacy.delta), privacy.delta)


def _calibrate(
    training: Training, others: tuple[Event, ...], privacy: PrivacySettings, mu_squared: float
) -> float:
    # The central-limit estimate μ² = q²T(exp(1/σ²) − 1) only starts the search.
    guess = math.log1p(mu_squared / (training.sample_rate**2 * training.steps)) ** -0.5
    return accounting.smallest_noise(
        lambda noise: accounting.epsilon((*others, training.event(noise)), privacy.delta),
        privacy.epsilon,
        guess,
    )
