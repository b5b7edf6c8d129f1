"""The privacy guarantee, what it means in figures, and what each release costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedgen.privacy.accounting.events import Event, Gaussian
from fedgen.runs.result import Result


@dataclass(frozen=True)
class Guarantee:
    epsilon: float
    delta: float

    @property
    def factor(self) -> float:
        return math.exp(self.epsilon)

    @property
    def best_guess(self) -> float:
        """The most often that anyone can tell whether a record was used, when both are equally likely."""
        return 1 - (1 - self.delta) / (1 + self.factor)


def accounted(result: Result) -> Guarantee | None:
    """The weakest (ε, δ) among the clients. It protects nobody unless `result.private`."""
    spent = [(c.epsilon, c.delta) for c in result.clients if c.epsilon is not None and c.delta is not None]
    if not spent:
        return None
    return Guarantee(max(epsilon for epsilon, _ in spent), max(delta for _, delta in spent))


def count_noise(events: Sequence[Event]) -> float:
    """The standard deviation of the noise on one site's count of one class, or 0 if there is none."""
    for event in events:
        if isinstance(event, Gaussian) and event.name == "counts":
            return event.mu_squared**-0.5
    return 0.0
