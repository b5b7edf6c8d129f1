"""Writing kits in place, as their folders may be mount points. A kit exists once its manifest does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedgen.config.settings import Job, Settings
from fedgen.config.yaml_text import dump_yaml
from fedgen.errors import FedgenError
from fedgen.federation.kits.allow_list import ALLOW_LIST, AllowList
from fedgen.federation.kits.certificates import Identity, fingerprint, issue_server, issue_site
from fedgen.federation.kits.credentials import Credentials, identity_files, write_credentials
from fedgen.federation.kits.manifests import MANIFEST, SETTINGS, ServerManifest, SiteManifest, write_document
from fedgen.federation.kits.reading import read_site_kit
from fedgen.files import remove_partial, write_bytes, writing

_LOCK_SECONDS = 60


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One writer at a time. The lock lies beside the allow-list, which every change rewrites."""
    with ExitStack() as held:
        with writing(folder / "server"):
            (folder / "server").mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(folder / "server" / ".lock", timeout=_LOCK_SECONDS))
            except Timeout:
                raise FedgenError(f"Another command is changing {folder}; wait for it to end.") from None
        yield


def write_server_kit(
    folder: Path, authority: Identity, manifest: ServerManifest, settings: Settings, allow_list: AllowList
) -> None:
    remove_partial(folder)
    write_credentials(
        folder, "server", Credentials(authority.certificate, issue_server(authority, manifest.hosts))
    )
    write_settings(folder, settings)
    write_document(folder / ALLOW_LIST, allow_list)
    write_document(folder / MANIFEST, manifest)


def write_settings(folder: Path, settings: Settings) -> None:
    # The default source is left out, so that it does not look like the coordinator's choice.
    unstated = {"data": {"source"} - settings.data.model_fields_set}
    write_bytes(folder / SETTINGS, dump_yaml(settings.model_dump(exclude=unstated)).encode())


def site_manifest(server: ServerManifest, job: Job) -> SiteManifest:
    return SiteManifest(federation=server.federation, host=server.hosts[0], port=server.port, job=job)


def existing_site(folder: Path, name: str, federation: str) -> str | None:
    """The fingerprint in a kit that an earlier command wrote for this site. Any other kit is refused."""
    if not ((folder / MANIFEST).exists() and identity_files(folder, "site")[1].exists()):
        return None
    kit = read_site_kit(folder)
    if (kit.federation, kit.name) != (federation, name):
        raise FedgenError(f"{folder} holds the kit of another site or federation; move it away.")
    return fingerprint(kit.credentials.own.certificate)


def write_site_kit(folder: Path, name: str, authority: Identity, manifest: SiteManifest) -> str:
    """Returns the new certificate's fingerprint."""
    with writing(folder):
        (folder / MANIFEST).unlink(missing_ok=True)
        remove_partial(folder)
    own = issue_site(authority, name)
    write_credentials(folder, "site", Credentials(authority.certificate, own))
    write_document(folder / MANIFEST, manifest)
    return fingerprint(own.certificate)
