"""Which jobs a site refuses. No refusal depends on a record."""

import math
from collections.abc import Sequence

import safetensors.torch
import torch
from torch import Tensor

from fedgen.config.limits import Limits
from fedgen.config.privacy import PrivacySettings
from fedgen.config.settings import Job
from fedgen.errors import FedgenError
from fedgen.federation.transport import Code
from fedgen.formatting import at_most, setting
from fedgen.privacy.ledger import Charge, Cost, Order, total
from fedgen.privacy.plan import Plan
from fedgen.public import store
from fedgen.public.bundle import Bundle, BundleError, misfit
from fedgen.release import LARGEST_VALUE
from fedgen.strategies import allow, strategy_named

# Lets ten jobs of δ=1e-5 fit 1e-4, which they miss by rounding.
_ROUNDING = 1 + 1e-12
_RATE_OF_A_STEP = 0.1


class Refusal(FedgenError):
    """Only the `code` goes to the server; the message is for the site's owner."""

    def __init__(self, code: Code, because: str) -> None:
        super().__init__(f"The job is refused, because {because}.")
        self.code = code


def admit_kind(limits: Limits, job: Job) -> None:
    """Refuse a job for what it is. This comes before anything is fetched or planned for it."""
    if job.strategy not in ("feddiff", *limits.allow_strategy):
        effect = "import that code and give it your images" if ":" in job.strategy else "accept that"
        remedy = f"--allow-strategy {job.strategy} would {effect}"
        raise Refusal(Code.STRATEGY, f"its strategy is {job.strategy}; {remedy}")
    try:
        allow(job.strategy)
        strategy_named(job.strategy)
    except FedgenError as error:
        cause = f"its strategy is not installed here or does not load: {str(error).rstrip('.')}"
        raise Refusal(Code.STRATEGY, cause) from None
    if job.denoiser.is_own and job.denoiser.kind != limits.allow_denoiser:
        remedy = f"if you trust that code, --allow-denoiser {job.denoiser.kind} would import it"
        raise Refusal(Code.STRATEGY, f"it names a denoiser of its author's; {remedy}")
    if not (job.privacy.private or limits.allow_non_private):
        how = "turns privacy off" if math.isinf(job.privacy.epsilon) else "seeds the noise"
        raise Refusal(Code.NOT_PRIVATE, f"it {how}; --allow-non-private would accept that")
    if limits.epsilon and not job.privacy.private:
        raise Refusal(Code.NOT_PRIVATE, "it is not private, and --epsilon cannot make it so")
    if limits.require_group and job.privacy.unit == "record":
        raise Refusal(Code.UNIT, "it protects single records, and --require-group asks for people")


def weaker_than(kit: PrivacySettings, job: PrivacySettings) -> str | None:
    """How a job's guarantee falls short of the one that a site's owner read in the kit, if it does."""
    shortfalls = {
        "unit": job.unit != kit.unit,
        "epsilon": job.epsilon > kit.epsilon,
        "delta": job.delta > kit.delta,
        "reproducible": job.reproducible > kit.reproducible,
    }
    for key, is_short in shortfalls.items():
        if is_short:
            asked = setting(getattr(job, key))
            return f"privacy.{key}={asked}, where the kit has {setting(getattr(kit, key))}"
    return None


def admit_guarantee(kit: PrivacySettings, job: Job) -> None:
    if shortfall := weaker_than(kit, job.privacy):
        code = Code.BAD_JOB if job.privacy.unit == kit.unit else Code.UNIT
        raise Refusal(code, f"it has {shortfall}; ask the coordinator for a kit of that job")


def admit_size(limits: Limits, job: Job) -> None:
    bounds = {"parameters": limits.max_parameters, "steps": limits.max_steps}
    try:
        workload = strategy_named(job.strategy).workload(job)
    except FedgenError as error:
        raise Refusal(Code.BAD_JOB, f"it cannot be built: {str(error).rstrip('.')}") from None
    for (what, most), asked in zip(bounds.items(), workload, strict=True):
        if asked > most:
            raise Refusal(Code.TOO_LARGE, f"it needs {asked:,} {what}, and --max-{what} is {most:,}")


