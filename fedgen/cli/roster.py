"""`fedgen roster`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedgen.cli.arguments import AsJson
from fedgen.cli.output import say, table
from fedgen.files import user_path

if TYPE_CHECKING:
    from fedgen.federation.kits.manifests import RosterFile


def command(
    kit: Annotated[Path, typer.Argument(metavar="KIT", help="A site's kit, or the server's.")],
    as_json: AsJson = False,
) -> None:
    """Print the sites that would share their noise, and the fingerprint that their owners compare.

    \b
    Example:
      fedgen roster kit
    """
    from fedgen.federation.kits.rosters import rosters_in

    rosters, site = rosters_in(user_path(kit))
    if as_json:
        found = [
            {"fingerprint": one.roster.fingerprint, "run": one.run} | one.roster.model_dump()
            for one in rosters
        ]
        typer.echo(json.dumps({"format": 1, "rosters": found}))
        return
    for one in rosters:
        say_roster(one)
    if site:
        say(
            "Compare the whole fingerprint, and the run if you answer by file, with the owner of every "
            "other site, by telephone or in person. The coordinator could invent sites, so never take it "
            "from the coordinator alone. If all agree, give it to `fedgen client --roster`; with --check, "
            "that says what you would be trusting."
        )


def say_roster(listed: "RosterFile") -> None:
    from fedgen.federation.kits.signing import key_fingerprint
    from fedgen.privacy.masking import public_keys

    roster = listed.roster
    rows = ((name, key_fingerprint(key)) for name, key in public_keys(roster).items())
    table(("Site", "Key"), rows, left=(0, 1))
    say(f"Trusted:     {roster.honest:,} of the {len(roster.sites):,} sites")
    say(f"Fingerprint: {roster.fingerprint}")
    say(f"Run:         {listed.run[:8]}, for --release-to")
