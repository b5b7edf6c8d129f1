"""Simulating a federation: divide one data set among sites, and run the Flower apps over a grid."""

import hashlib
import json
import os
import shutil
import time
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from fedgen import files
from fedgen.api.encoders import with_features
from fedgen.api.preparation import Simulation, prepare
from fedgen.classifier.choice import Own
from fedgen.config.loading import Config, under_revision
from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.federation.client_app import handle
from fedgen.federation.collection import SITES_TASK
from fedgen.federation.grids.base import SiteGrid
from fedgen.federation.grids.local import LocalGrid
from fedgen.federation.server_app import server_app
from fedgen.federation.site import Site
from fedgen.privacy.ledger import Ledger
from fedgen.progress import Notice, Progress, Step, silent
from fedgen.public import store
from fedgen.runs.aggregate import aggregate
from fedgen.runs.folder import RunFolder, continuing, identity, is_run, open_run, read_run
from fedgen.runs.result import Result


def run(
    config: Config = None,
    *,
    out: str | os.PathLike[str] | None = None,
    data: Any = None,
    test: Any = None,
    classifier: Own | None = None,
    progress: Progress = silent,
) -> Result:
    """Simulate a federation, and return its result. Mistakes raise `FedgenError`.

    `config` is the path of a YAML file, or a mapping with nested or dotted keys, such as
    `{"privacy.epsilon": 1}`. Files go to the folder `out`, by default one under `runs/` that is named
    after the settings. The same call carries on an interrupted run, and returns a finished one's result.

    `data` and `test` replace the settings' sources with `(images, labels)` or a torch `Dataset`; `data`
    may also map each site's name to one. `classifier` is a module, of which a copy is trained, or a function
    of (size, channels, classes) that builds one. `progress` is called with steps and notices.
    """
    start = time.monotonic()
    simulation = prepare(config, progress, data=data, test=test, classifier=classifier)
    path = _default_folder(simulation) if out is None else files.user_path(out)
    simulation = replace(simulation, settings=continuing(path, simulation.settings))
    with open_run(path, simulation.settings, **simulation.first_state()) as folder:
        if not _has_same_inputs(folder, simulation):
            raise FedgenError(
                f"The images or classifier have changed since {path} was started; give --out a new folder."
            )
        if folder.result.exists():
            progress(Notice(f"The run in {path} is finished already; give --out a new folder to repeat it."))
            return folder.read_result()
        files.write_bytes(_private(folder) / "inputs.json", _fingerprint(simulation), owner_only=True)
        folder.add_time("setup", time.monotonic() - start)
        if folder.state.sites is None:
            train = simulation.data.train
            if simulation.encoder:
                with folder.timed("encoding"):
                    train = with_features(train, simulation.encoder, simulation.settings.device, progress)
            with _grid(simulation, train, _private(folder) / "sites", progress) as grid:
                server_app(folder, simulation.at_server(), progress)(grid, grid.server_context())
        else:
            aggregate(folder, simulation.at_server(), progress)
        shutil.rmtree(_private(folder) / "sites", ignore_errors=True)
        return folder.read_result()


def _default_folder(simulation: Simulation) -> Path:
    """Named after the settings, and numbered where those have met other images before."""

    def folder(settings: Settings) -> Path:
        name = f"{settings.strategy}-{_digest(identity(settings))[:8]}"
        paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
        return next(one for one in paths if not is_run(one) or _has_same_inputs(read_run(one), simulation))

    earlier = folder(under_revision(simulation.settings, 1))
    return earlier if is_run(earlier) else folder(simulation.settings)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _private(folder: RunFolder) -> Path:
    """Where the simulated sites keep what comes from private data and so stays out of the run's folder."""
    return files.state_folder() / "simulations" / folder.state.id


def _fingerprint(simulation: Simulation) -> bytes:
    return json.dumps({"format": 1, "inputs": _digest(simulation.inputs)}).encode()


def _has_same_inputs(folder: RunFolder, simulation: Simulation) -> bool:
    record = _private(folder) / "inputs.json"
    return not record.exists() or record.read_bytes() == _fingerprint(simulation)


def _grid(simulation: Simulation, train: ImageSet, states: Path, progress: Progress) -> SiteGrid:
    settings, shares = simulation.settings, simulation.shares
    images = {name: train.subset(share) for name, share in shares.items()}
    site = partial(
        Site, device=settings.device, pool=simulation.pool, planned=(settings.job(), simulation.plan)
    )
    if settings.engine == "ray":
        from fedgen.federation.grids.ray import RayGrid

        if settings.public.bundle:
            site = partial(site, bundle=store.bundle_named(settings.public.bundle).path.read_bytes())
        remote = {name: partial(handle, site(name, data)) for name, data in images.items()}
        return RayGrid(remote, settings.ray, progress)

    def report(finished: int, done: float) -> None:
        if settings.rounds == 1:
            progress(Step(SITES_TASK, finished + 0.99 * done, len(shares)))

    sites = {
        name: partial(handle, site(name, data, Ledger(states / name), on_step=partial(report, index)))
        for index, (name, data) in enumerate(images.items())
    }
    return LocalGrid(sites, progress)
