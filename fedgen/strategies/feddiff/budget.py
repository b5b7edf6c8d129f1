"""Where FedDiff's budget goes. It depends on the settings alone."""

from fedgen.config.settings import Job
from fedgen.privacy.plan import Plan, Training, make_plan

_COUNTS = 0.02
_MAGNITUDES = 0.01


def plan(job: Job) -> Plan:
    shares = {"counts": _COUNTS, "magnitudes": _MAGNITUDES}
    if job.prior.enabled:
        shares["prior"] = (1 - sum(shares.values())) * (1 - _denoiser_share(job))
    training = None
    if job.denoiser.kind != "none":
        training = Training("denoiser", job.denoiser.sample_rate, job.denoiser.steps)
    return make_plan(job.privacy, tuple(shares.items()), training)


def _denoiser_share(job: Job) -> float:
    if job.denoiser.kind == "none":
        return 0.0
    # The prior decides the accuracy, and needs its share the more the smaller ε is.
    return job.denoiser.share or min(0.25, max(0.1, 0.08 * job.privacy.epsilon**0.5))
