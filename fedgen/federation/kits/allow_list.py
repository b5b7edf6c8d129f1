"""The server's allow-list: which certificate may speak for which site."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, TypeAdapter, ValidationError

from fedgen.config.base import SiteName
from fedgen.config.data import MAX_SITES
from fedgen.config.roster import PublicKey
from fedgen.errors import FedgenError
from fedgen.federation.kits.manifests import Document, RosterFile, read_document

ALLOW_LIST = "sites.json"
Fingerprint = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
_NAME = TypeAdapter(SiteName)


class AllowList(Document):
    """`revoked` keeps every certificate that a name has lost. Only `allowed` admits anyone.

    `own_keys` are those that sites have made themselves. No site is in two of the `rosters`.
    """

    federation: str
    allowed: dict[SiteName, Fingerprint]
    revoked: dict[SiteName, tuple[Fingerprint, ...]] = Field(default_factory=dict)
    own_keys: dict[SiteName, PublicKey] = Field(default_factory=dict)
    rosters: tuple[RosterFile, ...] = ()

    def adding(self, sites: Mapping[str, str]) -> Self:
        return self.model_copy(update={"allowed": self.allowed | dict(sites)})

    def revoking(self, names: Iterable[str]) -> Self:
        lost = {
            name: (*self.revoked.get(name, ()), self.allowed[name]) for name in names if name in self.allowed
        }
        allowed = {name: own for name, own in self.allowed.items() if name not in lost}
        keys = {name: key for name, key in self.own_keys.items() if name not in lost}
        return self.model_copy(update={"allowed": allowed, "revoked": self.revoked | lost, "own_keys": keys})


class LiveAllowList:
    """The allow-list as it is on disk now, for the price of one `stat` while it stays the same."""

    def __init__(self, path: Path, federation: str) -> None:
        self._path = path
        self._federation = federation
        self._lock = threading.Lock()
        self._last: tuple[object, AllowList] | None = None

    def current(self) -> AllowList:
        with self._lock:
            stamp = None
            with suppress(OSError):
                found = self._path.stat()
                stamp = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
            if stamp is None or self._last is None or self._last[0] != stamp:
                allow_list = read_document(self._path, AllowList)
                if allow_list.federation != self._federation:
                    raise FedgenError(f"{self._path} lists another federation's sites; restore this one's.")
                self._last = stamp, allow_list
            return self._last[1]


def is_site_name(name: str) -> bool:
    try:
        _NAME.validate_python(name)
    except ValidationError:
        return False
    return True


def check_names(names: Sequence[str], known: Iterable[str] = ()) -> None:
    """Names become folders and files, and some file systems ignore case."""
    if not names:
        raise FedgenError("No site is named; give at least one, such as north,south.")
    spellings = {name.lower(): name for name in known}
    seen = set()
    for name in names:
        if not is_site_name(name):
            raise FedgenError(
                f"{name[:80]!r} cannot name a site; use up to 63 of A-Z, a-z, 0-9, '.', '_' and '-', "
                "starting with a letter or digit."
            )
        if name in seen:
            raise FedgenError(f"The site {name!r} is named twice; give each site one name.")
        if (other := spellings.setdefault(name.lower(), name)) != name:
            raise FedgenError(f"The names {other!r} and {name!r} differ only in case; choose another.")
        seen.add(name)
    if len(spellings) > MAX_SITES:
        raise FedgenError(f"That makes {len(spellings):,} sites; give at most {MAX_SITES:,}.")
