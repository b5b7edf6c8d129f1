"""Features that this user has computed before, in one SQLite file that only they can read.

Features are as private as their images. Deleting the file loses nothing but time.
"""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fedgen import files
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress

_LIMIT, _MEGABYTES = "FEDGEN_FEATURE_CACHE_MB", 2000
_BYTES_IN_USE = """SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""


class FeatureCache:
    """Past its limit, the oldest entries go. One that cannot be used is reported once, and then is empty."""

    def __init__(self, progress: Progress) -> None:
        self.path, self._progress = files.cache_folder() / "features" / "features.sqlite", progress
        stated = os.environ.get(_LIMIT) or str(_MEGABYTES)
        if not stated.isdecimal():
            raise FedgenError(f"{_LIMIT} cannot be {stated}; give whole megabytes, or 0 for no cache.")
        self._most_bytes = int(stated) * 10**6
        self._database: sqlite3.Connection | None = None
        if self._most_bytes:
            with self._optional():
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.path.touch(mode=0o600)
                self._database = sqlite3.connect(self.path, timeout=60)
                self._database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, value BLOB)")

    def get(self, key: bytes) -> bytes | None:
        with self._optional():
            if self._database:
                for (value,) in self._database.execute("SELECT value FROM features WHERE key = ?", [key]):
                    return value
        return None

    def put(self, entries: Mapping[bytes, bytes]) -> None:
        if not (database := self._database):
            return
        with self._optional(), database:
            database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", entries.items())
            while database.execute(_BYTES_IN_USE).fetchone()[0] > self._most_bytes:
                database.execute("DELETE FROM features WHERE rowid < (SELECT min(rowid) + 64 FROM features)")

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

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
