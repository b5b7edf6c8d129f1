"""`fedgen provision`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fedgen.cli.arguments import Words, settings_from
from fedgen.cli.output import say
from fedgen.cli.progress import reporting
from fedgen.cli.roster import say_roster
from fedgen.config.loading import given_values, load_kit_settings, load_settings
from fedgen.config.roster import honest_among
from fedgen.config.settings import Settings
from fedgen.errors import FedgenError
from fedgen.files import user_path
from fedgen.formatting import listing

_SITES_SHOWN = 10
_REOPENING = "If a run has ended, repeat the server's command on its folder, and it waits for the new sites."


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the kits are written.")],
    words: Words = None,
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The server's DNS names or IP addresses. Sites dial the first."),
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="The port that sites dial.")] = None,
    sites: Annotated[list[str] | None, typer.Option(metavar="A,B", help="The sites' names.")] = None,
    add: Annotated[
        list[str] | None, typer.Option(metavar="C,D", help="Later: issue kits to more sites.")
    ] = None,
    revoke: Annotated[
        list[str] | None, typer.Option(metavar="B", help="Later: shut these sites out.")
    ] = None,
    sign: Annotated[
        list[str] | None,
        typer.Option(metavar="A.csr,B.csr", help="Admit or renew sites that made their own keys."),
    ] = None,
    roster: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B,C", help="Later: let these sites share their noise, if their owners agree."
        ),
    ] = None,
    new_job: Annotated[
        bool, typer.Option("--new-job", help="With --roster: have its sites write new files, and pay again.")
    ] = False,
) -> None:
    """Write the kits of a real federation: one for the server and one for each site.

    \b
    Examples:
      fedgen provision kits data.source=demo --host localhost --port 8443 --sites a,b
      fedgen provision kits study.yaml --host fl.example.org --port 8443 --sites a,b
      fedgen provision kits --add c,d
      fedgen provision kits --sign e.csr
      fedgen provision kits --revoke b
      fedgen provision kits --roster e,f,g
    """
    folder = user_path(folder)
    founding = {"--host": host, "--port": port, "--sites": sites}
    if sign and (add or revoke):
        raise FedgenError("--sign cannot be combined with --add or --revoke; give one at a time.")
    if roster or new_job:
        if not roster:
            raise FedgenError("--new-job is for a roster; name its sites with --roster.")
        if sign or add or revoke or any(value is not None for value in founding.values()):
            raise FedgenError(
                "--roster takes only --new-job and privacy.honest; give it a command of its own."
            )
        _fix_roster(folder, _items(roster), _stated_honest(words), new_job)
    elif sign:
        from fedgen.federation.kits import signing

        keys = signing.read_requests([user_path(path) for path in _items(sign)])
        privacy = settings_from(words).privacy if host and port is not None else None
        if privacy and privacy.is_shared:
            honest_among(len(keys), privacy.honest)
        if host and port is not None:
            _found(folder, words, _items(host), port, _items(sites) or None)
        elif words or any(value is not None for value in founding.values()):
            raise FedgenError(
                "A new federation needs --host and --port, and a later --sign takes no settings."
            )
        _sign(folder, keys)
        if privacy and privacy.is_shared:
            _fix_roster(folder, list(keys), privacy.honest, new_job=False)
    elif add or revoke:
        if words or any(value is not None for value in founding.values()):
            raise FedgenError(
                "--add and --revoke take no settings, --host, --port or --sites; leave those out."
            )
        if add and revoke:
            raise FedgenError("--add and --revoke cannot be combined; revoke first, then add.")
        _change(folder, _items(add), _items(revoke))
    elif host and sites and port is not None:
        if settings_from(words).privacy.is_shared:
            raise FedgenError(
                "Shared noise needs keys that the coordinator never holds; have each site run `fedgen "
                "request`, and give --sign A.csr,B.csr in place of --sites."
            )
        _found(folder, words, _items(host), port, _items(sites))
    else:
        missing = " and ".join(option for option, value in founding.items() if value is None)
        raise FedgenError(
            f"A new federation needs {missing}, as in --host localhost --port 8443 --sites a,b."
        )


def _items(values: list[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",") if item.strip()]


def _found(
    folder: Path, words: list[str] | None, hosts: list[str], port: int, sites: list[str] | None
) -> None:
    from fedgen.api.public_facts import warn_of_delta, with_public_facts
    from fedgen.config.effects import refuse_idle
    from fedgen.federation import kits
    from fedgen.federation.kits.addresses import is_loopback, join

    settings = settings_from(words)
    repeated = kits.is_provisioned(folder)
    if not repeated:
        refuse_idle(settings)
    with reporting() as progress:
        settings = with_public_facts(kits.as_provisioned(folder, settings), progress, folder / "server")
    if ":" in settings.strategy:
        from fedgen.strategies import allow

        allow(settings.strategy)
    warn_of_delta(settings.privacy, lambda notice: say(getattr(notice, "text", "")))
    kits.provision(folder, settings, hosts, port, sites)
    sites = sites or []
    if settings.public.bundle:
        from fedgen.public.store import keep_in

        keep_in(folder / "server", settings.public.bundle)
    if repeated:
        say(f"{folder} is already provisioned with these settings; nothing was changed.")
        return
    kit = kits.read_server_kit(folder / "server")
    job = settings.job()
    say(f"Federation {kit.federation}: sites dial {join(kit.hosts[0], port)}.")
    if is_loopback(kit.hosts[0]):
        say("Only sites on the server's own machine can reach that address.")
    say("\nEvery site is told these public facts:")
    say(f"  data.classes   {listing(job.classes, 30)}")
    say(f"  data.size      {job.size[0]}×{job.size[1]}")
    say(f"  data.channels  {job.channels}")
    if job.codec.weights:
        say(f"  codec.weights  {job.codec.weights}")
    say(f"\nKeep {folder / 'authority'} to yourself; it is needed to add sites and to renew certificates.")
    say(f"Put {kit.folder} on the server, and run there:")
    own = {"strategy": job.strategy, "denoiser.kind": job.denoiser.kind}
    named = [f"{key}={value}" for key, value in own.items() if ":" in value]
    say(f"  fedgen server {shlex.join([str(kit.folder), *named])} --out RUN")
    _say_hand_out(folder, sites, settings)


def _change(folder: Path, added: list[str], revoked: list[str]) -> None:
    from fedgen.federation import kits
    from fedgen.federation.kits.manifests import SETTINGS

    if revoked:
        kits.revoke_sites(folder, revoked)
        say(f"Revoked {listing(revoked)}. A release already sent is used only if collection had ended.")
        _say_stale_rosters(folder)
    else:
        kits.add_sites(folder, added)
        say(f"Added {listing(added)}.")
        _say_hand_out(folder, added, load_kit_settings(folder / "server" / SETTINGS))
        say(_REOPENING)
    _say_copy_list(folder)


def _sign(folder: Path, keys: dict[str, Any]) -> None:
    from fedgen.federation.kits import signing

    known = [name for name in keys if (folder / "sites" / name / "site.crt").exists()]
    if signing.sign(folder, keys):
        say(f"Renewed the server's certificate too; restart the server from {folder / 'server'}.")
    for name, key in keys.items():
        done = f"REPLACED the certificate of {name!r}" if name in known else f"Signed {name!r}"
        say(f"{done}. Check with the site that its key is {signing.key_fingerprint(key)}.")
        say(f"  Send it the files in {folder / 'sites' / name}; they are no secret.")
    say(f"A site's earlier certificate is no longer accepted. {_REOPENING}" if known else _REOPENING)
    _say_stale_rosters(folder)
    _say_copy_list(folder)


def _say_stale_rosters(folder: Path) -> None:
    from fedgen.federation.kits.rosters import stale_sites

    if stale := stale_sites(folder):
        say(f"Warning: a roster lists a key that {listing(stale)} no longer has; fix it anew with --roster.")


def _stated_honest(words: list[str] | None) -> int | None:
    given = given_values(None, words or ())
    if given.keys() - {"privacy.honest"}:
        raise FedgenError("Of the settings, --roster takes only privacy.honest; leave the others out.")
    return load_settings(given | {"privacy.noise": "shared"}).privacy.honest


def _fix_roster(folder: Path, names: list[str], honest: int | None, new_job: bool) -> None:
    from fedgen.api.public_facts import warn_of_trust
    from fedgen.federation.kits.manifests import ROSTER
    from fedgen.federation.kits.rosters import fix_roster

    fixed, replaced = fix_roster(folder, names, honest, new_job=new_job)
    say("")
    say_roster(fixed)
    warn_of_trust(len(names), fixed.roster.honest, lambda notice: say(getattr(notice, "text", "")))
    if left := sorted({name for old in replaced for name in old.sites} - set(names)):
        say(f"It replaces an earlier roster, so {listing(left)} would now answer with local noise.")
    say(f"Send each of these sites {ROSTER} from its folder in {folder / 'sites'}, to put in its kit.")
    say("Each owner runs `fedgen roster KIT`, and takes part with `fedgen client ... --roster FINGERPRINT`.")
    server = folder / "server"
    say(
        f"The settings in {server} now have privacy.noise=shared. Restart a server that began without that, "
        "and if it runs from a copy of its kit, copy settings.yaml and sites.json into that."
    )


def _say_copy_list(folder: Path) -> None:
    from fedgen.federation.kits.allow_list import ALLOW_LIST

    say(
        f"If the server runs from a copy of its kit, copy {folder / 'server' / ALLOW_LIST} into it; "
        "no restart is needed."
    )


def _say_hand_out(folder: Path, sites: Sequence[str], settings: Settings) -> None:
    if sites:
        say("Send each site its own folder, privately, as it holds a key. The site then runs:")
    for name in sites[:_SITES_SHOWN]:
        say(f"  fedgen client {shlex.quote(str(folder / 'sites' / name))} --data SOURCE --max-epsilon E")
    if len(sites) > _SITES_SHOWN:
        say(f"  and likewise {len(sites) - _SITES_SHOWN:,} more")
    if settings.strategy != "feddiff":
        say(f"Each adds --allow-strategy {settings.strategy}.")
    if settings.codec.weights:
        say(f"Each adds codec.model=..., to name its own copy of the encoder {settings.codec.model}.")
    if settings.privacy.unit == "record":
        say("The job protects each image, so a site whose data names people will stop before it spends.")
    else:
        say("Each checks with --check that its people are found, and otherwise adds data.group=....")
    if settings.data.window or settings.data.range:
        say("The kits do not hold data.window or data.range; tell the sites to add yours.")
