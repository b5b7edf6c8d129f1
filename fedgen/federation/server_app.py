"""The Flower ServerApp: ask the sites, store what arrives, and turn the releases into a classifier."""

import shutil

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedgen.federation.collection import collect
from fedgen.federation.grids.base import SiteGrid
from fedgen.progress import Progress
from fedgen.runs.aggregate import AtServer, aggregate
from fedgen.runs.folder import RunFolder
from fedgen.runs.rounds import next_round


def server_app(run: RunFolder, given: AtServer, progress: Progress) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        if not isinstance(grid, SiteGrid):
            raise TypeError("fedgen's ServerApp needs a grid that knows its sites by name.")
        while run.state.sites is None:
            with run.timed("sites"):
                statuses = collect(grid, run, progress)
                if run.state.round < run.settings.rounds:
                    next_round(run, statuses)
                else:
                    run.update(sites=statuses)
                    shutil.rmtree(run.path / "rounds", ignore_errors=True)
        for node in grid.get_node_ids():
            grid.acknowledge(node, (run.state.sites or {}).get(grid.site_name(node), "missing"))
        # The sites' workers are done, and the server's half can use their memory.
        grid.close()
        if not run.result.exists():
            aggregate(run, given, progress)

    return app
