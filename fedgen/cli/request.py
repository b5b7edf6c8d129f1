"""`fedgen request`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedgen.cli.output import say
from fedgen.cli.progress import reporting
from fedgen.files import state_folder, user_path


def command(
    kit: Annotated[Path, typer.Argument(metavar="KIT", help="This site's kit, or a new folder for it.")],
    name: Annotated[str | None, typer.Option(help="A new site's name in the federation.")] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="As for `fedgen client`. It notes that the key is your own."),
    ] = None,
) -> None:
    """Make this site's own key, and a request for its certificate. The same steps renew one.

    \b
    Example:
      fedgen request kit --name east
    """
    from fedgen.federation.kits.signing import write_request

    with reporting() as progress:
        path, fingerprint = write_request(user_path(kit), name, user_path(state or state_folder()), progress)
    say(f"Send {path} to the coordinator. The key stays here, and has the fingerprint {fingerprint}.")
    say(f"The coordinator runs:\n  fedgen provision DIR --sign {shlex.quote(path.name)}")
    say(f"Copy the files that come back into {kit}.")
