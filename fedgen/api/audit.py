"""`fedgen privacy audit`: attack the mechanisms that some settings plan."""

from fedgen.config.loading import any_job
from fedgen.config.settings import Settings
from fedgen.privacy.audit.attack import Audit, audit
from fedgen.privacy.randomness import SecretStream
from fedgen.progress import Progress
from fedgen.strategies import allow, strategy_named


def audit_settings(settings: Settings, progress: Progress) -> Audit:
    job = any_job(settings)
    allow(job.strategy, job.denoiser.kind)
    stream = SecretStream.guessable(job.seed, "audit") if job.privacy.reproducible else SecretStream()
    return audit(strategy_named(job.strategy).plan(job), job, stream, progress)
