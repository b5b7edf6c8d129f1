"""All that a simulation knows before anything is spent. Whatever can be refused is refused here."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.api.bundles import warn_of_duplicates, with_bundle
from fedgen.api.encoders import suggest_encoder, with_encoder
from fedgen.api.pool import read_pool, require_pool
from fedgen.api.sizes import require_people, unit_counts, warn_of_small_classes, warn_of_the_unit
from fedgen.classifier.choice import Card, Own, build
from fedgen.classifier.networks import HEADS
from fedgen.config.baselines import TRAINED_AT_SITES
from fedgen.config.loading import Config, changed, flatten, load_settings
from fedgen.config.public import PublicSettings
from fedgen.config.settings import Settings
from fedgen.data import sources
from fedgen.data.images import ImageSet
from fedgen.devices import choose_device, keep_freed_memory, seeded
from fedgen.diffusion import own
from fedgen.encoders.model import Encoder
from fedgen.errors import FedgenError
from fedgen.privacy.plan import Plan
from fedgen.progress import Notice, Progress, silent
from fedgen.runs.aggregate import AtServer
from fedgen.runs.report import require_tensorboard
from fedgen.strategies import strategy_named

_IN_MEMORY = "(in memory)"


@dataclass(frozen=True)
class Simulation:
    """`shares` gives each site's indices into `data.train`. `inputs` tells apart what settings cannot."""

    settings: Settings
    data: sources.Data
    shares: Mapping[str, NDArray[np.int64]]
    classifier: Own | None
    inputs: dict[str, Any]
    pool: ImageSet | None
    encoder: Encoder | None

    @cached_property
    def plan(self) -> Plan:
        return strategy_named(self.settings.strategy).plan(self.settings.job())

    def counts(self) -> dict[str, NDArray[np.int64]]:
        """Each site's true number of images of each class."""
        labels, classes = self.data.train.labels, len(self.data.train.classes)
        return {name: np.bincount(labels[share], minlength=classes) for name, share in self.shares.items()}

    def first_state(self) -> dict[str, Any]:
        """What `open_run` starts the run's state with."""
        return {"assumed_public": self.data.assumed_public, "evaluation": self.data.evaluation}

    def at_server(self) -> AtServer:
        return AtServer(
            self.data.test,
            self.classifier,
            self.counts(),
            self.data.train,
            len(self.data.skipped),
            self.encoder,
        )


def prepare(
    config: Config,
    progress: Progress = silent,
    *,
    data: Any = None,
    test: Any = None,
    classifier: Own | None = None,
) -> Simulation:
    _refuse_images_in(config)
    settings = load_settings(config)
    _require_means(settings, classifier is not None)
    own.allow(settings.denoiser.kind)
    require_pool(settings)
    require_people(settings, settings)
    _warn_of_unused_settings(settings, progress)
    settings, encoder = with_encoder(settings, progress)
    resolution = encoder.resolution if encoder else None
    loaded = sources.load(settings.data, settings.seed, progress, data=data, test=test, resolution=resolution)
    train, pooled = loaded.train, settings.strategy == "central"
    shares = (
        {"central": np.arange(len(train))} if pooled else loaded.shares(settings.partition, settings.seed)
    )

    facts: dict[str, Any] = {"partition.clients": len(shares)}
    facts |= {
        key: _IN_MEMORY for key, given in (("data.source", data), ("data.test", test)) if given is not None
    }
    if classifier is not None:
        facts["classifier.kind"] = "own"
    elif ":" in settings.classifier.kind:
        classifier = settings.classifier.kind
    settings = with_bundle(changed(with_facts_of(settings, train), facts))

    _try_own_denoiser(settings)
    with seeded(settings.seed):
        model = build(Card.of(settings), classifier)
    pool = read_pool(settings.public.pool, settings.job(), train, progress)
    warn_of_duplicates(settings, pool, {"private": train, "scoring": loaded.test}, progress)
    inputs = {
        "pool": pool.fingerprint() if pool else None,
        "train": train.fingerprint(),
        "test": loaded.test.fingerprint() if loaded.test else None,
        "sites": {name: share.tolist() for name, share in (loaded.sites or {}).items()},
        "classifier": None
        if classifier is None
        else [[n, list(v.shape)] for n, v in model.state_dict().items()],
    }
    simulation = Simulation(settings, loaded, shares, classifier, inputs, pool, encoder)
    job = settings.job()
    suggest_encoder(settings, train.size, progress)
    warn_of_the_unit(train, job, progress)
    warn_of_small_classes(
        np.stack([unit_counts(train, job, share) for share in shares.values()]), job, progress
    )
    return simulation