def admit_work(limits: Limits, job: Job, plan: Plan) -> None:
    """A step on a larger share of the images counts as several."""
    _, steps = strategy_named(job.strategy).workload(job)
    for training in plan.trainings.values():
        more = max(0, training.sample_rate / _RATE_OF_A_STEP - 1)
        steps += round(more * training.steps * job.rounds * job.views)
    if steps > limits.max_steps:
        cause = (
            f"its sample rate makes it as long as {steps:,} steps, and --max-steps is {limits.max_steps:,}"
        )
        raise Refusal(Code.TOO_LARGE, cause)


def require_as_strict(charges: Sequence[Charge], order: Order, cost: Cost) -> None:
    """A release that is stored already is sent as it is."""
    made = next((one.cost for one in reversed(charges) if one.order == order), cost)
    if cost.stricter and (made.stricter or math.inf) > cost.stricter:
        cause = f"its release was made, and charged, at ε={at_most(made.epsilon or 0)}"
        raise Refusal(Code.OVER_BUDGET, f"{cause}; leave out --epsilon to send that one")


def require_bundle(job: Job) -> Bundle | None:
    """The job's bundle, as far as its header shows."""
    if (name := job.public.bundle) is None:
        return None
    if not store.holds(name):
        raise Refusal(Code.BAD_JOB, f"its bundle, {name}, is not here; give a copy as public.bundle=DIR")
    try:
        bundle = store.bundle_named(name)
    except BundleError:
        raise Refusal(Code.BAD_JOB, "its bundle is not one that this fedgen can read") from None
    if cause := misfit(bundle, job):
        raise Refusal(Code.BAD_JOB, f"its bundle does not fit it: {cause}")
    return bundle


def checked_start(job: Job, site: str, round: int, start: bytes) -> dict[str, Tensor]:
    """What the server sent for a later round, in the shapes of a release. Its values may still be crafted."""
    if not 1 <= round <= job.rounds:
        raise Refusal(Code.BAD_JOB, f"it asks for round {round} of {job.rounds}")
    if round == 1:
        return {}
    expected = strategy_named(job.strategy).shapes(job, {})
    try:
        sent = safetensors.torch.load(start)
        tensors = {name: sent[f"counts.{site}" if name == "counts" else name] for name in expected}
    except (safetensors.SafetensorError, KeyError):
        raise Refusal(Code.BAD_JOB, f"the start of round {round} is damaged or incomplete") from None
    for name, tensor in tensors.items():
        fits = (tuple(tensor.shape), tensor.dtype) == (expected[name], torch.float32)
        if not (fits and (tensor.abs() <= LARGEST_VALUE).all()):
            raise Refusal(Code.BAD_JOB, f"the start of round {round} does not fit it")
    return tensors


def afford(limits: Limits, earlier: Sequence[Cost], cost: Cost) -> None:
    """Refuse a job for what it would bring the ledger's total to."""
    spent = total(earlier)
    after = total([*earlier, cost])
    if after[0] > limits.max_epsilon * _ROUNDING:
        asked = f"ε={at_most(cost.epsilon or 0)}"
        already = f"ε={at_most(spent[0])}"
        limit = f"--max-epsilon {limits.max_epsilon:g}"
        if (left := math.floor(100 * (limits.max_epsilon - spent[0])) / 100) >= 0.01:
            limit += f"; --epsilon {left:g} would answer with more noise"
    elif after[1] > limits.max_delta * _ROUNDING:
        asked = f"δ={cost.delta:g}"
        already = f"δ={spent[1]:g}"
        limit = f"--max-delta {limits.max_delta:g}"
    else:
        return
    if not earlier:
        raise Refusal(Code.OVER_BUDGET, f"it costs {asked}, which is more than {limit}")
    raise Refusal(
        Code.OVER_BUDGET,
        f"it costs {asked}, and with the {already} already in the ledger that is more than {limit} "
        "(sites that share a machine but no images each need a --state folder)",
    )
