"""A note kept apart from a ledger, by which its loss or its return to an older state is noticed."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from fedgen import files
from fedgen.errors import PrivacyError
from fedgen.privacy.accounting.events import Frozen
from fedgen.privacy.ledger import Ledger, LedgerFile


class _Note(Frozen):
    format: Literal[1] = 1
    ledger: str
    charges: int
    releases: int


def check(path: Path, ledger: Ledger) -> None:
    book = ledger.book()
    if not path.exists():
        return
    try:
        note = _Note.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise PrivacyError(f"{path} is damaged or from a newer fedgen; restore it.") from error
    if book is None or book.id != note.ledger:
        raise PrivacyError(
            f"The kit {path.parent} has been used, but its ledger is not in {ledger.folder}; "
            "give --state the folder that it was used with, or restore that from a backup."
        )
    now = _note_of(book)
    if now.charges < note.charges or now.releases < note.releases:
        raise PrivacyError(
            f"The ledger {ledger.path} lacks charges or releases that it had when this kit was last used; "
            "restore a newer backup."
        )


def record(path: Path, ledger: Ledger) -> None:
    if book := ledger.book():
        files.write_json(path, _note_of(book).model_dump())


def _note_of(book: LedgerFile) -> _Note:
    return _Note(
        ledger=book.id, charges=len(book.charges), releases=sum(one.released for one in book.charges)
    )
