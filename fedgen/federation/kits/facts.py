"""The public facts of a deployment. Every site is told them, so they are never read from anyone's images."""

from fedgen.config.baselines import plug_in
from fedgen.config.data import ImageSpec
from fedgen.config.loading import changed
from fedgen.config.settings import Job, Settings
from fedgen.data.classes import class_list
from fedgen.errors import FedgenError

_EXAMPLES = {"data.classes": "healthy,ill", "data.size": "28", "data.channels": "1"}
# The side and channels of each named data set, so that provisioning downloads nothing.
FORMS = {
    "demo": (28, 1),
    "fashion-mnist": (28, 1),
    "mnist": (28, 1),
    "cifar10": (32, 3),
    "pathmnist": (28, 3),
}


def with_facts(settings: Settings) -> Settings:
    """Fill in the facts left open from a public data set, if the settings name one themselves.

    Failing that, images are read at the size that an encoder sees.
    """
    from fedgen.data.readers.named import NAMED

    data = settings.data
    if "source" not in data.model_fields_set or data.source not in FORMS or data.sites:
        resolution = settings.codec.resolution if settings.codec.weights else None
        return changed(settings, {"data.size": resolution}) if resolution and not data.size else settings
    side, channels = FORMS[data.source]
    published = ImageSpec(NAMED[data.source].classes, (side, side), channels)
    return changed(settings, ImageSpec.of(data).filled_from(published).settings())


def job_of(settings: Settings, origin: str = "The settings") -> Job:
    if missing := [key for key, fact in ImageSpec.of(settings.data).settings().items() if fact is None]:
        example = " ".join(f"{key}={_EXAMPLES[key]}" for key in missing)
        raise FedgenError(
            f"{origin} leave open public facts that every site must share; state them, as in {example}, "
            "or provision for a public data set, as in data.source=demo."
        )
    if settings.strategy == "central":
        raise FedgenError(
            "strategy=central pools all images, so it exists only in simulation; choose another."
        )
    plug_in(settings.strategy)
    job = settings.job()
    class_list(job.classes, "data.classes")
    return job
