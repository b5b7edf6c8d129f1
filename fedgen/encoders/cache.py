"""Features that have been computed before, in an SQLite file that only this user can read.

Features are as private as their images. Deleting the file loses nothing but time.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path

from fedgen import files
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress

_LIMIT = "FEDGEN_FEATURE_CACHE_MB"
_MEGABYTES = 2000
_BYTES_IN_USE = """SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
_CHECKSUM_BYTES = 8


class FeatureCache:
    """Without a `path`, it is in memory. Past its limit, the oldest entries go.

    One that cannot be used is reported once, and then is empty. What it lacks is read from the one `behind`.
    """

    def __init__(self, path: Path | None, progress: Progress, behind: "FeatureCache | None" = None) -> None:
        self.path = path
        self._progress = progress
        self._behind = behind
        stated = os.environ.get(_LIMIT) or str(_MEGABYTES)
        if not stated.isdecimal():
            raise FedgenError(f"{_LIMIT} cannot be {stated}; give whole megabytes, or 0 for no cache.")
        self._most_bytes = int(stated) * 10**6
        self._database: sqlite3.Connection | None = None
        if self._most_bytes:
            with self._optional():
                if path:
                    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    path.touch(mode=0o600)
                self._database = sqlite3.connect(path or ":memory:", timeout=60)
                self._database.execute("PRAGMA secure_delete = ON")
                self._database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, value BLOB)")

    def get(self, key: bytes) -> bytes | None:
        """None for a damaged entry too, as SQLite checks no values."""
        with self._optional():
            if self._database:
                query = "SELECT ifnull(CAST(value AS BLOB), x'') FROM features WHERE key = ?"
                for (entry,) in self._database.execute(query, [key]):
                    value = entry[:-_CHECKSUM_BYTES]
                    return value if entry == _sealed(key, value) else None
        return self._behind.get(key) if self._behind else None

    def put(self, entries: Mapping[bytes, bytes]) -> None:
        if not (database := self._database):
            return
        with self._optional(), database:
            rows = ((key, _sealed(key, value)) for key, value in entries.items())
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)
            while database.execute(_BYTES_IN_USE).fetchone()[0] > self._most_bytes:
                database.execute("DELETE FROM features WHERE rowid < (SELECT min(rowid) + 64 FROM features)")

    def delete(self, keys: Iterable[bytes]) -> None:
        if database := self._database:
            with self._optional(), database:
                database.executemany("DELETE FROM features WHERE key = ?", ([key] for key in keys))

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None
        if self._behind:
            self._behind.close()

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self.close()
            self._progress(
                Notice(
                    f"Warning: features are not cached, as {self.path} cannot be used ({error}); "
                    "delete it, or set FEDGEN_CACHE to a place where you can write."
                )
            )


def _sealed(key: bytes, value: bytes) -> bytes:
    return value + hashlib.blake2b(value, digest_size=_CHECKSUM_BYTES, key=key).digest()


_chosen: ContextVar[FeatureCache | None] = ContextVar("feature cache", default=None)


def users_file() -> Path:
    return files.cache_folder() / "features" / "features.sqlite"


@contextmanager
def kept_in(path: Path | None, progress: Progress) -> Iterator[None]:
    """Within the block, features go to `path`, or without one to memory, and not to the user's cache."""
    behind = FeatureCache(users_file(), progress) if users_file().exists() else None
    with closing(FeatureCache(path, progress, behind)) as cache:
        before = _chosen.set(cache)
        try:
            yield
        finally:
            _chosen.reset(before)


@contextmanager
def opened(progress: Progress) -> Iterator[FeatureCache]:
    if chosen := _chosen.get():
        yield chosen
    else:
        with closing(FeatureCache(users_file(), progress)) as cache:
            yield cache
