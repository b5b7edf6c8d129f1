"""Writing a bench's tables, plots and page from whatever its cells have found so far."""

import base64
from dataclasses import dataclass
from pathlib import Path

from fedgen import files
from fedgen.benchmarks import markup
from fedgen.benchmarks.cells import Bench
from fedgen.benchmarks.csv_files import Line, as_csv, cell_lines, rewritten, row_lines
from fedgen.benchmarks.plots import AXES, plots
from fedgen.benchmarks.short_paths import path_shortener
from fedgen.benchmarks.store import Store
from fedgen.benchmarks.summary import summarise
from fedgen.benchmarks.table import Table, build_table, paper_table
from fedgen.runs.report.page import templates


@dataclass(frozen=True, repr=False)
class BenchResult:
    """`rows` and `cells` are the lines of the two CSV files in `folder`. It prints as its table."""

    folder: Path
    rows: list[Line]
    cells: list[Line]
    _table: Table

    def __repr__(self) -> str:
        return markup.markdown(self._table)

    def _repr_html_(self) -> str:
        return _render("notebook.html", table=self._table)


def write_outputs(bench: Bench, store: Store) -> tuple[Table, BenchResult]:
    """The files' names start with the suite's, so that several suites can share a folder."""
    summaries = summarise(bench, store)
    shortened = path_shortener(bench)
    table = build_table(bench, summaries)
    paper = paper_table(bench, summaries, table.notes)
    table = table.rewritten(shortened)
    paper = paper.rewritten(shortened) if paper else None
    drawn = list(plots(bench, summaries, shortened))
    rows = rewritten(row_lines(bench, summaries), shortened)
    cells = rewritten(cell_lines(bench, summaries), shortened)
    found = BenchResult(store.path, rows, cells, paper or table)
    texts = {"-results.csv": as_csv(found.cells), "-table.csv": as_csv(found.rows)}
    tables = {name: one for name, one in (("paper", paper), ("table", table)) if one}
    for name, one in tables.items():
        texts |= {f"-{name}.md": markup.markdown(one), f"-{name}.tex": markup.latex(one)}
    pictures = [(plot.caption, base64.b64encode(plot.svg).decode()) for plot in drawn]
    texts[".html"] = _render("page.html", table=table, tables=list(tables.values()), pictures=pictures)
    contents = {ending: text.encode(errors="replace") for ending, text in texts.items()}
    for plot in drawn:
        contents |= {f"-{plot.name}.svg": plot.svg, f"-{plot.name}.pdf": plot.pdf}
    for ending, content in contents.items():
        files.write_bytes(store.path / f"{bench.name}{ending}", content)
    optional = {"-paper.md", "-paper.tex", *(f"-{name}.{kind}" for name in AXES for kind in ("svg", "pdf"))}
    for stale in optional - contents.keys():
        (store.path / f"{bench.name}{stale}").unlink(missing_ok=True)
    return table, found


def _render(template: str, **facts: object) -> str:
    return templates("fedgen.benchmarks").get_template(template).render(facts)
