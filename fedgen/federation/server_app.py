"""The Flower ServerApp: ask each site once, store what arrives, and turn the releases into a classifier."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedgen.federation.collection import collect
from fedgen.federation.grids.base import SiteGrid
from fedgen.progress import Progress
from fedgen.runs.aggregate import AtServer, aggregate
from fedgen.runs.folder import RunFolder


def server_app(run: RunFolder, given: AtServer, progress: Progress) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        if not isinstance(grid, SiteGrid):
            raise TypeError("fedgen's ServerApp needs a grid that knows its sites by name.")
        if run.state.sites is None:
            with run.timed("sites"):
                statuses = collect(grid, run, progress)
            run.update(sites=statuses)
        for node in grid.get_node_ids():
            grid.acknowledge(node, (run.state.sites or {}).get(grid.site_name(node), "missing"))
        # The sites' workers are done, and the server's half can use their memory.
        grid.close()
        if not run.result.exists():
            aggregate(run, given, progress)

    return app
