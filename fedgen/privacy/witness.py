"""A note kept apart from a ledger, by which its loss or its return to an older state is noticed."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from fedgen import files
from fedgen.errors import PrivacyError
from fedgen.privacy.account import Account
from fedgen.privacy.events import Frozen


class _Note(Frozen):
    format: Literal[1] = 1
    ledger: str
    charges: int


def check(path: Path, account: Account) -> None:
    book = account.book()
    if not path.exists():
        return
    try:
        note = _Note.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise PrivacyError(f"{path} is damaged or from a newer fedgen; restore it.") from error
    if book is None or book.id != note.ledger:
        raise PrivacyError(
            f"The kit {path.parent} has been used, but its ledger is not in {account.folder}; "
            "give --state the folder that it was used with, or restore that from a backup."
        )
    if len(book.charges) < note.charges:
        raise PrivacyError(
            f"The ledger {account.path} has {len(book.charges)} of the {note.charges} charges that it had "
            "when this kit was last used; restore a newer backup."
        )


def record(path: Path, account: Account) -> None:
    if book := account.book():
        files.write_json(path, _Note(ledger=book.id, charges=len(book.charges)).model_dump())