def with_facts_of(settings: Settings, images: ImageSet) -> Settings:
    return changed(
        settings, {f"data.{fact}": getattr(images, fact) for fact in ("classes", "size", "channels")}
    )


def at_coordinator(settings: Settings, progress: Progress) -> AtServer:
    """For a run of real sites: the test images, if any, and a classifier that is known to build."""
    _require_means(settings, False)
    if settings.report.leakage:
        raise FedgenError(
            "report.leakage reads the sites' images, so only a simulation has it; leave it out."
        )
    _try_own_denoiser(settings)
    _, encoder = with_encoder(settings, progress)
    classifier = settings.classifier.kind if ":" in settings.classifier.kind else None
    with seeded(settings.seed):
        build(Card.of(settings), classifier)
    if settings.data.test is None:
        return AtServer(classifier=classifier, encoder=encoder)
    data = settings.data.model_copy(update={"source": settings.data.test})
    test, skipped = sources.read_for_scoring(data, progress)
    return AtServer(test, classifier, skipped=len(skipped), encoder=encoder)


def _require_means(settings: Settings, own_classifier: bool) -> None:
    keep_freed_memory()
    choose_device(settings.device)
    if settings.report.tensorboard:
        require_tensorboard()
    strategy = strategy_named(settings.strategy)
    if settings.report.leakage and not strategy.synthesise:
        raise FedgenError(f"report.leakage tests samples, and {settings.strategy} makes none; leave it out.")
    if not settings.codec.has_pictures and strategy.synthesise:
        if own_classifier or settings.classifier.kind not in HEADS:
            raise FedgenError(
                "That classifier learns from pictures, and codec.pictures=0 makes none; raise it."
            )
        if settings.report.leakage:
            raise FedgenError("report.leakage tests pictures, and codec.pictures=0 makes none; raise it.")
    if strategy.card and (own_classifier or ":" in settings.classifier.kind):
        raise FedgenError(
            f"strategy={settings.strategy} builds its classifier from what the sites send; "
            "choose a built-in classifier.kind."
        )


def _try_own_denoiser(settings: Settings) -> None:
    """Finding a job's workload builds its networks."""
    if settings.denoiser.is_own:
        strategy_named(settings.strategy).workload(settings.job())


def _warn_of_unused_settings(settings: Settings, progress: Progress) -> None:
    local, denoiser = settings.local, settings.denoiser
    unused = {
        "local": settings.strategy not in TRAINED_AT_SITES and (local.augment or local.uses_pool),
        "denoiser": settings.strategy != "feddiff" and (denoiser.augment or denoiser.views > 1),
    }
    if not settings.public.bundle and settings.public != PublicSettings(pool=settings.public.pool):
        progress(Notice("Warning: the settings under 'public' need a public.bundle, and are ignored."))
    for section in (name for name, is_set in unused.items() if is_set):
        progress(Notice(f"Warning: strategy={settings.strategy} ignores the views under '{section}'."))


def _refuse_images_in(config: Config) -> None:
    for key, value in flatten(config) if isinstance(config, Mapping) else ():
        if (
            key in ("data", "data.source", "data.test")
            and not isinstance(value, str)
            and hasattr(value, "__getitem__")
        ):
            raise FedgenError(f"{key} takes a name or a path; pass images as fedgen.run(data=..., test=...).")
