"""`fedgen flower`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from fedgen.cli.arguments import Words, settings_from
from fedgen.cli.progress import reporting


def command(
    words: Words = None,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run's folder.")] = Path("runs/flower/run"),
) -> None:
    """Simulate a federation in Flower's own simulator, held to this machine and this user.

    \b
    Example:
      fedgen flower partition.clients=3 partition.scheme=by_class --out runs/flower/simulated
    """
    settings = settings_from(words)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that Flower's processes are stopped too
    with reporting(resumable=True) as progress:
        from fedgen.api.flower.simulator import run_in_flower
        from fedgen.cli import results

        result = run_in_flower(settings, out, progress)
    results.print_result(result)
