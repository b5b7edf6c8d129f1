"""Which changed settings a run can take. The server's half is redone; the sites' half would be a new job."""

from collections.abc import Collection
from typing import Any

from fedgen.config.keys import is_among
from fedgen.config.loading import differences, flat
from fedgen.config.settings import Settings

# These say where a run computes and how it waits.
_INCIDENTAL = ("engine", "device", "ray", "server.deadline", "server.quorum", "server.max_upload")
_OF_DECODING = ("public.bundle", "public.retrieval", "public.value_step")
_OF_SAMPLES = ("sampling", "fmf", "classifier", "dense", "server.outliers", *_OF_DECODING)
_OF_SCORES = ("data.test", "report", "pretrain")
# The fields of a job that have another name in the settings.
_SETTING_OF = {
    "classes": "data.classes",
    "size": "data.size",
    "channels": "data.channels",
    "network": "classifier.kind",
}


def identity(settings: Settings) -> dict[str, Any]:
    """The settings that decide a run's result."""
    return {key: value for key, value in flat(settings).items() if not is_among(key, _INCIDENTAL)}


def is_simulated(settings: Settings) -> bool:
    return not settings.data.source.startswith(("(federation", "(release files", "(Flower"))


def changed_keys(stored: Settings, given: Settings) -> list[str]:
    """An encoder may move, as `codec.weights` identifies it."""
    return [key for key in differences(stored, given) if not is_among(key, (*_INCIDENTAL, "codec.model"))]


def keys_of_the_job(stored: Settings, given: Settings, simulated: bool) -> list[str]:
    """The changes that would reach the sites. In a simulation, reading and dealing the data do."""
    in_job = {_SETTING_OF.get(key, key) for key in differences(stored.job(), given.job())}

    if not simulated and given.privacy.is_shared:
        in_job.discard("privacy.noise")  # a site outside every roster is asked as it was

    def reaches_sites(key: str) -> bool:
        if key in in_job or key == "data.source":
            return True
        return simulated and not is_among(key, _OF_SAMPLES + _OF_SCORES)

    # Tuning is what brings a decoder into the job.
    return sorted(filter(reaches_sites, changed_keys(stored, given)), key=lambda key: key != "public.tune")


def changes_samples(keys: Collection[str]) -> bool:
    return any(is_among(key, _OF_SAMPLES) for key in keys)
