"""`fedgen bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedgen import files
from fedgen.cli import output
from fedgen.cli.arguments import Overrides
from fedgen.cli.progress import reporting
from fedgen.errors import FedgenError
from fedgen.formatting import counted

if TYPE_CHECKING:
    from fedgen.benchmarks.cells import Bench
    from fedgen.benchmarks.store import Store


def command(
    suite: Annotated[Path, typer.Argument(metavar="SUITE.yaml", help="The cases, grid and seeds.")],
    words: Overrides = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for runs and tables. Suites may share one.")
    ] = Path("runs/bench"),
    seeds: Annotated[str | None, typer.Option(metavar="0,1", help="Use these seeds instead.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="CASE", help="Run this case alone. May be repeated.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Cells at once; 1 uses no Ray. By default, all that fit."),
    ] = None,
    across: Annotated[
        str | None, typer.Option(metavar="KEY", help="The grid's axis for the paper table's columns.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="accuracy,time", help="Show only these figures in the tables.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells; write nothing.")] = False,
    tables_only: Annotated[
        bool, typer.Option("--tables-only", help="Write the tables and plots again; run nothing.")
    ] = False,
) -> None:
    """Run a suite of simulations and compare them. The same command carries on, and retries failures.

    \b
    Examples:
      fedgen bench experiments/suites/quick.yaml --out runs/bench
      fedgen bench experiments/suites/privacy.yaml privacy.epsilon=1 --seeds 0 --dry-run
    """
    with reporting(resumable=True) as progress:
        from fedgen.benchmarks.cells import load_bench
        from fedgen.benchmarks.store import Store

        cases = only or []
        store = Store(files.user_path(out))
        bench = load_bench(
            suite,
            words or (),
            seeds=None if seeds is None else seeds.split(","),
            only=cases,
            folder=store.path,
            across=across,
            columns=columns or (),
        )
        if dry_run:
            _list_cells(bench, store, cases)
            return
        if not tables_only:
            from fedgen.benchmarks.runner import run_bench

            run_bench(bench, out, only=cases, workers=workers, progress=progress)
        elif all(store.outcome(cell, None).status == "pending" for cell in bench.cells()):
            raise FedgenError(
                f"No bench has run in {out} with these settings; "
                "give its folder and the same KEY=VALUE words, or leave out --tables-only."
            )
    _show_table(bench, store)
    if failed := sum(store.outcome(cell, bench.quality).status == "failed" for cell in bench.cells(cases)):
        typer.echo(f"{counted(failed, 'cell')} failed; a rerun tries again.", err=True)
        raise typer.Exit(1)


def _list_cells(bench: "Bench", store: "Store", cases: list[str]) -> None:
    cells = bench.cells(cases)
    lines = []
    trainings = set[str]()
    for cell in cells:
        outcome = store.outcome(cell, bench.quality)
        work = "sites and server"
        if outcome.result:
            work = "" if outcome.status == "done" else "sample quality"
        elif cell.training in trainings or store.lender(cell):
            work = "server"
        trainings.add(cell.training)
        lines.append((cell.label, outcome.status, work, str(store.folder(cell))))
    output.table(("Cell", "State", "To do", "Folder"), lines, left=range(4))
    output.say(f"{counted(len(cells), 'cell')}, {sum(line[1] != 'done' for line in lines)} to run.")


def _show_table(bench: "Bench", store: "Store") -> None:
    from fedgen.benchmarks.outputs import write_outputs

    table, _ = write_outputs(bench, store)
    left = [index for index, column in enumerate(table.columns) if column.left]
    output.table([column.header for column in table.columns], table.rows, left)
    for note in table.notes:
        output.say(note)
    output.say(f"The page is {store.path / bench.name}.html; the tables and plots are beside it.")
