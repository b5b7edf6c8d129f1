"""A one-run audit: plant half of many canaries, run the plan's mechanisms once, and guess which were there.

Too many right guesses refute a guarantee (Steinke, Nasr and Jagielski, arXiv 2305.08846). The test is that
of Mahloujifar, Melis and Chaudhuri (arXiv 2410.22235), against Gaussian privacy curves.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from fedgen.errors import FedgenError
from fedgen.privacy import accounting, canaries
from fedgen.privacy.events import Gaussian
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.plan import Plan
from fedgen.privacy.randomness import SecretStream
from fedgen.progress import Progress, Step

CONFIDENCE = 0.95
# The shares of the canaries that are guessed about. Each is a test of its own.
_GUESSED = (0.01, 0.04, 0.16, 0.4)
_LARGEST_MU = 8.0
_NORMAL = NormalDist()


@dataclass(frozen=True)
class Audit:
    """`parts` has the lower bound that each release gives by itself. They hold together, at `confidence`."""

    epsilon_claimed: float
    epsilon_lower_bound: float
    delta: float
    confidence: float
    canaries: int
    parts: dict[str, float]


def audit(plan: Plan, stream: SecretStream, rounds: int, views: int, progress: Progress) -> Audit:
    if plan.epsilon is None:
        raise FedgenError("With privacy.epsilon=inf there is no claim to audit; give a finite ε.")
    there = stream.uniform(canaries.CANARIES) < 0.5
    planted, ledger = there.nonzero().flatten(), Ledger(plan, stream)
    scores = {
        name: (canaries.through_counts if name == "counts" else canaries.through_moments)(
            name, planted, ledger
        )
        for name, _ in plan.statistics
    }
    if training := plan.training:
        scores[training.name] = torch.zeros(canaries.CANARIES, dtype=torch.float64)
        for round in range(rounds):

            def report(done: float, round: int = round) -> None:
                progress(Step("Auditing", round + done, rounds))

            charged = Ledger(plan, stream, round + 1) if round else ledger
            scores[training.name] += canaries.through_training(planted, charged, training, views, report)

    risk = (1 - CONFIDENCE) / (len(scores) + 1)
    parts = {name: lower_bound(one, there, plan.delta, risk) for name, one in scores.items()}
    together = lower_bound(
        torch.stack([one.double() for one in scores.values()]).sum(0), there, plan.delta, risk
    )
    return Audit(
        plan.epsilon, max(together, *parts.values()), plan.delta, CONFIDENCE, canaries.CANARIES, parts
    )


def lower_bound(scores: Tensor, there: Tensor, delta: float, risk: float) -> float:
    """The ε that guessing "there" for the highest `scores` refutes; wrongly, with a chance of `risk`."""
    hits, mu = there[scores.argsort(descending=True)].cumsum(0), 0.0
    for guesses in (math.ceil(share * len(scores)) for share in _GUESSED):
        low, high = 0.0, _LARGEST_MU
        while high - low > 1e-3:
            middle = (low + high) / 2
            if _refutes(middle, int(hits[guesses - 1]), guesses, len(scores), risk / len(_GUESSED)):
                low = middle
            else:
                high = middle
        mu = max(mu, low)
    return accounting.epsilon([Gaussian(name="refuted", mu_squared=mu**2)], delta) if mu else 0.0


def _refutes(mu: float, right: int, guesses: int, total: int, risk: float) -> bool:
    """Whether a μ-Gaussian mechanism would give so many `right` guesses with a chance below `risk`.

    If it gave them more often, it would have to give each smaller number often too; the chances would then
    add up to more than 1.
    """
    hit, miss = risk * right / total, risk * (guesses - right) / total
    for fewer in range(right - 1, -1, -1):
        least = _NORMAL.cdf(_NORMAL.inv_cdf(hit) - mu)
        if least <= miss:
            return False
        hit, miss = hit + fewer / (guesses - fewer) * (least - miss), least
        if hit + miss > guesses / total:
            return True
    return False
