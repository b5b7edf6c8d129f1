"""`fedgen client`."""

from contextlib import nullcontext
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from fedgen import files
from fedgen.cli.arguments import Overrides
from fedgen.cli.output import say
from fedgen.cli.progress import reporting
from fedgen.config.limits import Limits
from fedgen.errors import FedgenError
from fedgen.progress import Notice

_CHECK_PATIENCE = 5.0


def _with_limits(command: Any) -> Any:
    """Give the command an option for each of the `Limits`, in place of its last parameter."""
    options = []
    for name, field in Limits.model_fields.items():
        option = typer.Option(f"--{name.replace('_', '-')}", metavar=field.title, help=field.description)
        default = None if field.is_required() or field.default == [] else field.default
        kind: Any = Annotated[field.annotation, option]
        options.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind))
    own = list(signature(command).parameters.values())[:-1]
    command.__signature__ = Signature([*own, *options])
    return command


@_with_limits
def command(
    kit: Annotated[Path, typer.Argument(metavar="DIR/sites/NAME", help="The kit from the coordinator.")],
    overrides: Overrides = None,
    data: Annotated[str | None, typer.Option(metavar="SOURCE", help="This site's labelled images.")] = None,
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
        typer.Option(
            metavar="FILE", help="Wait for the classifier; save it and its companions. --data is optional."
        ),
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
    **allowed: Any,
) -> None:
    """Train on this site's images and send one release. The same command carries on after a stop.

    \b
    Example:
      fedgen client kit --data scans --max-epsilon 10
    """
    only_fetch = fetch is not None and data is None and not check
    if data is None and not only_fetch:
        raise FedgenError("--data is missing; give this site's images.")
    if allowed["max_epsilon"] is None and not only_fetch:
        raise FedgenError("--max-epsilon is missing; state the total ε that this site allows, such as 10.")
    if release_to and fetch:
        raise FedgenError("--release-to makes no connection, so --fetch cannot go with it; give one.")
    limits = None if only_fetch else Limits(**{key: one for key, one in allowed.items() if one is not None})

    with reporting(resumable=True) as progress:
        from fedgen.api import client, fetching, out_files
        from fedgen.federation.kits import read_site_kit
        from fedgen.federation.transport import Connection

        site_kit = read_site_kit(kit)
        if fetch:
            out_files.require_free(fetch, "classifier")
            files.require_writable(fetch)
        member = None
        companions = fetching.free_companions(fetch, progress) if fetch else {}
        if data is not None and limits:
            folder = state or files.state_folder()
            member = client.join(
                site_kit,
                data,
                overrides or (),
                limits,
                folder,
                progress,
                start_over=start_over,
                dry_run=check,
            )
        find_reading = fetching.keep_reading if member and not check else fetching.known_reading
        reading = find_reading(site_kit, overrides or ())
        patience = _CHECK_PATIENCE if check and timeout is None else timeout
        line = (
            None if release_to else Connection(site_kit, address=server, patience=patience, progress=progress)
        )
        with line or nullcontext():
            if member and check:
                is_open = client.check(member, line, progress)
                outcome = (
                    "Ready; nothing was spent." if is_open else "The server has this site's release already."
                )
            elif member and release_to:
                client.release_to(member, release_to)
                outcome = f"Wrote the release to {release_to}"
            elif member and line:
                client.take_part(member, line, progress)
                outcome = f"The server has stored the release of {site_kit.name}."
                if fetch:
                    progress(Notice(outcome))
            if fetch and line and not check:
                fetching.fetch_classifier(line, fetch, reading, progress)
                outcome = f"Wrote the classifier to {fetch}"
                # The server may leave once the classifier is fetched, so this does not wait for it.
                with Connection(
                    site_kit, address=server, patience=_CHECK_PATIENCE, progress=progress
                ) as brief:
                    beside = fetching.fetch_companions(brief, companions, reading, progress)
                outcome += f", and beside it {', '.join(path.name for path in beside)}" if beside else ""
    say(outcome)
