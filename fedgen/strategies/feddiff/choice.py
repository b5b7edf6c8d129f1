"""The one place where a job's settings choose FedDiff's codec, denoiser and start."""

from fedgen.config.settings import Job
from fedgen.strategies.feddiff.from_noise import FromNoise
from fedgen.strategies.feddiff.from_prior import FromPrior
from fedgen.strategies.feddiff.from_retrieval import FromPriorAndRetrieval
from fedgen.strategies.feddiff.restored import Restored, RestoredAsPictures
from fedgen.strategies.feddiff.tuned import Tuned, TunedBesidePrior
from fedgen.strategies.feddiff.variant import Variant


def variant_of(job: Job) -> Variant:
    if job.codec.is_encoder:
        return FromPrior(job)
    if not job.prior.enabled:
        return Tuned(job) if job.public.bundle else FromNoise(job)
    if job.public.bundle and not job.denoiser.is_residual:
        return TunedBesidePrior(job)
    if job.revision == 1:
        return RestoredAsPictures(job)
    return FromPriorAndRetrieval(job) if job.public.retrieves else Restored(job)
