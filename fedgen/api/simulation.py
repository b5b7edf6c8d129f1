"""Simulating a federation: divide one data set among sites, and run the Flower apps over a grid."""

import hashlib
import json
import os
import shutil
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedgen import files
from fedgen.config.loading import Config, changed, load_settings
from fedgen.config.settings import Settings
from fedgen.data import sources
from fedgen.data.partition import partition
from fedgen.devices import choose_device
from fedgen.errors import FedgenError
from fedgen.federation.client_app import Site
from fedgen.federation.grids.base import SiteGrid
from fedgen.federation.grids.local import LocalGrid
from fedgen.federation.server_app import SITES_TASK, server_app
from fedgen.privacy.plan import Plan
from fedgen.progress import Notice, Progress, Step, silent
from fedgen.runs.aggregate import aggregate
from fedgen.runs.folder import RunFolder, identity, open_run
from fedgen.runs.result import Result
from fedgen.strategies import STRATEGIES


@dataclass(frozen=True)
class Simulation:
    """All that is known before anything is spent. `shares` gives each site's indices into `data.train`."""

    settings: Settings
    data: sources.Data
    shares: dict[str, NDArray[np.int64]]
    plan: Plan


def prepare(config: Config, progress: Progress = silent) -> Simulation:
    settings = load_settings(config)
    choose_device(settings.device)
    data = sources.load(settings.data, settings.seed, progress)
    train = data.train
    facts = {"data.classes": train.classes, "data.size": train.size, "data.channels": train.channels}
    settings = changed(settings, facts)
    parts = partition(train.labels, len(train.classes), settings.partition, settings.seed)
    digits = len(str(len(parts) - 1))
    shares = {f"client-{index:0{digits}}": part for index, part in enumerate(parts)}
    return Simulation(settings, data, shares, STRATEGIES[settings.strategy].plan(settings.job()))


def run(
    config: Config = None, *, out: str | os.PathLike[str] | None = None, progress: Progress = silent
) -> Result:
    """Simulate a federation, and return its result.

    `config` is the path of a YAML file, or a mapping with nested or dotted keys, such as
    `{"privacy.epsilon": 1}`. Files go to the folder `out`, by default one under `runs/` that is named
    after the settings. The same call carries on an interrupted run, and returns a finished one's result.
    `progress` is called with a `Step` or a `Notice` as the work goes on. Mistakes raise `FedgenError`.
    """
    start = time.monotonic()
    simulation = prepare(config, progress)
    settings, data = simulation.settings, simulation.data
    path = default_folder(settings) if out is None else Path(out).expanduser()
    with open_run(path, settings, assumed_public=data.assumed_public, evaluation=data.evaluation) as folder:
        private_folder = files.state_folder() / "simulations" / folder.state.id
        _refuse_other_data(folder, data, private_folder / "data.json")
        if folder.result.exists():
            progress(Notice(f"The run in {path} is finished already; give --out a new folder to repeat it."))
            return folder.read_result()
        folder.add_time("setup", time.monotonic() - start)
        if folder.state.sites is None:
            with _grid(simulation, private_folder / "sites", progress) as grid:
                server_app(folder, data.test, progress)(grid, grid.server_context())
        else:
            aggregate(folder, data.test, progress)
        shutil.rmtree(private_folder / "sites", ignore_errors=True)
        return folder.read_result()


def default_folder(settings: Settings) -> Path:
    digest = hashlib.sha256(json.dumps(identity(settings)).encode()).hexdigest()
    return Path("runs") / f"{settings.strategy}-{digest[:8]}"


def _refuse_other_data(folder: RunFolder, data: sources.Data, record: Path) -> None:
    """The fingerprints come from private data, so they are kept outside the run's folder."""
    prints = {"format": 1, "train": data.train.fingerprint(), "test": data.test and data.test.fingerprint()}
    content = json.dumps(prints).encode()
    if not record.exists():
        files.write_bytes(record, content, owner_only=True)
    elif record.read_bytes() != content:
        raise FedgenError(
            f"The images have changed since {folder.path} was started; give --out a new folder."
        )


def _grid(simulation: Simulation, states: Path, progress: Progress) -> SiteGrid:
    settings, shares = simulation.settings, simulation.shares
    images = {name: simulation.data.train.subset(share) for name, share in shares.items()}
    if settings.engine == "ray":
        from fedgen.federation.grids.ray import RayGrid

        remote = {name: Site(name, data, device=settings.device) for name, data in images.items()}
        return RayGrid(remote, settings.ray, progress)

    def report(finished: int, done: float) -> None:
        progress(Step(SITES_TASK, finished + 0.99 * done, len(shares)))

    sites = {
        name: Site(name, data, states / name, settings.device, partial(report, index))
        for index, (name, data) in enumerate(images.items())
    }
    return LocalGrid(sites, progress)
