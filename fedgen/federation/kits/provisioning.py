"""Founding a federation, and adding and revoking its sites. A running server sees a change at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from fedgen.config.base import FORMAT, SiteName
from fedgen.config.loading import carrying_on, flat, load_kit_settings
from fedgen.config.migrations import upgrade_job
from fedgen.config.settings import Settings
from fedgen.errors import FedgenError
from fedgen.federation.kits.addresses import public_host
from fedgen.federation.kits.allow_list import ALLOW_LIST, AllowList, check_names
from fedgen.federation.kits.certificates import Identity, federation_id, new_authority
from fedgen.federation.kits.credentials import AUTHORITY, identity_files, read_identity, write_identity
from fedgen.federation.kits.facts import job_of
from fedgen.federation.kits.manifests import (
    LARGEST,
    MANIFEST,
    MAX_HOSTS,
    SETTINGS,
    Document,
    Host,
    Port,
    ServerManifest,
    SiteManifest,
    read_document,
    write_document,
)
from fedgen.federation.kits.writing import (
    existing_site,
    locked,
    site_manifest,
    write_server_kit,
    write_site_kit,
)
from fedgen.files import remove_partial
from fedgen.formatting import listing

_ORDER = Path("authority", "provision.json")


class _Order(Document):
    """What was asked for. It is stored first, so that a repeat can tell its own leavings from other files."""

    finished: bool = False
    hosts: tuple[Host, ...]
    port: Port
    sites: tuple[SiteName, ...]
    settings: Annotated[Settings, BeforeValidator(upgrade_job)]
    began_in: int = 1

    def terms(self) -> dict[str, object]:
        return {"--host": self.hosts, "--port": self.port, "--sites": self.sites} | flat(self.settings)


def is_provisioned(folder: Path) -> bool:
    return (folder / _ORDER).exists() and read_document(folder / _ORDER, _Order).finished


def as_provisioned(folder: Path, settings: Settings) -> Settings:
    """What the words of these settings meant when the kits in `folder`, if any, were begun."""
    if not (folder / _ORDER).exists():
        return settings
    earlier = read_document(folder / _ORDER, _Order)
    return carrying_on(settings, earlier.settings, earlier.began_in)


def provision(
    folder: Path, settings: Settings, hosts: Sequence[str], port: int, sites: Sequence[str] | None
) -> None:
    """Sites dial the first of `hosts`. A repeat finishes an interrupted call, and else changes nothing.

    `sites` is None where all will make their own keys.
    """
    if sites is not None:
        check_names(sites)
    began_in = read_document(folder / _ORDER, _Order).began_in if (folder / _ORDER).exists() else FORMAT
    order = _order(as_provisioned(folder, settings), hosts, port, sites or (), began_in)
    if _is_done(folder, order):
        return
    with locked(folder):
        if not _is_done(folder, order):
            write_document(folder / _ORDER, order)
            _write_kits(folder, order)
            write_document(folder / _ORDER, order.model_copy(update={"finished": True}))


def _order(
    settings: Settings, hosts: Sequence[str], port: int, sites: Sequence[str], began_in: int
) -> _Order:
    job_of(settings)
    distinct = tuple(dict.fromkeys(map(public_host, hosts)))
    if not 1 <= len(distinct) <= MAX_HOSTS:
        raise FedgenError(f"The server has {len(distinct)} hosts; give 1 to {MAX_HOSTS} names or addresses.")
    if not 1 <= port <= 65535:
        raise FedgenError(f"The port cannot be {port}; give one from 1 to 65535, such as 8443.")
    order = _Order(
        hosts=distinct, port=port, sites=tuple(sorted(sites)), settings=settings, began_in=began_in
    )
    if len(order.model_dump_json(indent=2).encode()) > LARGEST // 4:
        raise FedgenError("The settings are too large for a kit; shorten the names in data.classes.")
    return order


def _is_done(folder: Path, order: _Order) -> bool:
    """Refuses a folder that holds anything of another order."""
    taken = [path for path in _files(folder, order.sites) if path.exists()]
    if not (folder / _ORDER).exists():
        if taken:
            raise FedgenError(
                f"{taken[0]} already exists, and nothing is overwritten; choose another folder."
            )
        return False
    earlier = read_document(folder / _ORDER, _Order)
    before = earlier.terms()
    if other := next((key for key, value in order.terms().items() if value != before[key]), None):
        remedy = "use --add or --revoke" if other == "--sites" and earlier.finished else "repeat that command"
        raise FedgenError(
            f"{folder} was provisioned with a different {other}; {remedy}, or choose another folder."
        )
    return earlier.finished


def _files(folder: Path, sites: Sequence[str]) -> list[Path]:
    server = folder / "server"
    paths = [*identity_files(folder / "authority", AUTHORITY), server / SETTINGS, server / ALLOW_LIST]
    for kit, role in [(server, "server"), *((folder / "sites" / name, "site") for name in sites)]:
        paths += [kit / MANIFEST, identity_files(kit, AUTHORITY)[0], *identity_files(kit, role)]
    return paths


def _write_kits(folder: Path, order: _Order) -> None:
    home = folder / "authority"
    remove_partial(home)
    if not identity_files(home, AUTHORITY)[0].exists():
        write_identity(home, AUTHORITY, new_authority())
    authority = read_identity(home, AUTHORITY)
    federation = federation_id(authority.certificate)
    server = ServerManifest(federation=federation, hosts=order.hosts, port=order.port)
    manifest = site_manifest(server, order.settings.job())
    allowed = {}
    for name in order.sites:
        kit = folder / "sites" / name
        allowed[name] = existing_site(kit, name, federation) or write_site_kit(kit, name, authority, manifest)
    if not (folder / "server" / MANIFEST).exists():
        allow_list = AllowList(federation=federation, allowed=allowed)
        write_server_kit(folder / "server", authority, server, order.settings, allow_list)


@contextmanager
def issuing(folder: Path) -> Iterator[tuple[Identity, ServerManifest, SiteManifest]]:
    """What it takes to write sites' kits. They take their job from the server's settings as those are now."""
    server = server_folder(folder)
    home = folder / "authority"
    if not identity_files(home, AUTHORITY)[1].exists():
        raise FedgenError(
            f"There is no authority's key in {home}; add sites where the kits were provisioned."
        )
    with locked(folder):
        manifest = read_document(server / MANIFEST, ServerManifest)
        authority = read_identity(home, AUTHORITY)
        if federation_id(authority.certificate) != manifest.federation:
            raise FedgenError(f"{home} and {server} belong to different federations; restore the right one.")
        job = job_of(load_kit_settings(server / SETTINGS), f"The settings in {server / SETTINGS}")
        yield authority, manifest, site_manifest(manifest, job)


def add_sites(folder: Path, names: Sequence[str]) -> None:
    with issuing(folder) as (authority, server, manifest):
        allow_list = read_document(folder / "server" / ALLOW_LIST, AllowList)
        check_names(names, [*allow_list.allowed, *allow_list.revoked])
        if present := [name for name in names if name in allow_list.allowed]:
            raise FedgenError(
                f"The federation already has {listing(present)}; to replace a site's kit, revoke it first."
            )
        found = {name: existing_site(folder / "sites" / name, name, server.federation) for name in names}
        added = {
            name: old
            if old and old not in allow_list.revoked.get(name, ())
            else write_site_kit(folder / "sites" / name, name, authority, manifest)
            for name, old in found.items()
        }
        write_document(folder / "server" / ALLOW_LIST, allow_list.adding(added))


def revoke_sites(folder: Path, names: Sequence[str]) -> None:
    """Needs only the allow-list, so that neither a missing authority nor bad settings can delay it."""
    path = server_folder(folder) / ALLOW_LIST
    check_names(names)
    with locked(folder):
        allow_list = read_document(path, AllowList)
        if unknown := [
            name for name in names if name not in allow_list.allowed and name not in allow_list.revoked
        ]:
            raise FedgenError(
                f"The federation has no site {listing(unknown)}; "
                f"its sites are {listing(sorted(allow_list.allowed)) or 'all revoked'}."
            )
        write_document(path, allow_list.revoking(names))


def server_folder(folder: Path) -> Path:
    if not (folder / "server" / MANIFEST).exists():
        raise FedgenError(
            f"There is no server's kit in {folder / 'server'}; give the folder that `fedgen provision` wrote."
        )
    return folder / "server"
