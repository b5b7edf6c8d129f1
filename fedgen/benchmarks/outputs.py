"""Writing a bench's tables, plots and page from whatever its cells have found so far."""

import base64
from dataclasses import dataclass
from pathlib import Path

from fedgen import files
from fedgen.benchmarks import markup
from fedgen.benchmarks.cells import Bench
from fedgen.benchmarks.csv_files import Line, as_csv, lines_of
from fedgen.benchmarks.plots import AXES, plots, saved
from fedgen.benchmarks.short_paths import path_shortener
from fedgen.benchmarks.store import Store
from fedgen.benchmarks.summary import summarise
from fedgen.benchmarks.table import Table, tables_of
from fedgen.runs.report.templating import templates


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
    tables = shortened(tables_of(bench, summaries))
    rows, cells = shortened(lines_of(bench, summaries))
    texts = {"-results.csv": as_csv(cells), "-table.csv": as_csv(rows)}
    for name, one in tables.items():
        texts |= {f"-{name}.md": markup.markdown(one), f"-{name}.tex": markup.latex(one)}
    contents: dict[str, bytes] = {}
    pictures = []
    for name, caption, figure in plots(bench, summaries, shortened):
        contents |= {f"-{name}.{kind}": saved(figure, kind) for kind in ("svg", "pdf")}
        pictures.append((caption, base64.b64encode(contents[f"-{name}.svg"]).decode()))
    table = tables["table"]
    texts[".html"] = _render("page.html", table=table, tables=tables.values(), pictures=pictures)
    contents |= {ending: text.encode(errors="replace") for ending, text in texts.items()}
    for ending, content in contents.items():
        files.write_bytes(store.path / f"{bench.name}{ending}", content)
    optional = {"-paper.md", "-paper.tex", *(f"-{name}.{kind}" for name in AXES for kind in ("svg", "pdf"))}
    for stale in optional - contents.keys():
        (store.path / f"{bench.name}{stale}").unlink(missing_ok=True)
    return table, BenchResult(store.path, rows, cells, tables.get("paper", table))


def _render(template: str, **facts: object) -> str:
    return templates("fedgen.benchmarks").get_template(template).render(facts)
