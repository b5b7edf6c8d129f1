"""A site's spending on disk: charged before any mechanism runs, and never computed twice.

The folder is the site's own. Its fingerprints come from private data, and are never sent.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from fedgen import files
from fedgen.errors import PrivacyError
from fedgen.privacy.events import Event, Frozen
from fedgen.privacy.plan import Plan

FORMAT = 1


class Charge(Frozen):
    job: str
    fingerprint: str
    epsilon: float | None
    delta: float
    events: tuple[Event, ...]


class _Book(Frozen):
    format: int = FORMAT
    charges: tuple[Charge, ...] = ()


class Account:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._book = folder / "ledger.json"

    def charges(self) -> tuple[Charge, ...]:
        if not self._book.exists():
            return ()
        try:
            book = _Book.model_validate_json(self._book.read_bytes())
        except ValidationError as error:
            raise PrivacyError(f"The ledger {self._book} is damaged; restore it from a backup.") from error
        if book.format != FORMAT:
            raise PrivacyError(f"The ledger {self._book} has format {book.format}; install a newer fedgen.")
        return book.charges

    def release_once(self, job: str, fingerprint: str, plan: Plan, compute: Callable[[], bytes]) -> bytes:
        """The answer to `job`: the stored one, or else a new one, charged first and stored before it leaves.

        Computing again after a crash costs nothing more, because nothing of the first attempt has left.
        """
        job = hashlib.sha256(job.encode()).hexdigest()
        stored = self.folder / f"{job}.safetensors"
        with files.writing(self.folder):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            held = FileLock(self.folder / "lock", mode=0o600).acquire()
        with held:
            files.remove_partial(self.folder)
            if stored.exists():
                return stored.read_bytes()
            charge = Charge(
                job=job, fingerprint=fingerprint, epsilon=plan.epsilon, delta=plan.delta, events=plan.events
            )
            if charge not in (charges := self.charges()):
                book = _Book(charges=(*charges, charge))
                files.write_json(self._book, book.model_dump(), owner_only=True)
            release = compute()
            files.write_bytes(stored, release, owner_only=True)
            return release
