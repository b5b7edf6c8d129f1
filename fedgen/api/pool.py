"""Reading `public.pool`: labelled images that cost no privacy, for a site's classifier to mix with."""

import torch

from fedgen import files
from fedgen.config.data import DataSettings
from fedgen.config.settings import Job, Settings
from fedgen.data import sources
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.formatting import counted
from fedgen.progress import Notice, Progress
from fedgen.public.bundle import marks_of
from fedgen.runs.folder import is_run, read_run


def read_pool(source: str | None, job: Job, private: ImageSet, progress: Progress) -> ImageSet | None:
    """A run's folder stands for the samples of its generators."""
    if source is None:
        return None
    if is_run(path := files.user_path(source)):
        if not (run := read_run(path)).synthetic.exists():
            raise FedgenError(f"The run in {path} has no synthetic images; give public.pool one that has.")
        cost = f"ε={run.settings.privacy.epsilon:g}" if run.settings.privacy.private else "NO privacy"
        progress(Notice(f"public.pool is a run with {cost}; on the same images, that adds up."))
        source = str(run.synthetic)
    settings = DataSettings(source=source, classes=job.classes, size=job.size, channels=job.channels)
    try:
        pool = sources.read_for_training(settings, progress)
    except FedgenError as error:
        raise FedgenError(f"public.pool cannot be used. {error}") from error
    if both := int(torch.isin(marks_of(pool.images), marks_of(private.images)).sum()):
        raise FedgenError(
            f"public.pool has {counted(both, 'private image')}, which nothing protects; take those out."
        )
    return pool


def require_pool(settings: Settings) -> None:
    """In a simulation, the pool and the settings that use it come together."""
    if settings.needs_pool and not settings.public.pool:
        raise FedgenError(
            "local.pool_mixups and local.pool_epochs need a pool; name one with public.pool, "
            "or let each site make its own with local.pool_share=0.3."
        )
    if settings.public.pool and not settings.needs_pool:
        raise FedgenError(
            "Nothing would use public.pool; it goes with local.pool_mixups or local.pool_epochs, without "
            "local.pool_share, in a strategy whose sites train the classifier."
        )
