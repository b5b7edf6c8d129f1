"""The Flower ServerApp: ask each site once, store what arrives, and turn the releases into a classifier."""

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from fedgen import files
from fedgen.errors import FedgenError, ReleaseError
from fedgen.federation import messages
from fedgen.federation.grids.base import SiteGrid
from fedgen.progress import Notice, Progress, Step
from fedgen.runs.aggregate import AtServer, aggregate
from fedgen.runs.checks import checked_release
from fedgen.runs.folder import RunFolder
from fedgen.runs.result import Status

SITES_TASK = "Training at the sites"


def server_app(run: RunFolder, given: AtServer, progress: Progress) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        if not isinstance(grid, SiteGrid):
            raise TypeError("fedgen's ServerApp needs a grid that knows its sites by name.")
        if run.state.sites is None:
            with run.timed("sites"):
                statuses = _collect(grid, run, progress)
            run.update(sites=statuses)
        # The sites' workers are done, and the server's half can use their memory.
        grid.close()
        aggregate(run, given, progress)

    return app


def _collect(grid: SiteGrid, run: RunFolder, progress: Progress) -> dict[str, Status]:
    nodes = {grid.site_name(node): node for node in grid.get_node_ids()}
    # A site that has answered is never asked again: a simulated one might compute a second release.
    answered = [name for name in nodes if name in run.state.answered or run.release(name).exists()]
    run.update(answered=tuple(answered))
    statuses = {name: _verdict(run, name, progress) for name in answered}
    if statuses:
        progress(Notice(f"Carrying on: {len(statuses)} of {len(nodes)} releases are stored already."))
    waiting = [name for name in nodes if name not in statuses]
    job = run.settings.job()
    sent = grid.push_messages(messages.job_message(nodes[name], run.state.id, job) for name in waiting)
    pending = dict(zip(waiting, sent, strict=True))

    progress(Step(SITES_TASK, len(statuses), len(nodes)))
    while pending:
        for reply in grid.pull_messages(list(pending.values())):
            name = grid.site_name(reply.metadata.src_node_id)
            del pending[name]
            statuses[name] = _store(run, name, reply, progress)
            progress(Step(SITES_TASK, len(statuses), len(nodes)))
    if "ok" not in statuses.values():
        raise FedgenError("No site sent a usable release; put right the cause above and repeat the command.")
    return dict(sorted(statuses.items()))


def _store(run: RunFolder, name: str, reply: Message, progress: Progress) -> Status:
    if reply.has_error():
        progress(Notice(f"{name} failed; the run goes on without it."))
        return "failed"
    try:
        files.write_bytes(run.release(name), messages.read_release(reply))
    except ReleaseError as error:
        progress(Notice(f"{name} is left out, because {error}."))
        return "rejected"
    run.update(answered=(*run.state.answered, name))
    return _verdict(run, name, progress)


def _verdict(run: RunFolder, name: str, progress: Progress) -> Status:
    """Check the stored release of a site that has answered, and set it aside if it is unsound."""
    if not run.release(name).exists():
        progress(Notice(f"{name} is left out, because its release is no longer in {run.path}."))
        return "rejected"
    try:
        checked_release(run.release(name), name, run.settings.job())
    except ReleaseError as error:
        progress(Notice(f"The release of {name} is set aside as {run.set_aside(name)}, because {error}."))
        return "rejected"
    return "ok"
