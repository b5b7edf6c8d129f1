import json
import os
import shutil
from pathlib import Path

import pytest

import fedgen
from fedgen.benchmarks.cells import load_bench
from fedgen.benchmarks.runner import run_bench
from fedgen.federation.site import Site
from tests.benchmarks.helpers import TINY, read_csv, write_suite
from tests.encoders.helpers import write_encoder
from tests.helpers import command, write_stripes


@pytest.fixture
def base(tmp_path):
    return TINY | {"data.source": str(write_stripes(tmp_path / "stripes.npz"))}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Drawing them takes longer than these cells do."""
    monkeypatch.setattr("fedgen.benchmarks.outputs.plots", lambda *_: ())


def run(folder, name="suite", only=(), **parts):
    return run_bench(load_bench(write_suite(folder, name, **parts)), folder / "out", workers=1, only=only)


def inodes(outcome):
    return [path.stat().st_ino for path in sorted(outcome.result.folder.glob("releases/*"))]


def test_another_suite_borrows_releases_and_finds_what_a_run_of_its_own_would(tmp_path, base):
    base |= {"privacy.epsilon": 10, "privacy.reproducible": True}
    (first,) = run(tmp_path, "one", base=base)
    written = (first.result.folder / "result.json").stat().st_mtime_ns
    cases = {"Renamed": {}, "Filtered": {"fmf.drop": 0.3}, "Skewed": {"partition.alpha": 5}}
    same, borrower, other = run(tmp_path, "two", base=base, cases=cases)

    assert (same.result.folder / "result.json").stat().st_mtime_ns == written
    assert inodes(borrower) == inodes(first) != inodes(other)
    assert (borrower.record.borrowed_from, other.record.borrowed_from) == (first.cell.name, None)
    assert borrower.result.stages["sites"] == first.result.stages["sites"]
    assert borrower.result.seconds == pytest.approx(sum(borrower.result.stages.values()), abs=0.02)
    alone = fedgen.run(base | cases["Filtered"], out=tmp_path / "alone")
    assert (alone.metrics, alone.clients) == (borrower.result.metrics, borrower.result.clients)
    assert alone.samples == borrower.result.samples < first.result.samples
    assert [len(read_csv(tmp_path / f"out/{name}-results.csv")) for name in ("one", "two")] == [1, 3]
    assert "†" in (tmp_path / "out/two-table.md").read_text()


def test_finished_cells_are_not_passed_off_as_those_of_changed_images(tmp_path, base):
    run(tmp_path, base=base)
    write_stripes(base["data.source"], seed=1)
    with pytest.raises(fedgen.FedgenError, match="have changed since"):
        run(tmp_path, base=base)
    Path(base["data.source"]).unlink()
    assert [outcome.status for outcome in run(tmp_path, base=base)] == ["done"]


def test_a_failed_cell_is_shown_and_tried_again_while_the_rest_go_on(tmp_path, base):
    cases = {"Late": {"data.source": str(tmp_path / "late.npz")}, "Fine": {}}
    assert [outcome.status for outcome in run(tmp_path, base=base, cases=cases)] == ["failed", "done"]
    assert "late.npz" in read_csv(tmp_path / "out/suite-results.csv")[0]["cause"]
    assert "| 0 (1 failed) |" in (tmp_path / "out/suite-table.md").read_text()

    shutil.copy(base["data.source"], tmp_path / "late.npz")
    assert [outcome.status for outcome in run(tmp_path, only=["Late"], base=base, cases=cases)] == ["done"]
    lines = read_csv(tmp_path / "out/suite-results.csv")
    assert [(line["status"], line["cause"]) for line in lines] == [("done", "")] * 2


def test_the_cause_of_a_failure_at_the_sites_is_recorded(tmp_path, base, monkeypatch):
    def answer(*_, **__):
        raise RuntimeError("no room at the site")

    monkeypatch.setattr(Site, "answer", answer)
    (outcome,) = run(tmp_path, base=base)
    assert outcome.status == "failed"
    assert "no room at the site" in outcome.record.cause


def test_a_stopped_bench_has_tables_for_the_first_seed_and_carries_on(tmp_path, base, monkeypatch):
    monkeypatch.setattr("fedgen.benchmarks.runner._PATIENCE", 1e9)
    bench = load_bench(write_suite(tmp_path, base=base, grid={"fmf.drop": [0, 0.2]}, seeds=[0, 1]))

    def stop(event):
        if getattr(event, "text", "").startswith("[2/4]"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_bench(bench, tmp_path / "out", workers=1, progress=stop)
    rows = read_csv(tmp_path / "out/suite-table.csv")
    assert [(row["n"], row["pending"]) for row in rows] == [("1", "1")] * 2

    # As a kill would leave it, just before the end of the second cell.
    (tmp_path / "out/cells" / bench.cells()[1].name / "result.json").unlink()
    outcomes = run_bench(bench, tmp_path / "out", workers=1)
    assert [outcome.record.resumed for outcome in outcomes] == [False, True, False, False]
    assert [bool(outcome.record.borrowed_from) for outcome in outcomes] == [False, True, False, True]
    assert [row["n"] for row in read_csv(tmp_path / "out/suite-table.csv")] == ["2", "2"]


@pytest.mark.parametrize(("patience", "listed"), [(0, "done"), (1e9, "pending")])
def test_tables_follow_the_cells_unless_writing_would_take_too_long(
    tmp_path, base, monkeypatch, patience, listed
):
    monkeypatch.setattr("fedgen.benchmarks.runner._PATIENCE", patience)
    seen = []

    def look(event):
        if getattr(event, "text", "").startswith("[1/1]"):
            seen.extend(line["status"] for line in read_csv(tmp_path / "out/suite-results.csv"))

    run_bench(load_bench(write_suite(tmp_path, base=base)), tmp_path / "out", workers=1, progress=look)
    assert seen == [listed]


def test_quality_is_added_to_a_finished_cell_without_running_it_again(tmp_path, base):
    (before,) = run(tmp_path, base=base)
    quality = {"encoder": str(write_encoder(tmp_path / "encoder")), "samples": 40}
    (after,) = run(tmp_path, base=base, quality=quality)
    assert (before.quality, after.result) == (None, before.result)
    (line,) = read_csv(tmp_path / "out/suite-results.csv")
    assert (line["quality_samples"], line["quality_private"]) == ("40", "false")
    assert float(line["frechet"]) == pytest.approx(after.quality.frechet)
    assert "‡ Not private" in (tmp_path / "out/suite-table.md").read_text()


def test_python_runs_a_mapping_and_gives_its_rows(tmp_path, base):
    suite = {"base": base, "cases": {"Good": {}, "Bad": {"data.source": "absent.npz"}}}
    found = fedgen.bench(suite, {"sampling.count": 90}, out=tmp_path / "out", seeds=[4], workers=1)
    assert [(row["case"], row["n"], row["failed"]) for row in found.rows] == [("Good", 1, 0), ("Bad", 0, 1)]
    assert [found.cells[0][key] for key in ("seed", "sampling.count")] == [4, 90]
    assert str(found) == (found.folder / "suite-table.md").read_text()
    assert "absent.npz does not exist" in found._repr_html_()


def test_on_ray_a_dead_worker_fails_one_cell_and_a_borrower_waits_for_its_lender(tmp_path, base):
    (tmp_path / "fatal.py").write_text("import os\ndef build(*_):\n    os._exit(1)\n")
    cases = {"Lends": {}, "Borrows": {"fmf.drop": 0.3}, "Dies": {"classifier.kind": "fatal:build"}}
    cases["Dies"]["partition.alpha"] = 1
    write_suite(tmp_path, base=base | {"data.source": "~/stripes.npz", "ray.cpus": 0.5}, cases=cases)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HOME": str(tmp_path)}
    ended = command("bench", "suite.yaml", "--out", "out", "--workers", 2, cwd=tmp_path, env=environment)

    assert ended.returncode == 1, ended.stderr
    lends, borrows, dies = read_csv(tmp_path / "out/suite-results.csv")
    assert [line["status"] for line in (lends, borrows, dies)] == ["done", "done", "failed"], ended.stderr
    assert "worker died" in dies["cause"]
    assert "worker died" in ended.stdout
    assert f"cells/{borrows['borrowed_from']}" == lends["run"]
    assert (lends["workers"], lends["threads"]) == ("2", "1")
    stored = json.loads((tmp_path / "out" / lends["run"] / "result.json").read_text())
    assert float(lends["accuracy"]) == pytest.approx(stored["accuracy"])
