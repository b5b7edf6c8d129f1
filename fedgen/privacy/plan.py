"""One frozen plan fixes a job's sampling, noise and accounting together, from settings alone."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from fedgen.config.privacy import Accountant, PrivacySettings
from fedgen.errors import FedgenError, PrivacyError
from fedgen.privacy.accounting import composition
from fedgen.privacy.accounting.events import BalancedSgd, Event, Gaussian, PoissonSgd, Sgd

# Keeps rounding in the sum of the shares from passing the target.
_MARGIN = 1 - 1e-9
# By default, sampling is balanced if whole epochs change the rate by no more than this.
_RATE_TOLERANCE = 0.2
# Two machines' accountants may differ in the last digits.
_ROUNDING = 1e-6
# With either kind of splitting, the undivided weights' part of the squared clip norm.
_SHARED = 0.25


@dataclass(frozen=True)
class Split:
    """Each time that a record is used, it reaches a secret one of `parts` disjoint submodels.

    With `dropout`, the two are a random half of the channels and the other half. The parameters that all
    have in common get the part `shared` of the squared clip norm.
    """

    parts: int
    shared: float
    dropout: bool = False


@dataclass(frozen=True)
class Training:
    """One round of DP-SGD. A strategy gives the first three fields, and `make_plan` fills in the others.

    A noise multiplier of 0 means that privacy is off. With `epochs`, each record joins one secret step of
    every epoch; without, it joins each step independently.
    """

    name: str
    sample_rate: float
    steps: int
    noise_multiplier: float = 0.0
    epochs: int | None = None
    split: Split | None = None

    @property
    def gaussian_worth(self) -> float:
        """The μ² of a Gaussian release that may take this training's place, under the same privacy curve.

        Adding up the t noised sums of an epoch gives a Gaussian release with μ² = 1/(tσ²) in the worst case,
        so that release is a post-processing of the epoch. Poisson sampling has no such counterpart.
        """
        if not (self.epochs and self.noise_multiplier):
            return 0.0
        return self.epochs / (self.steps // self.epochs * self.noise_multiplier**2)

    def event(self, noise_multiplier: float, rounds: int = 1) -> Sgd:
        common = {"name": self.name, "noise_multiplier": noise_multiplier, "steps": self.steps * rounds}
        if self.epochs:
            # Splitting together with balanced sampling is not analysed, so the split gets no credit.
            return BalancedSgd.model_validate(common | {"participations": self.epochs * rounds})
        split = {"submodels": self.split.parts, "shared": self.split.shared} if self.split else {}
        return PoissonSgd.model_validate(common | split | {"sample_rate": self.sample_rate})


@dataclass(frozen=True)
class Plan:
    """`statistics` gives each name its μ², which is infinite, and `epsilon` None, with privacy off.

    `further` has the trainings of other networks than the main one.
    """

    statistics: tuple[tuple[str, float], ...]
    training: Training | None
    events: tuple[Event, ...]
    epsilon: float | None
    delta: float
    further: tuple[Training, ...] = ()

    @property
    def trainings(self) -> dict[str, Training]:
        return {one.name: one for one in (self.training, *self.further) if one}


def is_within(epsilon: float | None, delta: float, privacy: PrivacySettings) -> bool:
    """Whether a plan's guarantee, or the one that a release states, is as strong as the settings ask."""
    spent = math.inf if epsilon is None else epsilon
    return 0 <= spent <= privacy.epsilon * (1 + _ROUNDING) and delta == privacy.delta


def make_plan(
    privacy: PrivacySettings,
    shares: Mapping[str, float] | Iterable[tuple[str, float]],
    training: Training | None = None,
    rounds: int = 1,
    further: tuple[tuple[Training, float], ...] = (),
) -> Plan:
    """Spend (ε, δ) on named statistics and, with what their `shares` leave, on `training`.

    A share is a part of the μ² that one Gaussian release could have at this (ε, δ). Without training,
    the shares are scaled to use all of it. `training` is one round's; the events cover all `rounds`.
    Each `further` training comes with a share of its own, and is not split into submodels.
    """
    pairs = shares.items() if isinstance(shares, Mapping) else shares
    return _calibrated_plan(privacy, tuple(pairs), training, rounds, further)


