"""Cells as Ray tasks. Each gets a new process, as only its end frees all of a worker's memory."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import ray
import torch

from fedgen.benchmarks.cells import Cell
from fedgen.benchmarks.run_cell import attempt
from fedgen.benchmarks.store import Store
from fedgen.benchmarks.suite import Quality
from fedgen.config.loading import changed
from fedgen.config.running import RaySettings
from fedgen.devices import worker_device
from fedgen.errors import FedgenError
from fedgen.federation.grids.ray import check_shares, count_slots, outcome_of, with_gpus
from fedgen.federation.grids.ray_runtime import running_ray
from fedgen.federation.grids.simulated import Failure
from fedgen.files import WriteError
from fedgen.progress import Progress

_WAIT_SECONDS = 1


def run_on_ray(
    cells: Sequence[Cell],
    store: Store,
    quality: Quality | None,
    workers: int | None,
    ended: Callable[[Cell, str | None], None],
    progress: Progress,
) -> None:
    """Start cells in order, passing over those that will borrow from one that is running."""
    addresses = {cell.settings.ray.address for cell in cells}
    asked = set(map(_request, cells))
    if len(addresses) > 1:
        raise FedgenError("The cells name different values of ray.address; set it once, under base.")
    for request in asked:
        check_shares(*request)
    waiting = list(cells)
    running: dict[ray.ObjectRef, Cell] = {}
    with running_ray(addresses.pop()):
        shares = {request: with_gpus(*request, progress) for request in asked}
        slots = max(map(count_slots, shares.values()))
        limit = min(workers or slots, slots, len({cell.training for cell in cells}))
        task = ray.remote(max_retries=0, max_calls=1)(_compute)
        try:
            while waiting or running:
                busy = {cell.training for cell in running.values()}
                cell = next((cell for cell in waiting if cell.training not in busy), None)
                if cell and len(running) < limit:
                    waiting.remove(cell)
                    share = shares[_request(cell)]
                    sized = task.options(num_cpus=share.cpus, num_gpus=share.gpus)
                    running[sized.remote(cell, store, quality, limit, Path.cwd(), Path.home())] = cell
                    continue
                for done in ray.wait(list(running), timeout=_WAIT_SECONDS)[0]:
                    if isinstance(cause := outcome_of(done), Failure):
                        cause = (
                            f"{cause.cause[0].upper()}{cause.cause[1:]}; if memory ran out, lower --workers."
                        )
                    ended(running.pop(done), cause)
        finally:
            for unfinished in running:
                ray.cancel(unfinished, force=True)


def _request(cell: Cell) -> tuple[RaySettings, str]:
    return cell.settings.ray, cell.settings.device


def _compute(
    cell: Cell, store: Store, quality: Quality | None, workers: int, directory: Path, home: Path
) -> str | WriteError | None:
    cell = replace(cell, settings=changed(cell.settings, {"device": worker_device(cell.settings.device)}))
    torch.set_num_threads(max(1, math.floor(cell.settings.ray.cpus)))
    # Paths may be relative or start with ~, and a private Ray has a home folder of its own.
    os.chdir(directory)
    os.environ["HOME"] = str(home)
    try:
        return attempt(cell, store, quality, workers)
    except WriteError as error:
        return WriteError(*error.args)
