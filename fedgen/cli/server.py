"""`fedgen server` and `fedgen aggregate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedgen.cli.arguments import AsJson, Overrides
from fedgen.cli.output import say, table
from fedgen.cli.progress import reporting
from fedgen.formatting import at_most, listing

Out = Annotated[Path, typer.Option(metavar="RUN", help="The run's folder.")]


def server(
    kit: Annotated[Path, typer.Argument(metavar="DIR/server", help="The kit from `fedgen provision`.")],
    out: Out,
    overrides: Overrides = None,
    bind: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Where to listen, apart from the public name.")
    ] = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="When finished, go on offering the classifier until Ctrl-C.")
    ] = False,
) -> None:
    """Collect the sites' releases and train the classifier. The same command carries on after a stop.

    \b
    Each RUN is a new job, which the sites charge to their budgets. On the same RUN, the server's own
    settings may change and late sites may join, at no cost to the others. Examples:
      fedgen server federation/server --out runs/first
      fedgen server federation/server --out runs/first server.deadline=3600 server.quorum=2
    """
    with reporting(resumable=True, timestamps=True) as progress:
        from fedgen.api.server import serve
        from fedgen.cli.results import print_result

        result = serve(kit, out, overrides or (), progress, bind=bind, stay=stay)
    print_result(result)


def status(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")], as_json: AsJson = False
) -> None:
    """Print each site's state, while the server runs or after."""
    from fedgen.runs.status import status

    found = status(run)
    if as_json:
        typer.echo(json.dumps(found))
        return
    stage = found["stage"]
    if stage == "collecting" and found["rounds"] > 1:
        stage += f" round {found['round']} of {found['rounds']}"
    say(f"{found['path']}: {stage}; the server is {'running' if found['running'] else 'not running'}\n")
    if found["keeps_earlier_result"]:
        say("That is of a change which is not finished. The earlier result is still in the folder.\n")
    rows = (
        (
            site["name"],
            site["status"],
            site["since"] or "",
            at_most(site["epsilon"]) if site["epsilon"] else "",
        )
        for site in found["sites"]
    )
    table(("Site", "Status", "Since", "ε"), rows, left=range(3))
    if found["awaited"]:
        say(f"Awaited: {listing(found['awaited'])}")
    for notice in found["notices"]:
        say(notice)


def aggregate(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="RELEASE ... [CONFIG.yaml] [KEY=VALUE ...]",
            help="Release files, or folders or runs that hold them; then settings for the server's half.",
        ),
    ],
    out: Out,
) -> None:
    """Train the classifier from release files. It needs no network and costs no privacy.

    \b
    Example:
      fedgen aggregate runs/first late-site.safetensors data.test=scans/test --out runs/second
    """
    overrides = [word for word in words if "=" in word and not Path(word).exists()]
    named = [word for word in words if word not in overrides]
    config = next((word for word in named if word.endswith((".yaml", ".yml"))), None)
    with reporting(resumable=True) as progress:
        from fedgen.api.aggregate import aggregate_files
        from fedgen.cli.results import print_result

        result = aggregate_files(
            [Path(word) for word in named if word != config], config, overrides, out, progress
        )
    print_result(result)