@lru_cache(maxsize=64)
def _calibrated_plan(
    privacy: PrivacySettings,
    shares: tuple[tuple[str, float], ...],
    training: Training | None,
    rounds: int,
    further: tuple[tuple[Training, float], ...],
) -> Plan:
    if len(dict(shares)) < len(shares) or not all(share > 0 for _, share in shares):
        raise PrivacyError("Each entry of a plan needs a name of its own and a positive share.")
    used = sum(share for _, share in (*shares, *further))
    if used >= 1 if training else further or not shares:
        raise PrivacyError("A plan needs something to spend on, and shares that leave its training a part.")
    if math.isinf(privacy.epsilon):
        unlimited = tuple((name, math.inf) for name, _ in shares)
        return Plan(unlimited, training, (), None, privacy.delta, tuple(one for one, _ in further))

    whole = _MARGIN * composition.gaussian_mu(privacy.epsilon, privacy.delta, privacy.accountant) ** 2
    statistics = tuple((name, whole * share / (used if training is None else 1)) for name, share in shares)
    events: tuple[Event, ...] = tuple(Gaussian(name=name, mu_squared=amount) for name, amount in statistics)

    def calibrated(wanted: Training, beside: tuple[Event, ...]) -> Training:
        event = partial(wanted.event, rounds=rounds)
        noise = calibrate(event, beside, privacy.epsilon, privacy.delta, privacy.accountant)
        return replace(wanted, noise_multiplier=noise)

    unsplit = privacy.model_copy(update={"submodels": 1, "dropout": False})
    others = tuple(
        calibrated(_amplified(one, unsplit), (Gaussian(name="the rest", mu_squared=whole * (1 - share)),))
        for one, share in further
    )
    later = tuple(one.event(one.noise_multiplier, rounds) for one in others)
    if training is not None:
        training = calibrated(_amplified(training, privacy), (*events, *later))
        events = (*events, training.event(training.noise_multiplier, rounds), *later)
    spent = composition.epsilon(events, privacy.delta, privacy.accountant)
    return Plan(statistics, training, events, spent, privacy.delta, others)


def _amplified(training: Training, privacy: PrivacySettings) -> Training:
    """With the settings' sampling and splitting. No epoch reaches from one round into the next."""
    parts = 2 if privacy.dropout else privacy.submodels
    split = Split(parts, _SHARED, privacy.dropout) if parts > 1 else None
    passes = training.sample_rate * training.steps
    epochs = round(passes)
    if privacy.sampling == "balanced" and not epochs:
        raise FedgenError(
            f"privacy.sampling=balanced needs a whole pass over the images in each round, and this job has "
            f"{passes:.2g}; raise the sample rate or the steps, or use privacy.sampling=poisson."
        )
    fits = not split and abs(epochs - passes) <= _RATE_TOLERANCE * passes
    if privacy.sampling == "balanced" or (privacy.sampling == "auto" and fits):
        return Training(training.name, epochs / training.steps, training.steps, epochs=epochs, split=split)
    return Training(training.name, training.sample_rate, training.steps, split=split)


def calibrate(
    training: Callable[[float], Sgd],
    others: tuple[Event, ...],
    epsilon: float,
    delta: float,
    accountant: Accountant,
) -> float:
    """The least noise multiplier with which the `training` and the `others` together are (ε, δ)-DP."""
    left = composition.gaussian_mu(epsilon, delta) ** 2
    left -= sum(event.mu_squared for event in others if isinstance(event, Gaussian))
    one = training(1)
    if isinstance(one, BalancedSgd):
        exposure = one.participations / one.epoch
    else:
        exposure = one.sample_rate**2 * one.steps / one.submodels
    # The central-limit estimate μ² = q²T(exp(1/σ²) − 1) only starts the search.
    return composition.smallest_noise(
        lambda noise: composition.epsilon((*others, training(noise)), delta, accountant),
        epsilon,
        math.log1p(left / exposure) ** -0.5,
    )
