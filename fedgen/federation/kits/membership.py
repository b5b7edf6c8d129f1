"""Adding and revoking sites. A server that runs from the same folder sees the change at its next call."""

from collections.abc import Sequence
from pathlib import Path

from fedgen.errors import FedgenError
from fedgen.federation.kits.certificates import federation_id
from fedgen.federation.kits.credentials import AUTHORITY, identity_files, read_identity
from fedgen.federation.kits.documents import MANIFEST, ServerManifest, read_document, write_document
from fedgen.federation.kits.reading import read_server_kit
from fedgen.federation.kits.roster import ROSTER, Roster, check_names
from fedgen.federation.kits.writing import existing_site, locked, site_manifest, write_site_kit
from fedgen.formats import listing


def add_sites(folder: Path, names: Sequence[str]) -> None:
    """The new kits take their job from the server's settings as those are now."""
    server, home = _server_folder(folder), folder / "authority"
    if not identity_files(home, AUTHORITY)[1].exists():
        raise FedgenError(
            f"There is no authority's key in {home}; add sites where the kits were provisioned."
        )
    with locked(folder):
        kit, authority = read_server_kit(server), read_identity(home, AUTHORITY)
        if federation_id(authority.certificate) != kit.federation:
            raise FedgenError(f"{home} and {server} belong to different federations; restore the right one.")
        roster = kit.roster.current()
        check_names(names, [*roster.allowed, *roster.revoked])
        if present := [name for name in names if name in roster.allowed]:
            raise FedgenError(
                f"The federation already has {listing(present)}; to replace a site's kit, revoke it first."
            )
        manifest = site_manifest(read_document(server / MANIFEST, ServerManifest), kit.settings.job())
        found = {name: existing_site(folder / "sites" / name, name, kit.federation) for name in names}
        added = {
            name: old
            if old and old not in roster.revoked.get(name, ())
            else write_site_kit(folder / "sites" / name, name, authority, manifest)
            for name, old in found.items()
        }
        write_document(server / ROSTER, roster.adding(added))


def revoke_sites(folder: Path, names: Sequence[str]) -> None:
    """Needs only the allow-list, so that neither a missing authority nor bad settings can delay it."""
    path = _server_folder(folder) / ROSTER
    check_names(names)
    with locked(folder):
        roster = read_document(path, Roster)
        if unknown := [name for name in names if name not in roster.allowed and name not in roster.revoked]:
            raise FedgenError(
                f"The federation has no site {listing(unknown)}; "
                f"its sites are {listing(sorted(roster.allowed)) or 'all revoked'}."
            )
        write_document(path, roster.revoking(names))


def _server_folder(folder: Path) -> Path:
    if not (folder / "server" / MANIFEST).exists():
        raise FedgenError(
            f"There is no server's kit in {folder / 'server'}; give the folder that `fedgen provision` wrote."
        )
    return folder / "server"
