"""`fedgen run`: divide one data set among simulated sites, and run the Flower apps over a grid."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen import files, strategies
from fedgen.api.site import SiteData, checked_data, open_site
from fedgen.api.units import simulated_unit
from fedgen.classifier.choice import Own
from fedgen.config.baselines import IN_MEMORY, TRAINED_AT_SITES
from fedgen.config.data import ImageSpec
from fedgen.config.loading import (
    Config,
    carrying_on,
    changed,
    flatten,
    given_values,
    load_settings,
    under_revision,
)
from fedgen.config.public import PublicSettings
from fedgen.config.settings import Settings
from fedgen.data import sources
from fedgen.data.sites import Sites
from fedgen.encoders.opening import suggest_encoder, with_encoder
from fedgen.errors import FedgenError
from fedgen.federation.client_app import handle
from fedgen.federation.collection import SITES_TASK
from fedgen.federation.grids import require_ray
from fedgen.federation.grids.base import SiteGrid
from fedgen.federation.grids.local import LocalGrid
from fedgen.federation.server_app import collect_releases
from fedgen.federation.site import Site
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.plan import Plan
from fedgen.progress import Notice, Progress, Step, noted_in_errors, silent
from fedgen.public import store
from fedgen.public.opening import apart_from_public, with_bundle
from fedgen.runs.aggregate import AtServer
from fedgen.runs.changes import changed_keys, identity, keys_of_the_job
from fedgen.runs.folder import RunFolder, is_run, read_run
from fedgen.runs.lifecycle import check_settings, complete_run, require_quorum, try_networks, warn_of_delta
from fedgen.runs.result import Result
from fedgen.runs.site_scores import SimulatedSites
from fedgen.strategies import strategy_named
from fedgen.strategies.base import Strategy
from fedgen.strategies.class_sizes import unit_counts, warn_of_small_classes

_IN_MEMORY = "(in memory)"
_MOST_SCORED_SITES = 50


@dataclass(frozen=True)
class Simulation:
    """`shares` gives each site's indices into `data.train`. `inputs` tells apart what settings cannot."""

    settings: Settings
    data: sources.Data
    shares: Mapping[str, NDArray[np.int64]]
    classifier: Own | None
    inputs: dict[str, Any]
    sites: SiteData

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
            self.sites.encoder,
            SimulatedSites(dict(self.shares), self.data.test_sites or {}) if self._scores_sites else None,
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
        return replace(site, planned=(self.settings.job(), self.plan), strategy=unnamed)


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
    _refuse_objects_in(config)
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
    train, shares = loaded.train, _shares(loaded, settings, partition, progress)
    require_quorum(settings, len(shares))

    facts: dict[str, Any] = ImageSpec.of(train).settings() | {"partition.clients": len(shares)}
    facts["privacy.unit"] = simulated_unit(train, settings, progress)
    facts |= {
        key: _IN_MEMORY for key, given in (("data.source", data), ("data.test", test)) if given is not None
    }
    if classifier is not None:
        facts["classifier.kind"] = "own"
    elif ":" in settings.classifier.kind:
        classifier = settings.classifier.kind
    settings = with_bundle(changed(settings, facts))

    job, model = settings.job(), try_networks(settings, classifier)
    sites = checked_data(train, job, settings, job.public.bundle, encoder, progress)
    loaded = apart_from_public(loaded, job.public.bundle, sites.pool, progress)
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
    local, denoiser = settings.local, settings.denoiser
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


def _refuse_objects_in(config: Config) -> None:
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


def run(
    config: Config = None,
    *,
    out: str | os.PathLike[str] | None = None,
    data: Any = None,
    test: Any = None,
    classifier: Own | None = None,
    progress: Progress = silent,
    strategy: Strategy | None = None,
    partition: Any = None,
) -> Result:
    """Simulate a federation, and return its result. Mistakes raise `FedgenError`.

    `config` is the path of a YAML file, or a mapping with nested or dotted keys, such as
    `{"privacy.epsilon": 1}`. Files go to the folder `out`, by default one under `runs/` that is named
    after the settings. The same call carries on an interrupted run, and returns a finished one's result.

    `data` and `test` replace the settings' sources with `(images, labels)` or a torch `Dataset`; `data`
    may also map each site's name to one. `classifier` is a module, of which a copy is trained, or a function
    of (size, channels, classes) that builds one. `progress` is called with steps and notices.

    `strategy` is a `fedgen.plugin.Strategy`; without `out`, each call with one is a new run. `partition` is
    a function of (labels, clients, rng) that gives each record's client, or a partitioner of Flower Datasets.
    """
    start = time.monotonic()
    if isinstance(strategy, str) or isinstance(partition, str):
        raise FedgenError("strategy= and partition= take objects; give names in the settings.")
    for key, given in (("strategy", strategy), ("partition.scheme", partition)):
        config = config if given is None else given_values(config) | {key: IN_MEMORY}
    prepared = partial(prepare, data=data, classifier=classifier, partition=partition)
    with strategies.in_memory(strategy):
        if out is not None:
            config = as_begun(config, files.user_path(out))
        simulation = prepared(config, progress, test=test)
        path = _default_folder(simulation) if out is None else files.user_path(out)
        if is_run(path) and simulation.data.evaluation == "test":
            state = read_run(path).state
            if state.holds_out or state.evaluation == "held_out":
                unscored = changed(load_settings(config), {"data.test": None})
                simulation = _scored_as(prepared(unscored), simulation)
        with noted_in_errors(progress) as progress:
            return simulate(simulation, path, partial(_grid, progress), progress, time.monotonic() - start)


