"""The ServerApp that `flwr run` loads: fedgen's own, with its run made from Flower's context."""

from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedgen import files
from fedgen.api.flower_config import RunConfig
from fedgen.api.flower_log import logged
from fedgen.api.preparation import at_coordinator, prepare
from fedgen.config.loading import changed
from fedgen.config.settings import Settings
from fedgen.errors import FedgenError
from fedgen.federation.grids.flower import FlowerGrid
from fedgen.federation.grids.flower_private import is_simulator
from fedgen.federation.server_app import server_app
from fedgen.formatting import counted
from fedgen.progress import Notice, Progress
from fedgen.runs.aggregate import AtServer, aggregate
from fedgen.runs.folder import continuing, open_run

# The settings, what the server has besides releases, and the first values of the run's state.
_Setup = tuple[Settings, AtServer, dict[str, Any]]

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, progress = RunConfig.read(context.run_config), logged()
    settings, given, facts = (_simulated if is_simulator(grid) else _deployed)(config, progress)
    out = files.user_path(config.out)
    with open_run(out, continuing(out, settings), **facts) as run:
        if run.result.exists():
            progress(
                Notice(f"The run in {run.path} is finished already; set 'out' to a new folder to repeat it.")
            )
        elif run.state.sites is None:
            with FlowerGrid(grid, config.sites, config.wait, progress) as sites:
                server_app(run, given, progress)(sites, context)
        else:
            aggregate(run, given, progress)
        if (accuracy := run.read_result().accuracy) is not None:
            progress(Notice(f"Accuracy: {accuracy:.1%}"))
        progress(Notice(f"Report: {run.report.absolute()}"))


def _simulated(config: RunConfig, progress: Progress) -> _Setup:
    simulation = prepare(config.simulated(), progress)
    if (shares := len(simulation.shares)) != config.sites:
        raise FedgenError(
            f"The settings divide the data among {counted(shares, 'site')}, not {config.sites}; "
            f"give sites={shares} in --run-config and num-supernodes={shares} in --federation-config."
        )
    return simulation.settings, simulation.at_server(), simulation.first_state()


def _deployed(config: RunConfig, progress: Progress) -> _Setup:
    settings = changed(config.deployed(), {"data.source": "(Flower SuperNodes)"})
    if settings.server.quorum > config.sites:
        raise FedgenError(
            f"server.quorum is {settings.server.quorum}, but the run waits for only "
            f"{counted(config.sites, 'site')}; lower it, or raise the run setting 'sites'."
        )
    return settings, at_coordinator(settings, progress), {}
