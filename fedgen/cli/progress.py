"""Progress on standard error: bars on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

import typer
from rich import progress as bars
from rich.console import Console

from fedgen.cli.output import printable
from fedgen.formatting import duration
from fedgen.progress import Notice, Progress, Step

_SECONDS_BETWEEN_LINES = 10.0
_INTERRUPTED = 130


class _Lines:
    def __init__(self, stamp: Callable[[], str]) -> None:
        self._stamp = stamp
        self._began: dict[str, tuple[float, float]] = {}
        self._finished: set[str] = set()
        self._last = 0.0

    def __call__(self, event: Step | Notice) -> None:
        if isinstance(event, Notice):
            typer.echo(self._stamp() + printable(event.text), err=True)
            return
        now = time.monotonic()
        new = event.task not in self._began
        finished = event.done == event.total
        start, at_start = self._began.setdefault(event.task, (now, event.done))
        if event.task in self._finished or not (new or finished or now - self._last > _SECONDS_BETWEEN_LINES):
            return
        self._last = now
        if finished:
            self._finished.add(event.task)
            state = f"done in {duration(now - start)}"
        elif not event.total:
            state = f"{event.done:,.0f}"
        else:
            state = f"{event.done / event.total:.0%}"
            if event.done > at_start:
                left = (now - start) * (event.total - event.done) / (event.done - at_start)
                state += f", about {duration(left)} left"
        typer.echo(f"{self._stamp()}{event.task}: {state}", err=True)


@contextmanager
def _bars(stamp: Callable[[], str]) -> Iterator[Progress]:
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=4,
        speed_estimate_period=120,
    )
    tasks: dict[str, bars.TaskID] = {}

    def show(event: Step | Notice) -> None:
        if isinstance(event, Notice):
            display.console.print(stamp() + printable(event.text), markup=False, highlight=False, emoji=False)
            return
        if event.task not in tasks:
            tasks[event.task] = display.add_task(event.task, total=event.total, completed=int(event.done))
        display.update(tasks[event.task], completed=event.done, total=event.total)

    with display:
        yield show


@contextmanager
def reporting(*, resumable: bool = False, timestamps: bool = False) -> Iterator[Progress]:
    def stamp() -> str:
        return f"{datetime.now().astimezone().isoformat(timespec='seconds')} " if timestamps else ""

    try:
        if sys.stderr.isatty():
            with _bars(stamp) as show:
                yield show
        else:
            yield _Lines(stamp)
    except KeyboardInterrupt:
        advice = "; the same command carries on from here" if resumable else ""
        typer.echo(f"Interrupted{advice}.", err=True)
        raise typer.Exit(_INTERRUPTED) from None
