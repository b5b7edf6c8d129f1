"""All that is known of a simulation before anything is spent: its settings, data and partition."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen import strategies
from fedgen.api.public_facts import warn_of_delta, warn_of_trust
from fedgen.api.site_data import SiteData, checked_data, open_site
from fedgen.api.units import simulated_unit
from fedgen.classifier.choice import Own
from fedgen.config.baselines import IN_MEMORY, TRAINED_AT_SITES
from fedgen.config.data import ImageSpec
from fedgen.config.keys import flatten
from fedgen.config.loading import (
    Config,
    changed,
    load_settings,
)
from fedgen.config.public import PublicSettings
from fedgen.config.roster import Roster, honest_among
from fedgen.config.settings import Job, Settings
from fedgen.data import sources
from fedgen.data.sites import Sites
from fedgen.encoders.opening import suggest_encoder, with_encoder
from fedgen.errors import FedgenError
from fedgen.federation.consent import SiteKey
from fedgen.federation.grids import require_ray
from fedgen.federation.site import Site
from fedgen.privacy.assumption import Assumption
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.masking import MaskingKey
from fedgen.privacy.plan import Plan
from fedgen.privacy.sharing import Noise
from fedgen.progress import Notice, Progress, silent
from fedgen.public.opening import apart_from_public, with_bundle
from fedgen.runs.aggregate import AtServer
from fedgen.runs.lifecycle import check_settings, require_quorum, try_networks
from fedgen.runs.site_scores import SimulatedSites
from fedgen.strategies import strategy_named
from fedgen.strategies.base import Strategy
from fedgen.strategies.class_sizes import unit_counts, warn_of_small_classes

_IN_MEMORY = "(in memory)"
_MOST_SCORED_SITES = 50


@dataclass(frozen=True)
class Simulation:
    """`shares` gives each site's indices into `data.train`. `inputs` tells apart what settings cannot.

    The sites' keys follow from the `secret`.
    """

    settings: Settings
    data: sources.Data
    shares: Mapping[str, NDArray[np.int64]]
    classifier: Own | None
    inputs: dict[str, Any]
    sites: SiteData
    secret: bytes = field(default_factory=secrets.token_bytes, repr=False)

    @cached_property
    def roster(self) -> Roster | None:
        """With shared noise, all the sites."""
        if not self.settings.privacy.honest:
            return None
        keys = {name: self._key(name).masking.public for name in self.shares}
        return Roster(sites=keys, honest=self.settings.privacy.honest)

    @cached_property
    def job(self) -> Job:
        """As the sites are asked it."""
        return self.settings.job().with_roster(self.roster)

    @property
    def assumption(self) -> Assumption | None:
        roster = self.roster
        return Noise.of(self.plan, roster.honest).assumption(self.plan, roster) if roster else None

    def _key(self, name: str) -> SiteKey:
        return SiteKey(MaskingKey.derived(self.secret, name))

    @cached_property
    def plan(self) -> Plan:
        return strategy_named(self.settings.strategy).plan(self.settings.job())

    def counts(self) -> dict[str, NDArray[np.int64]]:
        """Each site's true number of images of each class."""
        labels = self.data.train.labels
        classes = len(self.data.train.classes)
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
            self.sites.encoder,
            SimulatedSites(dict(self.shares), self.data.test_sites or {}) if self._scores_sites else None,
            self.data.test_sites,
        )

    @property
    def _scores_sites(self) -> bool:
        asked = self.settings.report.site_scores
        return (
            bool(self.data.sites) and 1 < len(self.shares) <= _MOST_SCORED_SITES if asked is None else asked
        )

    def site(self, name: str, progress: Progress, ledger: Ledger | None = None) -> Site:
        data = replace(self.sites, images=self.sites.images.subset(self.shares[name]))
        site = open_site(name, data, progress, ledger)
        unnamed = strategy_named(IN_MEMORY) if self.settings.strategy == IN_MEMORY else None
        return replace(site, planned=(self.job, self.plan), strategy=unnamed, key=self._key(name))


