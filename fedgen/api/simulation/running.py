"""Running a prepared simulation over a grid."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedgen import files, strategies
from fedgen.api.simulation.inputs import (
    as_begun,
    default_folder,
    has_same_inputs,
    lasting_secret,
    refuse_other_images,
    take_inputs,
)
from fedgen.api.simulation.preparing import Simulation, prepare
from fedgen.classifier.choice import Own
from fedgen.config.baselines import IN_MEMORY
from fedgen.config.loading import (
    Config,
    changed,
    given_values,
    load_settings,
)
from fedgen.devices import worker_device
from fedgen.errors import FedgenError
from fedgen.federation.client_app import handle
from fedgen.federation.collection import SITES_TASK
from fedgen.federation.grids.base import SiteGrid
from fedgen.federation.grids.local import LocalGrid
from fedgen.federation.server_app import collect_releases
from fedgen.federation.site import Site
from fedgen.privacy.ledger import Ledger
from fedgen.progress import Progress, Step, noted_in_errors, silent
from fedgen.public import store
from fedgen.runs.folder import RunFolder, is_run, read_run
from fedgen.runs.lifecycle import complete_run
from fedgen.runs.result import Result
from fedgen.strategies.base import Strategy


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
        path = default_folder(simulation, config) if out is None else files.user_path(out)
        if (
            out is None
            and is_run(path)
            and read_run(path).settings.codec.layers != simulation.settings.codec.layers
        ):
            config = as_begun(config, path)
            simulation = prepared(config, test=test)
        if is_run(path) and simulation.data.evaluation == "test":
            state = read_run(path).state
            if state.holds_out or state.evaluation == "held_out":
                unscored = changed(load_settings(config), {"data.test": None})
                simulation = _scored_as(prepared(unscored), simulation)
        with noted_in_errors(progress) as progress:
            return simulate(simulation, path, partial(_grid, progress), progress, time.monotonic() - start)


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
        if not folder.result.exists() or not has_same_inputs(folder, simulation):
            take_inputs(folder, simulation)
            folder.add_time("setup", setup_seconds)
        if folder.state.sites is None:
            begun = replace(simulation, settings=folder.settings, secret=lasting_secret(folder, simulation))
            rosters = [begun.roster] if begun.roster else []
            collect_releases(grid(begun, folder), folder, progress, rosters=lambda: rosters)
        yield
        shutil.rmtree(folder.private / "sites", ignore_errors=True)

    if is_run(path):
        refuse_other_images(read_run(path), simulation)
    given = simulation.at_server()
    facts = simulation.first_state()
    return complete_run(path, simulation.settings, releases, given, progress, **facts)


def _grid(progress: Progress, simulation: Simulation, folder: RunFolder) -> SiteGrid:
    settings = simulation.settings
    names = simulation.shares
    if simulation.sites.encoder:
        with folder.timed("encoding"):
            simulation = replace(simulation, sites=simulation.sites.encoded(progress))
    if settings.engine == "ray":
        from fedgen.federation.grids.ray import RayGrid

        bundle = store.bundle_named(name).path.read_bytes() if (name := settings.job().public.bundle) else b""
        device = worker_device(settings.device)
        remote = (replace(simulation.site(name, progress), bundle=bundle, device=device) for name in names)
        handlers = {site.name: partial(handle, site) for site in remote}
        return RayGrid(handlers, settings.ray, progress, settings.device)

    def local(index: int, name: str) -> Site:
        def report(done: float) -> None:
            if settings.rounds == 1:
                progress(Step(SITES_TASK, index + 0.99 * done, len(names)))

        ledger = Ledger(folder.private / "sites" / name)
        return replace(simulation.site(name, progress, ledger), on_step=report)

    return LocalGrid({name: partial(handle, local(at, name)) for at, name in enumerate(names)}, progress)
