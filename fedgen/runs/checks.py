"""A release is untrusted until it has passed these checks."""

from pathlib import Path

from fedgen.config.settings import Job
from fedgen.errors import ReleaseError
from fedgen.privacy.plan import is_within
from fedgen.progress import Notice, Progress
from fedgen.release import Release, open_release
from fedgen.runs.folder import RunFolder
from fedgen.runs.result import Status
from fedgen.strategies import strategy_named
from fedgen.strategies.migrations import upgraded


def checked_release(path: Path, site: str, job: Job, round: int | None = None) -> Release:
    """By default it must be of the job's last round."""
    release = open_release(path)
    claimed = release.metadata
    if claimed.site != site:
        raise ReleaseError(f"it names another site, {claimed.site}")
    # Releases pool whoever added their noise.
    job = job.with_roster(claimed.job.roster)
    for field in Job.model_fields:
        if getattr(claimed.job.at_the_sites(), field) != getattr(job.at_the_sites(), field):
            raise ReleaseError(f"it was made with other settings for '{field}'")
    if claimed.round != (round or job.rounds):
        raise ReleaseError(f"it is of round {claimed.round}, not {round or job.rounds}")
    if not is_within(claimed.epsilon, claimed.delta, job.privacy) or claimed.private != job.privacy.private:
        raise ReleaseError("the guarantee that it states is not the job's")
    stated = claimed.sharing and (claimed.sharing.roster, claimed.sharing.sites, claimed.sharing.honest)
    if stated != (job.roster and (job.roster.fingerprint, tuple(job.roster.sites), job.roster.honest)):
        raise ReleaseError("the roster that it states is not its job's")
    if job.roster and (site not in job.roster.sites or not claimed.run):
        raise ReleaseError("it is masked for no run, or for a roster that lacks its site")
    release = upgraded(release)
    strategy = strategy_named(job.strategy)
    release.require(strategy.shapes(job, release.shapes))
    strategy.check(release)
    return release


def verdict(run: RunFolder, site: str, progress: Progress) -> Status:
    """Check the stored release of a site that has answered, and set it aside if it is unsound."""
    if not run.release(site).exists():
        progress(Notice(f"{site} is left out, because its release is no longer in {run.path}."))
        return "rejected"
    try:
        claimed = checked_release(run.release(site), site, run.settings.job(), run.state.round).metadata
        if claimed.job.roster != run.state.roster_of(site) or claimed.run not in (None, run.state.id):
            raise ReleaseError("it is not masked for the roster and the run that it was asked for")
    except ReleaseError as error:
        progress(Notice(f"The release of {site} is set aside as {run.set_aside(site)}, because {error}."))
        return "rejected"
    return "ok"
