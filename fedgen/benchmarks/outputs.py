"""Writing a bench's tables, plots and page from whatever its cells have found so far."""

import base64
from collections.abc import Sequence

from fedgen import files
from fedgen.benchmarks import csv_files, markup
from fedgen.benchmarks.cells import Bench
from fedgen.benchmarks.plots import AXES, Plot, plots
from fedgen.benchmarks.store import Store
from fedgen.benchmarks.summary import summarise
from fedgen.benchmarks.table import Table, build_table
from fedgen.runs.report.page import templates


def write_outputs(bench: Bench, store: Store) -> Table:
    """The files' names start with the suite's, so that several suites can share a folder."""
    summaries = summarise(bench, store)
    table = build_table(bench, summaries)

    def write(ending: str, content: str | bytes) -> None:
        raw = content.encode(errors="replace") if isinstance(content, str) else content
        files.write_bytes(store.path / f"{bench.name}{ending}", raw)

    write("-results.csv", csv_files.results_csv(bench, summaries))
    write("-table.csv", csv_files.table_csv(bench, summaries))
    write("-table.md", markup.markdown(table))
    write("-table.tex", markup.latex(table))
    drawn = list(plots(summaries))
    for plot in drawn:
        write(f"-{plot.name}.svg", plot.svg)
        write(f"-{plot.name}.pdf", plot.pdf)
    for stale in AXES.keys() - {plot.name for plot in drawn}:
        for kind in ("svg", "pdf"):
            (store.path / f"{bench.name}-{stale}.{kind}").unlink(missing_ok=True)
    write(".html", _page(table, drawn))
    return table


def _page(table: Table, drawn: Sequence[Plot]) -> str:
    pictures = [(plot.caption, base64.b64encode(plot.svg).decode()) for plot in drawn]
    return templates("fedgen.benchmarks").get_template("page.html").render(table=table, pictures=pictures)
