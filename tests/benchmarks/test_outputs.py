"""Tables and plots from stored results whose figures are known."""

import math
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import fedgen
from fedgen import files
from fedgen.benchmarks import plots
from fedgen.benchmarks.cells import load_bench
from fedgen.benchmarks.notes import below_table
from fedgen.benchmarks.outputs import write_outputs
from fedgen.benchmarks.store import Store
from fedgen.benchmarks.summary import summarise
from fedgen.cli import app
from fedgen.runs.folder import open_run
from fedgen.runs.result import Client, Result
from fedgen.strategies.baselines import fedavg
from fedgen.strategies.baselines.local import Recipe
from tests.benchmarks.helpers import read_csv, write_suite

ODD = r"=<b>x</b> | *y* [z](w) $\frac{$ 5% & _"


def finish(store, cell, accuracy, **changes):
    epsilon = cell.settings.privacy.epsilon
    spent = epsilon * 0.9 if math.isfinite(epsilon) else None
    clients = [Client(name=f"s{n}", status="ok", epsilon=spent, upload_bytes=n * 1000) for n in (1, 3)]
    result = Result(
        strategy="feddiff",
        variant={"start": "prior"},
        private=spent is not None,
        unit="record",
        epsilon=spent,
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
        files.write_json(run.result, result.model_dump() | changes)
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
    assert "- ε is for each record." in text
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
    assert (out / "suite-table.tex").read_text().count(in_latex) == 3  # the title, the case and its note
    assert read_csv(out / "suite-table.csv")[3]["case"] == f"'{ODD}"


def test_only_what_varies_is_plotted_and_off_lies_beyond_every_budget(out):
    assert sorted(path.name for path in out.glob("*.pdf")) == ["suite-epsilon.pdf", "suite-upload.pdf"]
    assert (out / "suite.html").read_text().count('src="data:image/svg+xml') == 2
    lines = plots.series(summarise(load_bench(out / "suite.yaml"), Store(out)), "privacy.epsilon")[""]
    assert lines["Ours"].quoted == [(10, 73.4)]
    assert lines["Ours"].points == [(1, 50, 0), pytest.approx((10, 70, 10)), (math.inf, 90, 0)]
    (axes,) = plots.draw({"": {"_first": lines["Ours"]}}, "ε", ticks=True).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1", "10", "off"]
    assert 10 < axes.get_xticks()[-1] < axes.get_xlim()[1]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["_first", "hollow: quoted"]


def test_the_paper_table_has_methods_by_one_setting_with_the_best_in_bold(out):
    lines = (out / "suite-paper.md").read_text().splitlines()
    assert lines[2] == "| Case | ε=1 | ε=10 | Quoted (%), ε=10 | ε=off |"
    assert lines[4] == "| Ours | **50.0 ± 0.0** | 70.0 ± 10.0 | 73.4 [1] | 90.0 |"
    assert lines[5].endswith("| 30.0 ± 14.1 | – | – | – |")
    assert "- Still to run: 3 of 12 cells." in lines
    assert r"Ours & \textbf{50.0 $\pm$ 0.0} &" in (out / "suite-paper.tex").read_text()


def test_tables_are_not_emptied_for_words_that_never_ran(out):
    before = (out / "suite-table.md").read_text()
    words = ["bench", str(out / "suite.yaml"), "partition.clients=7", "--out", str(out), "--tables-only"]
    assert "the same KEY=VALUE" in str(CliRunner().invoke(app, words).exception)
    assert (out / "suite-table.md").read_text() == before


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        (["a/cells.zip", "b/scans"], ["cells", "scans"]),
        (["a/all.npz", "b/all.npz"], ["a/all.npz", "b/all.npz"]),
    ],
)
def test_data_goes_by_its_short_name_where_that_is_unambiguous(tmp_path, sources, names):
    bench = load_bench(write_suite(tmp_path, grid={"data.source": sources}))
    for row in bench.rows:
        finish(Store(tmp_path), row.cells[0], 0.5)
    table, _ = write_outputs(bench, Store(tmp_path))
    assert [row[1] for row in table.rows] == names
    assert f"<!-- {names[0]} -->" in (tmp_path / "suite-upload.svg").read_text()


def test_no_output_holds_a_local_path(tmp_path):
    home = tmp_path / "confidential files"
    model = str(home / "vit")
    base = {"codec.kind": "encoder", "codec.model": model, "data.test": str(home / "test.npz")}
    grid = {
        "data.source": [str(home / name / "all.npz") for name in ("north", "south")],
        "data.test": [str(home / name) for name in ("one.npz", "two.npz")],
    }
    bench = load_bench({"base": base, "grid": grid})
    store = Store(tmp_path / "out")
    failed, *done = bench.cells()
    store.note(failed, cause=f"{tmp_path}/confidential/features.sqlite is locked.")
    for cell in done:
        finish(
            store,
            cell,
            0.5,
            variant={"encoder": model},
            encoder={"name": model, "weights": "", "resolution": 8},
        )
    table, _ = write_outputs(bench, store)
    assert table.rows[-1][1:3] == ("south/all.npz", "two.npz")
    assert "features.sqlite is locked." in table.notes[-1]
    written = {path.name: path.read_bytes() for path in store.path.glob("suite*")}
    assert b"<!-- feddiff, data.test=two.npz -->" in written["suite-upload.svg"]
    assert [name for name, content in written.items() if b"confidential" in content] == []