def prepare(
    config: Config,
    progress: Progress = silent,
    *,
    data: Any = None,
    test: Any = None,
    classifier: Own | None = None,
    partition: object = None,
) -> Simulation:
    """All that is known before anything is spent. Whatever can be refused is refused here."""
    refuse_objects_in(config)
    settings = load_settings(config)
    strategies.allow(settings.strategy, settings.denoiser.kind)
    check_settings(settings, classifier is not None)
    if settings.engine == "ray":
        require_ray("engine=ray", "use engine=local")
    _require_pool(settings)
    _warn_of_unused_settings(settings, progress)
    warn_of_delta(settings.privacy, progress)
    settings, encoder = with_encoder(settings, progress)
    resolution = encoder.resolution if encoder else None
    loaded = sources.load(settings.data, settings.seed, progress, data=data, test=test, resolution=resolution)
    train = loaded.train
    shares = _shares(loaded, settings, partition, progress)
    require_quorum(settings, len(shares))

    facts: dict[str, Any] = ImageSpec.of(train).settings() | {"partition.clients": len(shares)}
    facts["privacy.unit"] = simulated_unit(train, settings, progress)
    if settings.privacy.is_shared:
        facts["privacy.honest"] = honest_among(len(shares), settings.privacy.honest)
        warn_of_trust(len(shares), facts["privacy.honest"], progress)
    facts |= {
        key: _IN_MEMORY for key, given in (("data.source", data), ("data.test", test)) if given is not None
    }
    if classifier is not None:
        facts["classifier.kind"] = "own"
    elif ":" in settings.classifier.kind:
        classifier = settings.classifier.kind
    settings = with_bundle(changed(settings, facts))

    job = settings.job()
    model = try_networks(settings, classifier)
    sites = checked_data(train, job, settings, settings.public.bundle, encoder, progress)
    loaded = apart_from_public(loaded, settings.public.bundle, sites.pool, progress)
    unstated = shares if settings.partition.is_own else loaded.sites or {}
    inputs = {
        "pool": sites.pool.fingerprint() if sites.pool else None,
        "train": train.fingerprint(),
        "test": loaded.test.fingerprint() if loaded.test else None,
        "sites": {name: share.tolist() for name, share in unstated.items()},
        "classifier": None
        if classifier is None
        else [[n, list(v.shape)] for n, v in model.state_dict().items()],
    }
    suggest_encoder(settings, train.size, progress)
    warn_of_small_classes(
        np.stack([unit_counts(train, job, share) for share in shares.values()]), job, progress
    )
    return Simulation(settings, loaded, shares, classifier, inputs, sites)


def _shares(loaded: sources.Data, settings: Settings, partition: object, progress: Progress) -> Sites:
    if settings.strategy == "central":
        return {"central": np.arange(len(loaded.train))}
    if loaded.sites and settings.partition.is_own:
        raise FedgenError("The data has sites of its own, and a partition is given too; keep one.")
    shares = loaded.shares(settings.partition, settings.seed, partition)
    if left := len(loaded.train) - sum(map(len, shares.values())):
        progress(
            Notice(f"Warning: the partition gives {left:,} of the {len(loaded.train):,} images to no client.")
        )
    return shares


def _require_pool(settings: Settings) -> None:
    """In a simulation, the pool and the settings that use it come together."""
    if settings.needs_pool and not settings.public.pool:
        raise FedgenError(
            "local.pool_mixups and local.pool_epochs need a pool; name one with public.pool, "
            "or let each site make its own with local.pool_share=0.3."
        )
    if settings.public.pool and not settings.needs_pool:
        raise FedgenError(
            "Nothing would use public.pool; it goes with local.pool_mixups or local.pool_epochs, without "
            "local.pool_share, in a strategy whose sites train the classifier."
        )


def _warn_of_unused_settings(settings: Settings, progress: Progress) -> None:
    local = settings.local
    denoiser = settings.denoiser
    unused = {
        "local": settings.strategy not in TRAINED_AT_SITES and (local.augment or local.uses_pool),
        "denoiser": settings.strategy != "feddiff" and (denoiser.augment or denoiser.views > 1),
    }
    if not settings.public.bundle and settings.public != PublicSettings(pool=settings.public.pool):
        progress(Notice("Warning: the settings under 'public' need a public.bundle, and are ignored."))
    if not settings.partition.is_dirichlet and settings.partition.alpha != Settings().partition.alpha:
        progress(Notice(f"Warning: partition.scheme={settings.partition.scheme} ignores partition.alpha."))
    for section in (name for name, is_set in unused.items() if is_set):
        progress(Notice(f"Warning: strategy={settings.strategy} ignores the views under '{section}'."))


def refuse_objects_in(config: Config) -> None:
    for key, value in flatten(config) if isinstance(config, Mapping) else ():
        if isinstance(value, Strategy) or callable(value) or hasattr(value, "load_partition"):
            raise FedgenError(
                f"{key} takes text; pass objects as fedgen.run(strategy=..., partition=..., classifier=...)."
            )
        if (
            key in ("data", "data.source", "data.test")
            and not isinstance(value, str)
            and hasattr(value, "__getitem__")
        ):
            raise FedgenError(f"{key} takes a name or a path; pass images as fedgen.run(data=..., test=...).")
