"""`fedgen request`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedgen.cli.output import say
from fedgen.files import user_path


def command(
    kit: Annotated[Path, typer.Argument(metavar="KIT", help="This site's kit, or a new folder for it.")],
    name: Annotated[str | None, typer.Option(help="A new site's name in the federation.")] = None,
) -> None:
    """Make this site's own key, and a request for its certificate. The same steps renew one.

    \b
    Example:
      fedgen request kit --name east
    """
    from fedgen.federation.kits.signing import write_request

    path, fingerprint = write_request(user_path(kit), name)
    say(f"Send {path} to the coordinator. The key stays here, and has the fingerprint {fingerprint}.")
    say(f"The coordinator runs:\n  fedgen provision DIR --sign {shlex.quote(path.name)}")
    say(f"Copy the three files that come back into {kit}.")
