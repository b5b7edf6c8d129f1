"""Whether a bundle fits a job."""

from fedgen.config.settings import Job
from fedgen.public.bundle import Bundle


def misfit(bundle: Bundle, job: Job) -> str | None:
    """The cause, as a clause."""
    made, wanted = bundle.manifest, job.public
    if (made.size, made.channels) != (job.size, job.channels):
        theirs, ours = (
            f"data.size={one.size[0]}x{one.size[1]} data.channels={one.channels}" for one in (made, job)
        )
        return f"it was made with {theirs}, and the job has {ours}; pretrain with those, or change the job's"
    if wanted.key_step not in (None, made.key_step):
        return f"its keys are for public.key_step={made.key_step:g}; pretrain again to change that"
    if wanted.retrieval and wanted.value_step > made.key_step:
        return f"public.value_step is above its public.key_step of {made.key_step:g}; lower it"
    return None