def test_uneven_classes_are_compared_by_balanced_accuracy_and_older_figures_say_what_they_are(tmp_path):
    quoted = [{"where": {"privacy.epsilon": 1}, "accuracy": 73.4, "source": "A paper"}]
    bench = load_bench({"grid": {"privacy.epsilon": [1, 10]}, "quoted": quoted})
    scores = {"accuracy": 0.8, "balanced_accuracy": 0.4}
    for cell, stored in zip(bench.cells(), ({}, {"measure": "balanced_accuracy"}), strict=True):
        kinds = dict.fromkeys(("alone", "federated"), scores)
        comparison = {"images": 99, "own_images": True, "weight": None, "metrics": kinds} | stored
        held = dict.fromkeys(kinds, scores[stored.get("measure", "accuracy")])
        client = {"name": "a", "status": "ok", "epsilon": 1, "upload_bytes": 9, "scores": held}
        metrics = scores | {"classes": [{"images": 90}, {"images": 9}]}
        finish(Store(tmp_path), cell, 0.8, metrics=metrics, clients=[client | {"comparison": comparison}])
    table, found = write_outputs(bench, Store(tmp_path))
    assert {one.header: one.cells for one in table.columns}["Alone (%)"] == ("80.0 §", "40.0")
    assert any("mean balanced accuracy (plain where marked §)" in note for note in table.notes)
    assert [row["site_measure"] for row in found.rows] == ["accuracy", "balanced_accuracy"]
    assert "Balanced accuracy (%)" in (tmp_path / "suite-epsilon.svg").read_text()
    (line,) = plots.series(summarise(bench, Store(tmp_path)), "privacy.epsilon")[""].values()
    assert (line.points, line.quoted) == ([(1, 40, 0), (10, 40, 0)], [])


def test_columns_and_the_axis_can_be_chosen(tmp_path):
    grid = {"partition.alpha": [0.1, 1], "privacy.epsilon": [1, 10]}
    path = write_suite(tmp_path, grid=grid, table={"across": "partition.alpha", "columns": "accuracy,time"})
    for row in load_bench(path).rows:
        finish(Store(tmp_path), row.cells[0], 0.5)

    def headers(*options):
        ended = CliRunner().invoke(
            app, ["bench", str(path), "--out", str(tmp_path), "--tables-only", *options]
        )
        assert ended.exit_code == 0, ended.exception
        return [(tmp_path / f"suite-{name}.md").read_text().splitlines()[2] for name in ("paper", "table")]

    assert headers() == [
        "| Strategy | ε | α=0.1 | Time, α=0.1 | α=1 | Time, α=1 |",
        "| Strategy | α | ε | Accuracy (%) | Time |",
    ]
    assert headers("--across", "privacy.epsilon", "--columns", "upload")[0] == "| Strategy | α | ε=1 | ε=10 |"
    for options, cause in (({"columns": ["speed"]}, "no column 'speed'"), ({"across": "seed"}, "no axis")):
        with pytest.raises(fedgen.FedgenError, match=cause):
            fedgen.bench(path, out=tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_notes_state_what_differs_from_the_defaults_and_nothing_that_does_not_apply(tmp_path):
    def notes(**suite):
        bench = load_bench(suite)
        return list(below_table(bench, summarise(bench, Store(tmp_path))))[:-1]

    cases = {"A": {}, "B": {"strategy": "fedavg", "local.epochs": 7}}
    base = {"data.sites": ["a.zip", "b.zip"], "data.size": 16, "effort": 2}
    common, own = notes(base=base, cases=cases, grid={"privacy.epsilon": [1, 2]})
    assert common.startswith(
        "privacy.delta=1e-05, effort=2, data.sites=[a.zip, b.zip], data.size=[16, 16], seeds"
    )
    assert own == "B: strategy=fedavg, local.epochs=7."
    assert "partition.clients" not in notes(base={"partition.scheme": "mine:PARTITIONER"})[0]
    (even,) = notes(base={"partition.scheme": "even"})
    assert even.startswith(
        "data.source=demo, partition.scheme=even, partition.clients=10, privacy.epsilon=10,"
    )


def test_a_method_has_one_look_whatever_else_is_drawn(tmp_path):
    def looks(**cases):
        bench = load_bench(
            {"cases": cases, "grid": {"partition.alpha": [0.1, 1], "privacy.epsilon": [1, 10]}}
        )
        store = Store(tmp_path / str(len(cases)))
        for cell in bench.cells():
            finish(store, cell, 0.5)
        found = [plots.series(summarise(bench, store), key)[""] for key in ("partition.alpha", "")]
        return {(name.partition(",")[0], line.look) for lines in found for name, line in lines.items()}

    few = looks(Vae={"strategy": "fedcvae"}, Ours={})
    many = looks(Avg={"strategy": "fedavg"}, Ours={}, Ablated={"fmf.drop": 0}, Vae={"strategy": "fedcvae"})
    assert few < many
    assert len(many) == len({look for _, look in many}) == 4


def test_a_baselines_cell_changes_with_the_defaults_that_it_fills_in(monkeypatch):
    def names():
        (cell,) = load_bench({"base": {"strategy": "fedavg"}}).cells()
        return {cell.name, cell.training}

    before = names()
    monkeypatch.setattr(fedavg, "_ONCE", replace(fedavg._ONCE, private=Recipe(9, 2.0)))
    assert not before & names()
