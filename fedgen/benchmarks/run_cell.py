"""Computing one cell, in whichever process."""

import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock

from fedgen import files
from fedgen.api.simulation import running
from fedgen.api.simulation.inputs import as_begun, refuse_other_images
from fedgen.api.simulation.preparing import prepare
from fedgen.benchmarks.cells import Cell
from fedgen.benchmarks.store import Store, quality_key
from fedgen.benchmarks.suite import Quality
from fedgen.config.loading import changed
from fedgen.data import sources
from fedgen.data.readers import is_named
from fedgen.data.readers.npz import read_npz
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.encoders.model import Encoder
from fedgen.encoders.weights import read_weights
from fedgen.errors import FedgenError, summary
from fedgen.progress import Notice, Progress, recording, silent
from fedgen.quality.scores import sample_quality
from fedgen.runs.folder import RunFolder, is_run, open_run, read_run


def attempt(
    cell: Cell, store: Store, quality: Quality | None, workers: int, progress: Progress = silent
) -> str | None:
    """Finish the cell, or return the cause of its failure. A disk that cannot be written is raised."""
    notices: list[Notice] = []
    listen = recording(progress, notices)
    try:
        with files.writing(store.lock(cell)):
            store.lock(cell).parent.mkdir(parents=True, exist_ok=True)
        # Another bench may be at the same work, as may a worker that outlived a killed one.
        with FileLock(store.lock(cell)):
            store.note(cell, cause=None)
            if store.outcome(cell, None).result is None:
                _run(cell, store, workers, listen)
                store.note(cell, warnings=tuple(one.warning for one in notices if one.warning))
            if quality and store.outcome(cell, quality).status != "done":
                _measure(cell, store, quality, listen)
    except files.WriteError:
        raise
    except Exception as error:
        # A site's own error reaches the run only as a notice.
        first = [one.warning for one in notices if one.warning and " failed" in one.warning][:1]
        cause = str(error) if isinstance(error, FedgenError) else f"{summary(error)}."
        return " ".join([*first, cause])
    return None


def refuse_changed_data(finished: Sequence[Cell], store: Store) -> None:
    """A cell's name covers only its settings, so one cell of each source is compared with its images."""
    for cell in {cell.settings.data.model_dump_json(): cell for cell in finished}.values():
        if is_named(cell.settings.data.source) and not cell.settings.data.sites:
            continue
        try:
            simulation = prepare(as_begun(changed(cell.settings, {"engine": "local"}), store.folder(cell)))
        except FedgenError:
            continue  # the figures still hold where the images are no longer at hand
        refuse_other_images(read_run(store.folder(cell)), simulation)


def _run(cell: Cell, store: Store, workers: int, progress: Progress) -> None:
    folder = store.folder(cell)
    threads = torch.get_num_threads()
    begun = is_run(folder)
    store.note(cell, workers=workers, threads=threads, hardware=hardware(cell.settings.device), resumed=begun)
    if not (begun and read_run(folder).state.sites):
        lender = store.lender(cell)
        store.note(cell, borrowed_from=lender.path.name if lender else None)
        if lender:
            _borrow(cell, folder, lender)
    running.run(changed(cell.settings, {"engine": "local"}), out=folder, progress=progress)


def _borrow(cell: Cell, folder: Path, lender: RunFolder) -> None:
    """Leave the run as it would be had its own sites just answered, in the time that the lender's took."""
    prepared = prepare(changed(cell.settings, {"engine": "local"}))
    theirs = lender.state
    with open_run(folder, prepared.settings, **prepared.first_state()) as run:
        for site in theirs.sites or {}:
            files.link(lender.release(site), run.release(site))
        run.update(sites=theirs.sites, answered=theirs.answered, stages={"sites": theirs.stages["sites"]})


def quality_encoder(quality: Quality) -> Encoder:
    weights = read_weights(quality.encoder)
    return Encoder(weights, quality.size or weights.side)


def _measure(cell: Cell, store: Store, quality: Quality, progress: Progress) -> None:
    run = read_run(store.folder(cell))
    real = sources.load(run.settings.data, cell.settings.seed).test
    if real is None:
        raise FedgenError("The run's scoring images are gone; restore them, or give --out a new folder.")
    keep_freed_memory()
    encoder = quality_encoder(quality)
    device = choose_device(cell.settings.device)
    scores = sample_quality(
        real, read_npz(run.synthetic), encoder, samples=quality.samples, device=device, progress=progress
    )
    store.note(cell, quality=store.record(cell).quality | {quality_key(quality): scores})


def hardware(device_setting: str) -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    device = choose_device(device_setting)
    gpu = f", {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    return f"{processor} ({cores} logical cores){gpu}"
