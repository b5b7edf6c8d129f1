"""Running what is left of a bench, with the outputs brought up to date after every cell."""

import gc
import os
from collections.abc import Sequence
from functools import partial

from fedgen import files
from fedgen.benchmarks.cells import Bench, Cell
from fedgen.benchmarks.outputs import write_outputs
from fedgen.benchmarks.run_cell import attempt, quality_encoder
from fedgen.benchmarks.store import Outcome, Store
from fedgen.federation.grids import has_ray, require_ray
from fedgen.formatting import counted, duration, percent
from fedgen.progress import Notice, Progress, Step, silent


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
    store, cells, quality = Store(files.user_path(out).absolute()), bench.cells(only), bench.quality
    left = [cell for cell in cells if store.outcome(cell, quality).status != "done"]
    finished = len(cells) - len(left)
    if finished:
        progress(Notice(f"Finished already: {finished} of {counted(len(cells), 'cell')}."))
    if left and quality:
        # Find out now if it cannot be loaded, and download it once rather than in every worker.
        quality_encoder(quality)
    write_outputs(bench, store)

    def ended(cell: Cell, cause: str | None) -> None:
        nonlocal finished
        finished += 1
        store.note(cell, cause=cause)
        write_outputs(bench, store)
        progress(Notice(f"[{finished}/{len(cells)}] {cell.label}: {_summary(store.outcome(cell, quality))}"))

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


def _relay(progress: Progress, cell: Cell, event: Step | Notice) -> None:
    if isinstance(event, Notice):
        progress(Notice(f"{cell.label}: {event.text}"))


def _summary(outcome: Outcome) -> str:
    result = outcome.result
    if outcome.status != "done" or result is None:
        return f"failed. {outcome.record.cause or 'It left no result here; put --out on a shared disk.'}"
    accuracy = "not scored" if result.accuracy is None else percent(result.accuracy)
    borrowed = ", with another cell's releases" if outcome.record.borrowed_from else ""
    return f"{accuracy} in {duration(result.seconds)}{borrowed}"
