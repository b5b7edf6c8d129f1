"""Running what is left of a bench, with the outputs brought up to date as cells end."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from fedgen import files
from fedgen.benchmarks.cells import Bench, Cell, load_bench
from fedgen.benchmarks.outputs import BenchResult, write_outputs
from fedgen.benchmarks.run_cell import attempt, quality_encoder, refuse_changed_data
from fedgen.benchmarks.store import Outcome, Store
from fedgen.benchmarks.suite import Source
from fedgen.config.base import listed
from fedgen.federation.grids import has_ray, require_ray
from fedgen.formatting import counted, duration, measure_name, percent
from fedgen.progress import Notice, Progress, Step, silent

# Writing the outputs takes about one part in this many of the time.
_PATIENCE = 30


def bench(
    suite: Source,
    settings: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] = "runs/bench",
    seeds: Sequence[int] | None = None,
    only: Sequence[str] = (),
    workers: int | None = None,
    across: str | None = None,
    columns: Sequence[str] = (),
    progress: Progress = silent,
) -> BenchResult:
    """Run a suite, which is a YAML file or a mapping, and write its tables and plots to `out`.

    `settings` override every case, and the other arguments are the options of `fedgen bench`. The same call
    carries on. A cell that fails is not raised: it has a `status` and a `cause`, and the table says so.
    """
    store = Store(files.user_path(out))
    only = [only] if isinstance(only, str) else only
    loaded = load_bench(
        suite,
        changes=settings,
        seeds=listed(seeds),
        only=only,
        folder=store.path,
        across=across,
        columns=columns,
    )
    run_bench(loaded, out, only=only, workers=workers, progress=progress)
    return write_outputs(loaded, store)[1]


def run_bench(
    bench: Bench,
    out: str | os.PathLike[str],
    *,
    only: Sequence[str] = (),
    workers: int | None = None,
    progress: Progress = silent,
) -> list[Outcome]:
    """Compute the unfinished cells of the cases in `only`, or of all, and return those cases' outcomes.

    A cell that fails is recorded and not raised. By default there are as many `workers` as Ray has room for.
    """
    store = Store(files.user_path(out).absolute())
    cells = bench.cells(only)
    quality = bench.quality
    left = [cell for cell in cells if store.outcome(cell, quality).status != "done"]
    finished = len(cells) - len(left)
    if finished:
        refuse_changed_data([cell for cell in cells if cell not in left], store)
        progress(Notice(f"Finished already: {finished} of {counted(len(cells), 'cell')}."))
    if left and quality:
        # Find out now if it cannot be loaded, and download it once rather than in every worker.
        quality_encoder(quality)

    def ended(cell: Cell, cause: str | None) -> None:
        nonlocal finished
        finished += 1
        store.note(cell, cause=cause)
        update_outputs()
        for text in store.record(cell).warnings:
            progress(Notice(f"Warning: {cell.label}: {text}"))
        progress(Notice(f"[{finished}/{len(cells)}] {cell.label}: {_summary(store.outcome(cell, quality))}"))

    with _keeping_outputs(bench, store) as update_outputs:
        if workers == 1 or bench.local or not (workers or has_ray()):
            for cell in left:
                ended(cell, attempt(cell, store, quality, 1, partial(_relay, progress, cell)))
                gc.collect()
        elif left:
            require_ray(f"--workers {workers}", "leave that option out")
            from fedgen.benchmarks.ray_workers import run_on_ray

            progress(Notice(f"Running {counted(len(left), 'cell')} on Ray."))
            run_on_ray(left, store, quality, workers, ended, progress)
    return [store.outcome(cell, quality) for cell in cells]


@contextmanager
def _keeping_outputs(bench: Bench, store: Store) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each cell. Writing reads all cells, so it may wait for a later call.

    The outputs are up to date on entering, and on leaving for any cause.
    """
    due = 0.0
    is_stale = False

    def update() -> None:
        nonlocal due, is_stale
        start = time.monotonic()
        is_stale = start < due
        if not is_stale:
            write_outputs(bench, store)
            due = start + _PATIENCE * (time.monotonic() - start)

    update()
    try:
        yield update
    finally:
        if is_stale:
            write_outputs(bench, store)


def _relay(progress: Progress, cell: Cell, event: Step | Notice) -> None:
    """Warnings wait for the cell's end, as they must where another process computes it."""
    if isinstance(event, Notice) and not event.warning:
        progress(Notice(f"{cell.label}: {event.text}"))


def _summary(outcome: Outcome) -> str:
    result = outcome.result
    if outcome.status != "done" or result is None:
        return f"failed. {outcome.record.cause or 'It left no result here; put --out on a shared disk.'}"
    score = result.metrics.get(result.measure)
    accuracy = "not scored" if score is None else f"{percent(score)} {measure_name(result.measure)}"
    borrowed = ", with another cell's releases" if outcome.record.borrowed_from else ""
    return f"{accuracy} in {duration(result.seconds)}{borrowed}"