def as_begun(config: Config, path: Path) -> Config:
    """A run that is in `path` already goes on reading its data as it began to."""
    if not is_run(path):
        return config
    _refuse_objects_in(config)
    return carrying_on(load_settings(config), read_run(path).settings)


def _scored_as(dealt: Simulation, scored: Simulation) -> Simulation:
    """For a run that has held images out, and is now given test images. Its sites keep their shares."""
    data = replace(dealt.data, test=scored.data.test, test_sites=scored.data.test_sites, evaluation="test")
    inputs = dealt.inputs | {"test": scored.inputs["test"]}
    return replace(dealt, settings=scored.settings, data=data, inputs=inputs)


def simulate(
    simulation: Simulation,
    path: Path,
    grid: Callable[[Simulation, RunFolder], SiteGrid],
    progress: Progress,
    setup_seconds: float = 0,
) -> Result:
    @contextmanager
    def releases(folder: RunFolder) -> Iterator[None]:
        if not folder.result.exists() or not _has_same_inputs(folder, simulation):
            _take_inputs(folder, simulation)
            folder.add_time("setup", setup_seconds)
        if folder.state.sites is None:
            collect_releases(grid(replace(simulation, settings=folder.settings), folder), folder, progress)
        yield
        shutil.rmtree(_private(folder) / "sites", ignore_errors=True)

    if is_run(path):
        refuse_other_images(read_run(path), simulation)
    given, facts = simulation.at_server(), simulation.first_state()
    return complete_run(path, simulation.settings, releases, given, progress, **facts)


def _default_folder(simulation: Simulation) -> Path:
    """Named after the settings, and numbered where those have met other images before."""

    def is_the_same(earlier: RunFolder) -> bool:
        # Nothing tells whether a Strategy is the one that it was.
        return simulation.settings.strategy != IN_MEMORY and _has_same_inputs(earlier, simulation)

    def folder(settings: Settings) -> Path:
        name = f"{settings.strategy.replace(':', '_')}-{_digest(identity(settings))[:8]}"
        paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
        return next(one for one in paths if not is_run(one) or is_the_same(read_run(one)))

    earlier = folder(under_revision(simulation.settings, 1))
    return earlier if is_run(earlier) else folder(simulation.settings)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _private(folder: RunFolder) -> Path:
    """Where the simulated sites keep what comes from private data and so stays out of the run's folder."""
    return files.state_folder() / "simulations" / folder.state.id


def _fingerprints(simulation: Simulation) -> dict[str, Any]:
    """`inputs` covers all, `dealt` what the sites hold, and `classifier` the user's own."""
    inputs = simulation.inputs
    dealt = _digest([inputs[key] for key in ("pool", "train", "sites")])
    return {
        "format": 1,
        "inputs": _digest(inputs),
        "dealt": dealt,
        "classifier": _digest(inputs["classifier"]),
    }


def _recorded(folder: RunFolder, simulation: Simulation) -> dict[str, Any]:
    record = _private(folder) / "inputs.json"
    return json.loads(record.read_bytes()) if record.exists() else _fingerprints(simulation)


def _has_same_inputs(folder: RunFolder, simulation: Simulation) -> bool:
    return _recorded(folder, simulation)["inputs"] == _fingerprints(simulation)["inputs"]


def refuse_other_images(folder: RunFolder, simulation: Simulation) -> None:
    """Changed settings have a message of their own. An older record has only the fingerprint of all."""
    settings = carrying_on(simulation.settings, folder.settings)
    if _has_same_inputs(folder, simulation) or keys_of_the_job(folder.settings, settings, True):
        return
    dealt = _recorded(folder, simulation).get("dealt")
    is_explained = dealt is None and folder.state.sites and changed_keys(folder.settings, settings)
    if dealt != _fingerprints(simulation)["dealt"] and not is_explained:
        raise FedgenError(
            f"The training images, or their partition, have changed since {folder.path} was started; "
            "give --out a new folder, which is a new job that every site would pay for again."
        )


def _take_inputs(folder: RunFolder, simulation: Simulation) -> None:
    """Other test images are scored anew, and another classifier is trained anew."""
    now, evaluation = _fingerprints(simulation), simulation.data.evaluation
    if not _has_same_inputs(folder, simulation):
        folder.drop_result(samples=_recorded(folder, simulation).get("classifier") != now["classifier"])
    folder.update(
        evaluation=evaluation, holds_out=folder.state.holds_out or folder.state.evaluation == "held_out"
    )
    files.write_json(_private(folder) / "inputs.json", now, owner_only=True)


def _grid(progress: Progress, simulation: Simulation, folder: RunFolder) -> SiteGrid:
    settings, names = simulation.settings, simulation.shares
    if simulation.sites.encoder:
        with folder.timed("encoding"):
            simulation = replace(simulation, sites=simulation.sites.encoded(progress))
    if settings.engine == "ray":
        from fedgen.federation.grids.ray import RayGrid, worker_device

        bundle = store.bundle_named(name).path.read_bytes() if (name := settings.public.bundle) else b""
        device = worker_device(settings.device)
        remote = (replace(simulation.site(name, progress), bundle=bundle, device=device) for name in names)
        handlers = {site.name: partial(handle, site) for site in remote}
        return RayGrid(handlers, settings.ray, progress, settings.device)

    def local(index: int, name: str) -> Site:
        def report(done: float) -> None:
            if settings.rounds == 1:
                progress(Step(SITES_TASK, index + 0.99 * done, len(names)))

        ledger = Ledger(_private(folder) / "sites" / name)
        return replace(simulation.site(name, progress, ledger), on_step=report)

    return LocalGrid({name: partial(handle, local(at, name)) for at, name in enumerate(names)}, progress)
