"""The `fedgen` command: parse, call the library, print. Commands import the library only when they run."""

import atexit
import gc
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from fedgen.cli import (
    adapt,
    bench,
    client,
    convert,
    data,
    flower,
    plan,
    pretrain,
    privacy,
    provision,
    request,
    roster,
    run,
    scores,
    server,
    trained,
)
from fedgen.cli.arguments import PlainCommand
from fedgen.cli.output import printable
from fedgen.errors import OUT_OF_MEMORY, FedgenError, is_out_of_memory
from fedgen.garbage import collect_old_objects_rarely

app = typer.Typer(
    help="One-shot federated learning with differentially private diffusion models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run", cls=PlainCommand)(run.command)
app.command("data", cls=PlainCommand)(data.command)
app.command("predict", cls=PlainCommand)(trained.predict)
app.command("evaluate", cls=PlainCommand)(trained.evaluate)
app.command("adapt", cls=PlainCommand)(adapt.command)
app.command("plan", cls=PlainCommand)(plan.command)
app.command("sample", cls=PlainCommand)(trained.sample)
app.command("provision", cls=PlainCommand)(provision.command)
app.command("request", cls=PlainCommand)(request.command)
app.command("roster", cls=PlainCommand)(roster.command)
app.command("server", cls=PlainCommand)(server.server)
app.command("client", cls=PlainCommand)(client.command)
app.command("status", cls=PlainCommand)(server.status)
app.command("aggregate", cls=PlainCommand)(server.aggregate)
app.command("send-scores", cls=PlainCommand)(scores.send)
app.command("pool-scores", cls=PlainCommand)(scores.pool)
app.command("flower", cls=PlainCommand)(flower.command)
app.command("pretrain", cls=PlainCommand)(pretrain.command)
app.command("convert", cls=PlainCommand)(convert.command)
app.command("bench", cls=PlainCommand)(bench.command)
app.add_typer(privacy.app, name="privacy")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fedgen {version('fedgen')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # On leaving, Python would search all of torch's objects for garbage, which takes about a second.
    atexit.register(gc.freeze)
    collect_old_objects_rarely()
    for stream in (sys.stdout, sys.stderr):
        # A console that cannot show ε, or a class's name, should not end the run.
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="fedgen")
    except FedgenError as error:
        typer.echo(printable(f"Error: {error}"), err=True)
        sys.exit(2)
    except OSError as error:
        place = f" at {error.filename}" if error.filename else ""
        typer.echo(
            printable(f"Error: Reading or writing failed{place}: {error.strerror or error}."), err=True
        )
        # Python would report the failure again when it flushes standard output on leaving.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        typer.echo(f"Error: {OUT_OF_MEMORY}.", err=True)
        sys.exit(2)
