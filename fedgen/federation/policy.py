"""Which jobs a site refuses. No refusal depends on a record."""

import math
from collections.abc import Sequence

from fedgen.config.limits import Limits
from fedgen.config.settings import Job
from fedgen.errors import FedgenError
from fedgen.federation.wire import Code
from fedgen.formats import at_most
from fedgen.privacy.account import Cost, total
from fedgen.strategies import STRATEGIES

# Lets ten jobs of δ=1e-5 fit 1e-4, which they miss by rounding.
_ROUNDING = 1 + 1e-12


class Refusal(FedgenError):
    """Only the `code` goes to the server; the message is for the site's owner."""

    def __init__(self, code: Code, because: str) -> None:
        super().__init__(f"The job is refused, because {because}.")
        self.code = code


def admit(limits: Limits, job: Job) -> None:
    """Refuse a job for what it is. This comes before its plan is made, which takes time."""
    if job.strategy not in ("feddiff", *limits.allow_strategies):
        remedy = f"--allow-strategy {job.strategy} would accept that"
        raise Refusal(Code.STRATEGY, f"its strategy is {job.strategy}; {remedy}")
    if not (job.privacy.private or limits.allow_non_private):
        how = "turns privacy off" if math.isinf(job.privacy.epsilon) else "seeds the noise"
        raise Refusal(Code.NOT_PRIVATE, f"it {how}; --allow-non-private would accept that")
    bounds = {"parameters": limits.max_parameters, "steps": limits.max_steps}
    for (what, most), asked in zip(bounds.items(), STRATEGIES[job.strategy].effort(job), strict=True):
        if asked > most:
            raise Refusal(Code.TOO_LARGE, f"it has {asked:,} {what}, and --max-{what} is {most:,}")


def afford(limits: Limits, earlier: Sequence[Cost], cost: Cost) -> None:
    """Refuse a job for what it would bring the ledger's total to."""
    spent, after = total(earlier), total([*earlier, cost])
    if after[0] > limits.max_epsilon * _ROUNDING:
        asked, already = f"ε={at_most(cost.epsilon or 0)}", f"ε={at_most(spent[0])}"
        limit = f"--max-epsilon {limits.max_epsilon:g}"
    elif after[1] > limits.max_delta * _ROUNDING:
        asked, already, limit = f"δ={cost.delta:g}", f"δ={spent[1]:g}", f"--max-delta {limits.max_delta:g}"
    else:
        return
    if not earlier:
        raise Refusal(Code.OVER_BUDGET, f"it costs {asked}, which is more than {limit}")
    raise Refusal(
        Code.OVER_BUDGET,
        f"it costs {asked}, and with the {already} already in the ledger that is more than {limit} "
        "(sites that share a machine but no images each need a --state folder)",
    )
