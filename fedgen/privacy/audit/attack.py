"""A one-run audit: plant half of many canaries, run the plan's mechanisms once, and guess which were there.

Too many right guesses refute a guarantee (Steinke, Nasr and Jagielski, arXiv 2305.08846). Each canary has
its own coordinates, and in a sound mechanism its own noise and sampling, so each is an independent trial.
The attack's error rates then bound μ of a Gaussian privacy curve (Nasr et al., arXiv 2302.07956).
"""

from dataclasses import dataclass

import torch
from scipy.special import betaincinv, ndtri
from torch import Tensor

from fedgen.config.settings import Job
from fedgen.errors import FedgenError
from fedgen.privacy.accounting import composition
from fedgen.privacy.accounting.events import Gaussian
from fedgen.privacy.assumption import SHARED
from fedgen.privacy.audit import canaries
from fedgen.privacy.audit.roster import through_shared_sums
from fedgen.privacy.budget import Budget
from fedgen.privacy.plan import Plan
from fedgen.privacy.randomness import SecretStream
from fedgen.progress import Progress, Step

CONFIDENCE = 0.95
# A threshold lies at each of these ranks among the absent canaries' scores, and is a test of its own.
_FALSE_ALARMS = (1, 10, 100, 700)
_LARGEST_DELTA = 1e-4
# Where the settings leave it to a roster.
_HONEST = 3


@dataclass(frozen=True)
class Audit:
    """`parts` has the first two fields for each release. The bounds hold together at `confidence`."""

    epsilon_claimed: float
    epsilon_lower_bound: float
    delta: float
    confidence: float
    canaries: int
    parts: dict[str, dict[str, float]]
    refuted: bool


def audit(plan: Plan, job: Job, stream: SecretStream, progress: Progress) -> Audit:
    rounds = job.rounds
    by_person = job.privacy.by_person
    if plan.epsilon is None:
        raise FedgenError("With privacy.epsilon=inf there is no claim to audit; give a finite ε.")
    if plan.delta > _LARGEST_DELTA:
        raise FedgenError(
            f"A δ of {plan.delta:g} allows some canaries to be exposed; audit a δ of at most 1e-4."
        )
    there = stream.uniform(canaries.CANARIES) < 0.5
    # A person is a canary several times over, which would show if each record were bounded by itself.
    planted = there.nonzero().flatten().repeat_interleave(canaries.RECORDS_OF_A_PERSON if by_person else 1)
    budget = Budget(plan, stream, people=planted if by_person else None)
    # A release's views are attacked together and each by itself, or a sound one would hide a faulty one.
    views = {}
    for name, _ in plan.statistics:
        if name == SHARED:
            views[name] = through_shared_sums(planted, plan, job.privacy.honest or _HONEST, by_person, stream)
        else:
            through = canaries.through_counts if name == "counts" else canaries.through_moments
            views[name] = through(name, planted, budget)
    for training in plan.trainings.values():
        total = torch.zeros(canaries.CANARIES, dtype=torch.float64)
        for round in range(rounds):

            def report(done: float, round: int = round, name: str = training.name) -> None:
                progress(Step(f"Auditing the {name}", round + done, rounds))

            charged = Budget(plan, stream, round + 1, budget.people) if round else budget
            # A deployed site takes another path for weights that came from the server.
            untrusted = bool(round or job.public.bundle)
            total += canaries.through_training(planted, charged, training, job.views, untrusted, report)
        views[training.name] = total[None]

    scores = {name: one.double().sum(0) for name, one in views.items()}
    tests = {name: [scores[name], *(one if len(one) > 1 else ())] for name, one in views.items()}
    risk = (1 - CONFIDENCE) / (sum(map(len, tests.values())) + 1)
    claims = {event.name: composition.epsilon([event], plan.delta) for event in plan.events}
    bounds = {name: max(lower_bound(one, there, plan.delta, risk) for one in tests[name]) for name in tests}
    together = torch.stack(list(scores.values())).sum(0)
    bound = max(lower_bound(together, there, plan.delta, risk), *bounds.values())
    parts = {name: {"epsilon_claimed": claims[name], "epsilon_lower_bound": bounds[name]} for name in claims}
    refuted = bound > plan.epsilon or any(bounds[name] > claims[name] for name in claims)
    return Audit(plan.epsilon, bound, plan.delta, CONFIDENCE, canaries.CANARIES, parts, refuted)


def lower_bound(scores: Tensor, there: Tensor, delta: float, risk: float) -> float:
    """The ε that guessing "there" for the highest `scores` refutes; wrongly, with a chance of `risk`."""
    present = scores[there]
    absent = scores[~there].sort(descending=True).values
    each = risk / (2 * len(_FALSE_ALARMS))
    mu = 0.0
    for rank in _FALSE_ALARMS:
        # Clopper and Pearson's bounds.
        if hits := int((present > absent[rank - 1]).sum()):
            least_found = betaincinv(hits, len(present) - hits + 1, each)
            most_alarms = betaincinv(rank, len(absent) - rank + 1, 1 - each)
            mu = max(mu, ndtri(least_found) - ndtri(most_alarms))
    return composition.epsilon([Gaussian(name="refuted", mu_squared=mu**2)], delta) if mu else 0.0
