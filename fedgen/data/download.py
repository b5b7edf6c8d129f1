"""Published files: found in the cache or on this system, else downloaded, and always checked."""

import gzip
import hashlib
import os
import urllib.request
import zlib
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit

from filelock import FileLock

from fedgen.data.faults import reading
from fedgen.errors import FedgenError
from fedgen.files import atomic, cache_folder, remove_partial, writing
from fedgen.progress import Notice, Progress, Step

TIMEOUT_SECONDS = 30.0
_CHUNK_BYTES = 1 << 18


@dataclass(frozen=True)
class Remote:
    """One published file.

    `installed` is where a system package keeps a copy. Packagers recompress, so such a copy is
    recognised by `unpacked_sha256`, the hash of what is inside the gzip file.
    """

    url: str
    checksum: str
    algorithm: str = "sha256"
    installed: Path | None = None
    unpacked_sha256: str | None = None

    @property
    def name(self) -> str:
        return urlsplit(self.url).path.rpartition("/")[2]


def fetch(dataset: str, remote: Remote, progress: Progress) -> Path:
    """The path of an intact copy of `remote`."""
    cached = cache_folder() / "datasets" / dataset / remote.name
    for copy in filter(None, (cached, remote.installed)):
        with reading(copy):
            present = copy.is_file()
        if present and _intact(copy, remote):
            return copy
        if present:
            progress(Notice(f"{copy} fails its checksum, so fedgen fetches another copy."))
    url = _address(dataset, remote)
    with writing(cached):
        cached.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(cached.parent / ".lock").acquire()
    with lock:
        # Another run may have fetched the file while this one waited for the lock.
        if not (cached.is_file() and _intact(cached, remote)):
            with writing(cached):
                remove_partial(cached.parent)
            _download(url, remote, cached, progress)
    return cached


def _intact(path: Path, remote: Remote) -> bool:
    with reading(path):
        with path.open("rb") as file:
            if hashlib.file_digest(file, remote.algorithm).hexdigest() == remote.checksum:
                return True
        if remote.unpacked_sha256 is None:
            return False
        try:
            with gzip.open(path) as unpacked:
                return hashlib.file_digest(unpacked, "sha256").hexdigest() == remote.unpacked_sha256
        except (EOFError, zlib.error, gzip.BadGzipFile):
            return False


def _address(dataset: str, remote: Remote) -> str:
    mirror = os.environ.get("FEDGEN_MIRROR", "").strip()
    if not mirror:
        return remote.url
    if not mirror.lower().startswith(("http://", "https://")) or "@" in mirror:
        raise FedgenError(
            "FEDGEN_MIRROR is not a plain web address; start it with http:// or https:// and give no login."
        )
    return f"{mirror.rstrip('/')}/{dataset}/{remote.name}"


def _download(url: str, remote: Remote, target: Path, progress: Progress) -> None:
    task, digest, done = f"Downloading {remote.name}", hashlib.new(remote.algorithm), 0
    with atomic(target) as file, closing(_chunks(url, target)) as chunks:
        for chunk, total in chunks:
            file.write(chunk)
            digest.update(chunk)
            done += len(chunk)
            progress(Step(task, done, total))
        if digest.hexdigest() != remote.checksum:
            raise FedgenError(
                f"The file at {url} has the wrong checksum, so it was discarded; "
                f"repeat the command, or put a good copy at {target}."
            )
    progress(Step(task, done, done))


def _chunks(url: str, target: Path) -> Generator[tuple[bytes, int | None], None, None]:
    """The body in pieces, each with the whole length if known.

    Network errors are worded here, because `atomic` would take them for a failure to write.
    """
    remedy = f"set FEDGEN_MIRROR to a server that has the file, or put a copy at {target}"
    try:
        request = urllib.request.Request(url, headers={"User-Agent": "fedgen"})
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            total = response.length
            while chunk := response.read(_CHUNK_BYTES):
                yield chunk, total
            if response.length:
                raise IncompleteRead(b"")
    except HTTPError as error:
        error.close()
        raise FedgenError(f"The server answered {error.code} for {url}; {remedy}.") from error
    except (IncompleteRead, ConnectionResetError) as error:
        raise FedgenError(f"The download of {url} was cut off; repeat the command to try again.") from error
    except (OSError, HTTPException, ValueError) as error:
        cause = error.reason if isinstance(error, URLError) else error
        reason = " ".join(str(getattr(cause, "strerror", None) or cause).split())
        raise FedgenError(f"Cannot download {url} ({reason}); check the network, {remedy}.") from error
