"""The ServerApp that `flwr run` loads."""

from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedgen import files
from fedgen.api.flower.config import RunConfig, logged
from fedgen.api.server import at_coordinator
from fedgen.api.simulation.inputs import as_begun
from fedgen.api.simulation.preparing import prepare
from fedgen.api.simulation.running import simulate
from fedgen.config.loading import changed
from fedgen.errors import FedgenError
from fedgen.federation.grids.flower import FlowerGrid
from fedgen.federation.grids.flower_private import is_simulator
from fedgen.federation.server_app import collect_releases
from fedgen.formatting import counted
from fedgen.progress import Notice, Progress
from fedgen.runs.folder import RunFolder
from fedgen.runs.lifecycle import complete_run, require_quorum
from fedgen.runs.result import Result

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = RunConfig.read(context.run_config)
    progress = logged()
    result = (_simulated if is_simulator(grid) else _deployed)(grid, config, progress)
    if result.accuracy is not None:
        progress(Notice(f"Accuracy: {result.accuracy:.1%}"))
    progress(Notice(f"Report: {result.folder.absolute() / 'report.html'}"))


def _simulated(grid: Grid, config: RunConfig, progress: Progress) -> Result:
    out = files.user_path(config.out)
    simulation = prepare(as_begun(config.simulated(), out), progress)
    if (shares := len(simulation.shares)) != config.sites:
        raise FedgenError(
            f"The settings divide the data among {counted(shares, 'site')}, not {config.sites}; "
            f"give sites={shares} in --run-config and num-supernodes={shares} in --federation-config."
        )
    return simulate(simulation, out, lambda *_: FlowerGrid(grid, shares, config.wait, progress), progress)


def _deployed(grid: Grid, config: RunConfig, progress: Progress) -> Result:
    settings = changed(config.deployed(), {"data.source": "(Flower SuperNodes)"})
    require_quorum(settings, config.sites)

    @contextmanager
    def releases(run: RunFolder) -> Iterator[None]:
        if run.state.sites is None:
            collect_releases(FlowerGrid(grid, config.sites, config.wait, progress), run, progress)
        yield

    given = at_coordinator(settings, progress)
    return complete_run(files.user_path(config.out), settings, releases, given, progress)
