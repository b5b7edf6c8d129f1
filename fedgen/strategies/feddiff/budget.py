"""Where FedDiff's budget goes, and how long it trains. That depends on the settings alone."""

from fedgen.config.settings import Job
from fedgen.privacy.plan import Plan, Training, make_plan

_COUNTS = 0.02
_MAGNITUDES = 0.01
_STEERING = 0.25
_SAMPLE_RATE, _LEARNING_RATE = 0.02, 0.015
# A public denoiser needs one pass, and smaller steps the more of its weights they move.
_TUNING_SAMPLE_RATE, _TUNING_LEARNING_RATES = 0.01, {"all": 0.003, "attention": 0.1, "adapters": 0.02}


def plan(job: Job) -> Plan:
    shares = {"counts": _COUNTS, "magnitudes": _MAGNITUDES}
    if job.public.steers:
        shares["steering"] = _STEERING
    if job.prior.enabled:
        share = 0 if job.denoiser.kind == "none" else job.denoiser.share
        shares["prior"] = (1 - sum(shares.values())) * (1 - share)
    training = None
    if job.denoiser.kind != "none":
        rate = job.effort * (_TUNING_SAMPLE_RATE if job.public.bundle else _SAMPLE_RATE)
        training = Training("denoiser", job.denoiser.sample_rate or rate, job.denoiser.steps)
    return make_plan(job.privacy, tuple(shares.items()), training)


def learning_rate(job: Job) -> float:
    default = _TUNING_LEARNING_RATES[job.public.tune] if job.public.bundle else _LEARNING_RATE
    return job.denoiser.learning_rate or default
