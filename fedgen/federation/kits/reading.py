"""A kit, read and checked."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from cryptography import x509

from fedgen.config.loading import load_kit_settings
from fedgen.config.roster import Roster
from fedgen.config.settings import Job, Settings
from fedgen.errors import FedgenError
from fedgen.federation.kits.allow_list import ALLOW_LIST, LiveAllowList, is_site_name
from fedgen.federation.kits.certificates import common_name, federation_id, fingerprint
from fedgen.federation.kits.credentials import Credentials, read_credentials
from fedgen.federation.kits.facts import job_of
from fedgen.federation.kits.manifests import (
    MANIFEST,
    RESTORE,
    ROSTER,
    SETTINGS,
    Header,
    RosterFile,
    ServerManifest,
    SiteManifest,
    read_document,
)

Manifest = TypeVar("Manifest", ServerManifest, SiteManifest)
_PLACES = {"server": "server", "site": "sites/NAME"}


@dataclass(frozen=True)
class ServerKit:
    """`settings.data.model_fields_set` holds "source" only if the coordinator named one."""

    folder: Path
    federation: str
    hosts: tuple[str, ...]
    port: int
    settings: Settings
    credentials: Credentials = field(repr=False)
    allow_list: LiveAllowList = field(repr=False)

    def sites(self) -> tuple[str, ...]:
        """Those allowed at this moment."""
        return tuple(sorted(self.allow_list.current().allowed))

    def revoked(self) -> tuple[str, ...]:
        """Those revoked and not added again."""
        allow_list = self.allow_list.current()
        return tuple(sorted(allow_list.revoked.keys() - allow_list.allowed.keys()))

    def rosters(self) -> tuple[Roster, ...]:
        return tuple(one.roster for one in self.allow_list.current().rosters)

    def admits(self, certificate: x509.Certificate) -> bool:
        return self.allow_list.current().allowed.get(common_name(certificate)) == fingerprint(certificate)


@dataclass(frozen=True)
class SiteKit:
    folder: Path
    federation: str
    name: str
    host: str
    port: int
    job: Job
    credentials: Credentials = field(repr=False)

    def roster_file(self) -> RosterFile | None:
        return read_document(self.folder / ROSTER, RosterFile) if (self.folder / ROSTER).exists() else None


def read_server_kit(folder: Path) -> ServerKit:
    manifest, credentials = _open(folder, "server", ServerManifest)
    settings = load_kit_settings(folder / SETTINGS)
    job_of(settings, f"The settings in {folder / SETTINGS}")
    allow_list = LiveAllowList(folder / ALLOW_LIST, manifest.federation)
    allow_list.current()
    return ServerKit(
        folder, manifest.federation, manifest.hosts, manifest.port, settings, credentials, allow_list
    )


def read_site_kit(folder: Path) -> SiteKit:
    manifest, credentials = _open(folder, "site", SiteManifest)
    name = common_name(credentials.own.certificate)
    if not is_site_name(name):
        raise FedgenError(f"The certificate in {folder} does not name a site; {RESTORE}.")
    return SiteKit(folder, manifest.federation, name, manifest.host, manifest.port, manifest.job, credentials)


def _open(folder: Path, kind: str, schema: type[Manifest]) -> tuple[Manifest, Credentials]:
    wanted = f"give the folder {_PLACES[kind]} that `fedgen provision` wrote"
    if folder.is_file():
        raise FedgenError(f"{folder} is a file, not a kit; unpack it if it is an archive, and {wanted}.")
    if not (folder / MANIFEST).exists():
        raise FedgenError(f"There is no kit in {folder}; {wanted}.")
    found = read_document(folder / MANIFEST, Header).kind
    if found != kind and found in _PLACES:
        raise FedgenError(f"{folder} is a {found}'s kit, not a {kind}'s; {wanted}.")
    manifest = read_document(folder / MANIFEST, schema)
    credentials = read_credentials(folder, kind)
    if federation_id(credentials.authority) != manifest.federation:
        raise FedgenError(f"{folder} mixes the files of two federations; {RESTORE}.")
    return manifest, credentials
