"""Tables and plots from stored results whose figures are known."""

import math

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from fedgen import files
from fedgen.benchmarks import plots
from fedgen.benchmarks.cells import load_bench
from fedgen.benchmarks.store import Store
from fedgen.benchmarks.summary import summarise
from fedgen.cli import app
from fedgen.runs.folder import open_run
from fedgen.runs.result import Client, Result
from tests.benchmarks.helpers import read_csv, write_suite

ODD = r"=<b>x</b> | *y* [z](w) $\frac{$ 5% & _"


def finish(store, cell, accuracy):
    epsilon = cell.settings.privacy.epsilon
    spent = epsilon * 0.9 if math.isfinite(epsilon) else None
    clients = [Client(name=f"s{n}", status="ok", epsilon=spent, upload_bytes=n * 1000) for n in (1, 3)]
    result = Result(
        strategy="feddiff",
        variant={"start": "prior"},
        private=spent is not None,
        unit="record",
        accuracy=accuracy,
        evaluation="test",
        metrics={"balanced_accuracy": accuracy / 2},
        samples=1,
        assumed_public=(),
        seconds=10 + cell.settings.seed,
        stages={},
        versions={"torch": "2"},
        clients=(*clients, *[Client(name="lost", status="failed")] * (accuracy == 0.9)),
    )
    with open_run(store.folder(cell), cell.settings) as run:
        files.write_json(run.result, result.model_dump())
    store.note(cell, workers=2, threads=4, hardware="A chip")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    quoted = [{"case": "Ours", "where": {"privacy.epsilon": 10}, "accuracy": 73.4, "source": "A paper"}]
    cases = {"Ours": {}, ODD: {"fmf.drop": 0, "privacy.epsilon": 1}}
    grid = {"privacy.epsilon": [1, 10, "inf"]}
    path = write_suite(folder, title=ODD, cases=cases, grid=grid, seeds=[0, 1, 2], quoted=quoted)
    accuracies = [(0.5, 0.5, 0.5), (0.6, 0.7, 0.8), (0.9,), (0.2, 0.4)]
    for row, values in zip(load_bench(path).rows, accuracies, strict=True):
        for cell, accuracy in zip(row.cells, values, strict=False):
            finish(Store(folder), cell, accuracy)
    ended = CliRunner().invoke(app, ["bench", str(path), "--out", str(folder), "--tables-only"])
    assert ended.exit_code == 0, ended.exception
    return folder


def test_tables_give_the_mean_and_the_sample_deviation_beside_quoted_figures(out):
    text = (out / "suite-table.md").read_text()
    assert "| Ours | 10 | 70.0 ± 10.0 | 3 | 73.4 [1] | 9 | – | 11.0 s | 2.0 kB | start: prior |" in text
    assert "| Ours | off | 90.0 | 1 (2 pending, 1 site lost) | – | off |" in text
    assert "not measured here: [1] A paper." in text
    assert "cells at once: 2; threads per cell: 4; A chip" in text
    assert r"Ours & 10 & 70.0 $\pm$ 10.0 & 3 &" in (out / "suite-table.tex").read_text()
    row = read_csv(out / "suite-table.csv")[1]
    names = ("accuracy_std", "balanced_accuracy_mean", "upload_bytes_mean", "quoted_accuracy")
    assert [float(row[name]) for name in names] == pytest.approx([0.1, 0.35, 4000, 0.734])
    line = read_csv(out / "suite-results.csv")[4]
    names = ("seed", "privacy.epsilon", "accuracy", "versions", "hardware")
    assert [line[name] for name in names] == ["1", "10", "0.7", "torch=2", "A chip"]


def test_users_text_stays_text(out):
    shown = r"=&lt;b&gt;x&lt;/b&gt; | *y* [z](w) $\frac{$ 5% &amp; _"
    rendered = MarkdownIt().enable("table").render((out / "suite-table.md").read_text())
    for page in (rendered, (out / "suite.html").read_text()):
        assert f"<h1>{shown}</h1>" in page
        assert f">{shown}</td>" in page
    in_latex = r"=$<$b$>$x$<$/b$>$ $|$ {*}y{*} {[}z{]}(w) \$\textbackslash{}frac\{\$ 5\% \& \_"
    assert (out / "suite-table.tex").read_text().count(in_latex) == 2
    assert read_csv(out / "suite-table.csv")[3]["case"] == f"'{ODD}"


def test_only_what_varies_is_plotted_and_off_lies_beyond_every_budget(out):
    assert sorted(path.name for path in out.glob("*.pdf")) == ["suite-epsilon.pdf", "suite-upload.pdf"]
    assert (out / "suite.html").read_text().count('src="data:image/svg+xml') == 2
    lines = plots.series(summarise(load_bench(out / "suite.yaml"), Store(out)), "privacy.epsilon")
    assert lines["Ours"] == [(1, 50, 0), pytest.approx((10, 70, 10)), (math.inf, 90, 0)]
    (axes,) = plots.draw({"_first": lines["Ours"]}, "ε", ticks=True).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1", "10", "off"]
    assert 10 < axes.get_xticks()[-1] < axes.get_xlim()[1]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["_first"]
