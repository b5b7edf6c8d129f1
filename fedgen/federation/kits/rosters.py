"""Fixing a roster, reading it from a kit, and telling an owner what it means to agree to it."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from fedgen.config.effects import refuse_idle
from fedgen.config.loading import changed, load_kit_settings
from fedgen.config.roster import Roster, honest_among
from fedgen.errors import FedgenError
from fedgen.federation.kits.allow_list import ALLOW_LIST, AllowList, check_names
from fedgen.federation.kits.facts import job_of
from fedgen.federation.kits.manifests import ROSTER, SETTINGS, RosterFile, read_document, write_document
from fedgen.federation.kits.provisioning import server_folder
from fedgen.federation.kits.reading import read_site_kit
from fedgen.federation.kits.writing import locked, write_settings
from fedgen.formatting import counted, listing
from fedgen.privacy.masking import encoded


def fix_roster(
    folder: Path, names: Sequence[str], honest: int | None, *, new_job: bool
) -> tuple[RosterFile, list[Roster]]:
    """It turns shared noise on. Gives the roster, and those that it replaces because they overlap it.

    The same sites keep their H unless it is stated. A repeat changes nothing, unless it is for a `new_job`.
    """
    server = server_folder(folder)
    check_names(names)
    with locked(folder):
        allow_list = read_document(server / ALLOW_LIST, AllowList)
        if unknown := [name for name in names if name not in allow_list.allowed]:
            raise FedgenError(f"The federation has no site {listing(unknown)}; admit it with --sign first.")
        if issued := [name for name in names if name not in allow_list.own_keys]:
            raise FedgenError(
                f"The coordinator may know the key of {listing(issued)}, which therefore cannot share "
                "noise; have the site run `fedgen request KIT`, and give its request to --sign."
            )
        keys = {name: allow_list.own_keys[name] for name in names}
        if len({key[2:] for key in keys.values()}) < len(keys):
            raise FedgenError("Two of these sites have one key; have each run `fedgen request` for itself.")
        earlier = (one.roster.honest for one in allow_list.rosters if one.roster.sites.keys() == keys.keys())
        roster = Roster(sites=keys, honest=honest_among(len(names), honest or next(earlier, None)))
        settings = changed(
            load_kit_settings(server / SETTINGS), {"privacy.noise": "shared", "privacy.honest": None}
        )
        refuse_idle(settings)
        digest = job_of(settings).with_roster(roster).digest
        same = (
            one for one in allow_list.rosters if (one.roster, one.job) == (roster, digest) and not new_job
        )
        fixed = next(same, None) or RosterFile(roster=roster, run=secrets.token_hex(16), job=digest)
        kept = [one for one in allow_list.rosters if keys.keys().isdisjoint(one.roster.sites)]
        replaced = [one.roster for one in allow_list.rosters if one not in kept]
        write_settings(server, settings)
        write_document(server / ALLOW_LIST, allow_list.model_copy(update={"rosters": (*kept, fixed)}))
        for name in {name for old in replaced for name in old.sites} - keys.keys():
            (folder / "sites" / name / ROSTER).unlink(missing_ok=True)
        for name in names:
            write_document(folder / "sites" / name / ROSTER, fixed)
    return fixed, replaced


def stale_sites(folder: Path) -> list[str]:
    """Those that a roster lists with a key that has been revoked or renewed since."""
    allow_list = read_document(server_folder(folder) / ALLOW_LIST, AllowList)
    listed = (pair for one in allow_list.rosters for pair in one.roster.sites.items())
    return [name for name, key in listed if allow_list.own_keys.get(name) != key]


def rosters_in(kit: Path) -> tuple[tuple[RosterFile, ...], str | None]:
    """Of a site's kit, with that site's name; or of the server's kit, or the folder of all kits."""
    for folder in (kit, kit / "server"):
        if (folder / ALLOW_LIST).exists():
            if rosters := read_document(folder / ALLOW_LIST, AllowList).rosters:
                return rosters, None
            raise FedgenError(f"{kit} has no roster; fix one with `fedgen provision DIR --roster A,B,C`.")
    site = read_site_kit(kit)
    if (listed := site.roster_file()) is None:
        raise FedgenError(f"{kit} has no {ROSTER}; ask the coordinator for it.")
    if listed.roster.sites.get(site.name) != encoded(site.credentials.own.key.public_key()):
        raise FedgenError(
            f"The roster in {kit} does not list {site.name} with this kit's key; do not agree to it, and "
            "ask the coordinator to fix it anew."
        )
    return (listed,), site.name


def what_is_trusted(roster: Roster, site: str, run_by_file: str | None) -> list[str]:
    others = [name for name in roster.sites if name != site]
    spare = len(roster.sites) - roster.honest
    against = (
        f"It holds against the coordinator together with any {counted(spare, 'site')}, but not with more."
        if spare
        else "It holds against the coordinator, but not against any one of the sites."
    )
    charged = (
        f"A file is charged when it is written. It is for the run {run_by_file[:8]}, which the others must "
        "have too. If any of them never hands over its file, the charge is for a sum that nobody can read."
        if run_by_file
        else "This site is charged once the server says that all of the roster are ready. If one then never "
        "uploads, the charge is for a sum that nobody can read."
    )
    return [
        f"Shared noise: this site adds only a share of the noise on its sums, and trusts {listing(others)} "
        f"for the rest. The guarantee needs {roster.honest:,} of these {len(roster.sites):,} sites, this "
        "one among them, to run fedgen unchanged and keep their keys and state folders secret, now and "
        f"later. {against}",
        "The coordinator could invent sites, so compare the fingerprint that `fedgen roster` prints with "
        "every other owner, by another channel.",
        charged,
    ]
