"""`fedgen client`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from fedgen import files
from fedgen.cli.arguments import Overrides
from fedgen.cli.output import say
from fedgen.cli.progress import reporting
from fedgen.config.limits import Limits
from fedgen.errors import FedgenError
from fedgen.progress import Notice

_CHECK_PATIENCE = 5.0


def command(
    kit: Annotated[Path, typer.Argument(metavar="DIR/sites/NAME", help="The kit from the coordinator.")],
    overrides: Overrides = None,
    data: Annotated[str | None, typer.Option(metavar="SOURCE", help="This site's labelled images.")] = None,
    max_epsilon: Annotated[
        float | None,
        typer.Option(metavar="E", help="The total ε that you allow, over all jobs in the ledger."),
    ] = None,
    max_delta: Annotated[float, typer.Option(metavar="D", help="The total δ.")] = Limits.max_delta,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Holds the ledger. By default, your state folder.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Test the kit, connection, data and budget; spend nothing.")
    ] = False,
    release_to: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the release for the kit's job; do not connect.")
    ] = None,
    fetch: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Wait for the classifier and save it. Without --data, only that."),
    ] = None,
    server: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Dial this address, such as a tunnel's, instead.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Give up on an unreachable server. By default, never."),
    ] = None,
    start_over: Annotated[
        bool, typer.Option("--start-over", help="Pay anew for an unfinished job whose images have changed.")
    ] = False,
    allow_non_private: Annotated[
        bool, typer.Option("--allow-non-private", help="Accept a job with privacy off or seeded noise.")
    ] = False,
    require_group: Annotated[
        bool, typer.Option("--require-group", help="Refuse a job that protects records, and not people.")
    ] = False,
    allow_strategy: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Accept this strategy besides feddiff.")
    ] = None,
    allow_denoiser: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Import and train this denoiser, if the job names it."),
    ] = None,
    max_parameters: Annotated[
        int, typer.Option(min=0, metavar="N", help="The largest model to train.")
    ] = Limits.max_parameters,
    max_steps: Annotated[
        int, typer.Option(min=0, metavar="N", help="The longest training to accept.")
    ] = Limits.max_steps,
) -> None:
    """Train on this site's images and send one release. The same command carries on after a stop.

    \b
    Example:
      fedgen client kit --data scans --max-epsilon 10
    """
    only_fetch = fetch is not None and data is None and not check
    if data is None and not only_fetch:
        raise FedgenError("--data is missing; give this site's images.")
    if max_epsilon is None and not only_fetch:
        raise FedgenError("--max-epsilon is missing; state the total ε that this site allows, such as 10.")
    if release_to and fetch:
        raise FedgenError("--release-to makes no connection, so --fetch cannot go with it; give one.")
    limits = None
    if max_epsilon is not None:
        strategies = tuple(name for names in allow_strategy or () for name in names.split(","))
        limits = Limits(
            max_epsilon,
            max_delta,
            max_parameters,
            max_steps,
            allow_non_private,
            strategies,
            require_group,
            allow_denoiser,
        )

    with reporting(resumable=True) as progress:
        from fedgen.api import membership, outputs, participation
        from fedgen.federation.kits import read_site_kit
        from fedgen.federation.transport import Connection

        site_kit = read_site_kit(kit)
        if fetch:
            outputs.require_free(fetch, "classifier")
            files.require_writable(fetch)
        member = None
        if data is not None and limits:
            folder = state or files.state_folder()
            member = membership.join(
                site_kit,
                data,
                overrides or (),
                limits,
                folder,
                progress,
                start_over=start_over,
                dry_run=check,
            )
        patience = _CHECK_PATIENCE if check and timeout is None else timeout
        line = (
            None if release_to else Connection(site_kit, address=server, patience=patience, progress=progress)
        )
        with line or nullcontext():
            if member and check:
                membership.check(member, line, progress)
                outcome = "Ready; nothing was spent."
            elif member and release_to:
                participation.release_to(member, release_to)
                outcome = f"Wrote the release to {release_to}"
            elif member and line:
                participation.take_part(member, line, progress)
                outcome = f"The server has stored the release of {site_kit.name}."
                if fetch:
                    progress(Notice(outcome))
            if fetch and line and not check:
                participation.fetch_classifier(line, fetch, progress)
                outcome = f"Wrote the classifier to {fetch}"
    say(outcome)
