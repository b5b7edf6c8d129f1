"""The Flower ServerApp: ask the sites, round by round, and store what arrives."""

import shutil
from collections.abc import Mapping

import safetensors.torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedgen import files
from fedgen.devices import choose_device
from fedgen.federation.collection import collect
from fedgen.federation.grids.base import SiteGrid, context_of
from fedgen.federation.grids.flower_private import SERVER_NODE_ID
from fedgen.federation.invitations import Rosters
from fedgen.progress import Progress, silent
from fedgen.release import open_release
from fedgen.runs.folder import RunFolder
from fedgen.runs.result import Status
from fedgen.strategies import strategy_named
from fedgen.strategies.base import ServerWork


def collect_releases(
    sites: SiteGrid, run: RunFolder, progress: Progress, *, reopen: bool = False, rosters: Rosters = tuple
) -> None:
    """With `reopen`, a collection that has ended waits for late sites.

    The grid is closed afterwards, so that the server's half can use its workers' memory.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        is_open = reopen or run.state.sites is None
        while is_open:
            with run.timed("sites"):
                statuses = collect(sites, run, rosters, progress)
                if is_open := run.state.round < run.settings.rounds:
                    next_round(run, statuses)
                else:
                    run.set_sites(statuses)
                    shutil.rmtree(run.path / "rounds", ignore_errors=True)
        for node in grid.get_node_ids():
            sites.acknowledge(node, (run.state.sites or {}).get(sites.site_name(node), "missing"))

    with sites:
        app(sites, context_of(SERVER_NODE_ID))


def next_round(run: RunFolder, statuses: Mapping[str, Status]) -> None:
    """Merge the round's checked releases into the next one's start. A site without one is out for good."""
    state = run.state
    merge = strategy_named(run.settings.strategy).merge
    if merge is None:
        raise TypeError("A strategy with several rounds must be able to merge them.")
    used = [name for name, status in statuses.items() if status == "ok"]
    releases = [open_release(run.release(name)) for name in used]
    start = merge(ServerWork(run.settings, releases, choose_device(run.settings.device), silent))
    content = safetensors.torch.save(
        {name: value.contiguous() for name, value in start.items()}, {"format": "1"}
    )
    files.write_bytes(run.start(state.round + 1), content)
    sent = {name: state.sent.get(name, 0) + run.release(name).stat().st_size for name in used}
    dropped = {name: status for name, status in statuses.items() if status != "ok"}
    run.update(round=state.round + 1, answered=(), sent=sent, dropped=dropped)
    shutil.rmtree(run.start(state.round).parent, ignore_errors=True)
