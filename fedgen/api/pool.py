"""Reading `public.pool`: labelled images that cost no privacy, for a site's classifier to mix with."""

from fedgen import files
from fedgen.config.data import DataSettings
from fedgen.config.settings import Job
from fedgen.data import sources
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.progress import Progress
from fedgen.runs.folder import is_run, read_run


def read_pool(source: str | None, job: Job, progress: Progress) -> ImageSet | None:
    """A run's folder stands for the samples of its generators."""
    if source is None:
        if job.needs_pool:
            raise FedgenError(
                "local.pool_mixups and local.pool_epochs need a pool; name one with public.pool, "
                "or let each site make its own with local.pool_share=0.3."
            )
        return None
    if not job.needs_pool:
        raise FedgenError(
            "Nothing would use public.pool; it goes with local.pool_mixups or local.pool_epochs, without "
            "local.pool_share, in a strategy whose sites train the classifier."
        )
    if is_run(path := files.user_path(source)):
        if not (samples := read_run(path).synthetic).exists():
            raise FedgenError(f"The run in {path} has no synthetic images; give public.pool one that has.")
        source = str(samples)
    settings = DataSettings(source=source, classes=job.classes, size=job.size, channels=job.channels)
    try:
        return sources.read_for_training(settings, progress)
    except FedgenError as error:
        raise FedgenError(f"public.pool cannot be used. {error}") from error
