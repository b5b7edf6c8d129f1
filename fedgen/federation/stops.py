"""Stops for a site's owner, before anything is spent. Unlike a refusal, a stop depends on the site's data.

The server gets no code for one, but it can see that a site stays away. That is outside the guarantee, so the
stops are few, and the only one that a kit can aim cannot be repeated without the owner's consent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from fedgen import files
from fedgen.config.limits import Limits
from fedgen.config.privacy import PrivacySettings
from fedgen.data.people import HOW_TO_NAME_PEOPLE
from fedgen.errors import FedgenError
from fedgen.privacy.ledger import Ledger


class Stop(FedgenError):
    """It is for the site's owner alone."""


@dataclass(frozen=True)
class Findings:
    """Of a site's whole source. `weakness` says why a release would be all noise, and `misfit` says so if the
    job's classes leave out most of it. Nothing in a kit can aim `named_unit` or `weakness`.
    """

    named_unit: str
    weakness: str | None = None
    misfit: str | None = None


class _Stopped(BaseModel):
    """stopped.json: the list that the site stopped for, or the last that its owner accepted since."""

    format: int = 1
    classes: tuple[str, ...]


def require_none(
    findings: Findings, privacy: PrivacySettings, classes: Sequence[str], ledger: Ledger, limits: Limits
) -> None:
    """Raise the first stop that stands in the way of a new charge."""
    _require_consent(tuple(classes), ledger, limits)
    _require_unit(privacy, findings.named_unit, limits)
    _require_useful(findings, tuple(classes), ledger, limits)


def _require_unit(privacy: PrivacySettings, named_unit: str, limits: Limits) -> None:
    """Stop a new job that would protect less than a person, or claim to protect people who are not known."""
    if privacy.unit == "record":
        # With --require-group, the job is refused whatever the data.
        if named_unit != "record" and math.isfinite(privacy.epsilon) and not limits.require_group:
            raise Stop(
                "The job protects each image, but this site's data names people, whose guarantee would be "
                "far weaker; ask the coordinator for a kit with privacy.unit=auto, or give data.group=none "
                "if the images are unrelated. Nothing was spent."
            )
    elif (privacy.unit == "group" or limits.require_group) and named_unit != "group":
        wish = "privacy.unit=group" if privacy.unit == "group" else "--require-group"
        raise Stop(f"{wish} needs to know whose each image is; {HOW_TO_NAME_PEOPLE}.")


def _require_useful(findings: Findings, classes: tuple[str, ...], ledger: Ledger, limits: Limits) -> None:
    """Stop where the whole budget would go to a release that holds next to nothing."""
    if limits.allow_weak_data or not (cause := findings.weakness or findings.misfit):
        return
    if not findings.weakness:
        _note(classes, ledger)
    raise Stop(f"{cause}. Nothing was spent; --allow-weak-data would take part anyway.")


def _require_consent(classes: tuple[str, ...], ledger: Ledger, limits: Limits) -> None:
    """After a stop for the job's classes, stop for any other list too, whether or not the data fits it.

    A coordinator could otherwise try list after list, and learn from each whether it covers half of the data.
    """
    if not (record := _record(ledger)).exists():
        return
    if files.read_json(record, _Stopped, "delete it only if you trust this kit's classes").classes == classes:
        return
    if not limits.accept_classes:
        raise Stop(
            "This site once stopped because a job's classes left out most of its data, and this job has "
            "other classes; whether it takes part now would tell the coordinator about its labels, outside "
            "the guarantee, so give --accept-classes if you agree to that. Nothing was spent."
        )
    _note(classes, ledger)


def _note(classes: tuple[str, ...], ledger: Ledger) -> None:
    with files.writing(ledger.folder):
        ledger.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.write_json(_record(ledger), _Stopped(classes=classes).model_dump(), owner_only=True)


def _record(ledger: Ledger) -> Path:
    return ledger.folder / "stopped.json"
