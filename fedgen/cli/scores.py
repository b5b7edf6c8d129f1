"""`fedgen send-scores` and `fedgen pool-scores`."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from fedgen import files
from fedgen.cli.arguments import AsJson, Overrides
from fedgen.cli.output import say, table
from fedgen.cli.progress import reporting
from fedgen.cli.trained import with_interval
from fedgen.config.limits import Limits


def send(
    kit: Annotated[Path, typer.Argument(metavar="KIT", help="This site's kit.")],
    classifier: Annotated[Path, typer.Argument(metavar="CLASSIFIER", help="As this site fetched it.")],
    data: Annotated[str, typer.Option(metavar="SOURCE", help="This site's images, with a test split.")],
    max_epsilon: Annotated[
        float, typer.Option(metavar="E", help="The total ε that this site allows, with its release's.")
    ],
    overrides: Overrides = None,
    epsilon: Annotated[float, typer.Option(metavar="E", help="What the scores cost.")] = 1,
    max_delta: Annotated[float, typer.Option(metavar="D", help="The total δ.")] = Limits.model_fields[
        "max_delta"
    ].default,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Holds the ledger. By default, your state folder.")
    ] = None,
    release_to: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write them; do not connect.")
    ] = None,
    server: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Dial this address instead.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Give up on an unreachable server.")
    ] = 60,
    require_group: Annotated[
        bool, typer.Option("--require-group", help="Send them only if every image names its person.")
    ] = False,
    start_over: Annotated[
        bool, typer.Option("--start-over", help="Pay anew, for other images or another ε.")
    ] = False,
) -> None:
    """Tell the coordinator how well the classifier does here, as a noised confusion matrix. It is charged.

    \b
    Example:
      fedgen send-scores kit north.safetensors --data scans --max-epsilon 11
    """
    limits = Limits(
        max_epsilon=max_epsilon, epsilon=epsilon, max_delta=max_delta, require_group=require_group
    )
    with reporting(resumable=True) as progress:
        from fedgen.api.send_scores import send_scores
        from fedgen.federation.kits import read_site_kit
        from fedgen.federation.transport import Connection

        own = read_site_kit(files.user_path(kit))
        route = (
            nullcontext(files.user_path(release_to))
            if release_to
            else Connection(own, address=server, patience=timeout, progress=progress)
        )
        with route as to:
            folder = state or files.state_folder()
            send_scores(
                own,
                files.user_path(classifier),
                data,
                overrides or (),
                limits,
                folder,
                to,
                progress,
                start_over=start_over,
            )
    say(f"Wrote the scores to {release_to}" if release_to else f"The server has the scores of {own.name}.")


def pool(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")],
    scores: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE ...]", help="From `fedgen send-scores --release-to`."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add sites' scores to the run's report, and print what all of them show together."""
    from fedgen.api.pool_scores import pool_scores
    from fedgen.runs.sent_scores import in_words

    pooled = pool_scores(run, scores or [])
    if as_json:
        typer.echo(json.dumps({"format": 1} | pooled))
        return
    rows = (
        (
            one["name"],
            f"{one['units']:,.0f}",
            with_interval(one, "sensitivity"),
            with_interval(one, "specificity"),
        )
        for one in pooled["classes"]
    )
    table(("Class", "Scored, with noise", "Sensitivity", "Specificity"), rows)
    say(f"{in_words(pooled)} The 95% intervals include the noise.")
