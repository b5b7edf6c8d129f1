"""Finds the cells that a bench stored in an earlier format, by their upgraded settings."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fedgen import pretrained
from fedgen.config.loading import readings
from fedgen.config.settings import Settings
from fedgen.errors import FedgenError
from fedgen.public.opening import with_bundle
from fedgen.runs.changes import identity
from fedgen.runs.folder import RunFolder

_INFERRED = ("data.classes", "data.size", "data.channels", "codec.weights", "codec.resolution")


class Stored(NamedTuple):
    settings: Settings
    name: str


def stored_cells(cells: Mapping[str, Settings], runs: Sequence[RunFolder]) -> dict[str, Stored]:
    """By the names of `cells`. A run belongs to the one that states most of its values.

    A cell that several runs would belong to gets none, as their figures may differ.
    """
    meanings = [(name, one, _fixed(one)) for name, settings in cells.items() for one in readings(settings)]
    found: dict[str, list[Stored]] = {}
    for run in runs:
        values = identity(run.settings)
        fitting = [(name, one, fixed) for name, one, fixed in meanings if fixed.items() <= values.items()]
        if fitting:
            name, reading, _ = max(fitting, key=lambda meaning: len(meaning[2]))
            found.setdefault(name, []).append(Stored(reading, run.path.name))
    return {name: stored[0] for name, stored in found.items() if len(stored) == 1}


def _fixed(settings: Settings) -> dict[str, Any]:
    """The values that a run of these settings stores, but for those that it takes from its files."""
    with suppress(FedgenError):
        settings = with_bundle(settings)
    values = identity(settings)
    inferred = [key for key in _INFERRED if values[key] is None]
    if settings.privacy.unit == "auto":
        inferred.append("privacy.unit")
    if (
        settings.data.sites
        or settings.data.has_sites
        or settings.partition.is_own
        or settings.strategy == "central"
    ):
        inferred.append("partition.clients")
    if "features" not in settings.codec.model_fields_set:
        inferred.append("codec.features")
    values["codec.model"] = pretrained.unambiguous(settings.codec.model)
    return {key: value for key, value in values.items() if key not in inferred}
