"""What `data.group` names, and when two identifiers are one person."""

from fedgen.data.names import identity
from fedgen.data.tables import words


def folder_level(group: str | None) -> int | None:
    return int(group) if group and group.isdecimal() else None


def is_patient_id(group: str | None) -> bool:
    return words.heading(group or "") == "patientid"


def person(identifier: str | None) -> str | None:
    """One form for the ways in which an identifier gets saved; None if it is empty."""
    return words.loose(words.whole(" ".join(identity(identifier or "").split()))) or None
