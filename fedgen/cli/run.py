"""`fedgen run`."""

from pathlib import Path
from typing import Annotated

import typer

from fedgen.cli.arguments import Words, settings_from
from fedgen.cli.progress import reporting


def command(
    words: Words = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="The run's folder. By default under runs/, named by the settings."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the partition and the budget; train nothing.")
    ] = False,
) -> None:
    """Simulate a federation. The same command carries on an interrupted run.

    \b
    Examples:
      fedgen run
      fedgen run data.source=fashion-mnist privacy.epsilon=1 --out runs/strict
      fedgen run partition.clients=20 partition.alpha=0.1 --dry-run
    """
    settings = settings_from(words)
    with reporting(resumable=True) as progress:
        from fedgen.api.simulation.preparing import prepare
        from fedgen.api.simulation.running import run
        from fedgen.cli import results

        if dry_run:
            prepared = prepare(settings, progress)
        else:
            result = run(settings, out=out, progress=progress)
    if dry_run:
        results.print_preview(prepared)
    else:
        results.print_result(result)
