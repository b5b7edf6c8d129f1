"""Which changed settings a run can take. The server's half is redone; the sites' half would be a new job."""

from collections.abc import Collection
from typing import Any

from fedgen.config.loading import differences, flat
from fedgen.config.migrations import as_first_hashed
from fedgen.config.settings import Settings

# These say where a run computes and how it waits.
_INCIDENTAL = ("engine", "device", "ray", "server")
_OF_SAMPLES = ("sampling", "fmf", "classifier", "dense")
_OF_SCORES = ("data.test", "report", "pretrain")


def identity(settings: Settings) -> dict[str, Any]:
    """The settings that decide a run's result."""
    # Folders are named by a hash of this, and those of the first revision by one without it.
    where = (*_INCIDENTAL, *["revision"] * (settings.revision == 1))
    return {key: value for key, value in as_first_hashed(flat(settings)).items() if not _is_among(key, where)}


def is_simulated(settings: Settings) -> bool:
    return not settings.data.source.startswith(("(federation", "(release files", "(Flower"))


def changed_keys(stored: Settings, given: Settings) -> list[str]:
    """An encoder may move, as `codec.weights` identifies it."""
    return [key for key in differences(stored, given) if not _is_among(key, (*_INCIDENTAL, "codec.model"))]


def keys_of_the_job(stored: Settings, given: Settings, simulated: bool) -> list[str]:
    """The changes that would reach the sites. In a simulation, reading and dealing the data do."""
    keys, in_job = changed_keys(stored, given), differences(stored.job(), given.job())
    facts = {"classes": "data.classes", "size": "data.size", "channels": "data.channels"}
    in_job = [facts.get(key, "classifier.kind" if key == "network" else key) for key in in_job]
    dealt = [key for key in keys if not _is_among(key, _OF_SAMPLES + _OF_SCORES)]
    return [key for key in keys if key in in_job or key == "data.source" or (simulated and key in dealt)]


def changes_samples(keys: Collection[str]) -> bool:
    return any(_is_among(key, _OF_SAMPLES) for key in keys)


def _is_among(key: str, names: Collection[str]) -> bool:
    return key in names or key.partition(".")[0] in names
