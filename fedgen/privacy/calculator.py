"""The ε of a run of DP-SGD, and the noise for an ε."""

import math
from dataclasses import dataclass

from fedgen.config.privacy import Accountant
from fedgen.errors import FedgenError
from fedgen.privacy.accounting import composition
from fedgen.privacy.accounting.events import Sgd
from fedgen.privacy.plan import Split, Training, calibrate


@dataclass(frozen=True)
class Question:
    """A run of DP-SGD, all but its noise."""

    steps: int
    delta: float
    sample_rate: float | None
    participations: int | None
    submodels: int
    shared: float
    accountant: Accountant

    def __post_init__(self) -> None:
        if (self.sample_rate is None) == (self.participations is None):
            raise FedgenError(
                "Give either --sample-rate, for Poisson sampling, or --participations, for balanced."
            )
        _within("--steps", self.steps, 1, 10**7)
        _within("--delta", self.delta, 1e-11, 0.5)
        _within("--submodels", self.submodels, 1, 10**6)
        _within("--shared", self.shared, 0, 0.999)
        if self.sample_rate is not None:
            _within("--sample-rate", self.sample_rate, 1e-7, 1)
        if self.participations is not None:
            _within("--participations", self.participations, 1, self.steps)

    def event(self, noise: float) -> Sgd:
        split = Split(self.submodels, self.shared)
        training = Training(
            "training", self.sample_rate or 0, self.steps, epochs=self.participations, split=split
        )
        return training.event(noise)

    def epsilon(self, noise: float) -> float:
        _within("--noise", noise, composition.LEAST_NOISE, 1e9)
        found = composition.epsilon([self.event(noise)], self.delta, self.accountant)
        if not math.isfinite(found):
            raise FedgenError("The accountant finds no finite ε for these figures; raise --noise or --delta.")
        return found

    def noise(self, epsilon: float) -> float:
        _within("--epsilon", epsilon, 0.01, 500)
        return calibrate(self.event, (), epsilon, self.delta, self.accountant)


def _within(flag: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise FedgenError(f"{flag} cannot be {value:.12g}; give a number from {least:g} to {most:.12g}.")
