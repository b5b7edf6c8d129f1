import math

import pytest
from typer.testing import CliRunner

from fedgen.benchmarks.cells import load_bench
from fedgen.cli import app
from fedgen.errors import FedgenError
from tests.benchmarks.helpers import write_suite

SUITE = {
    "base": {"partition": {"clients": 4}},
    "cases": {"Plain": None, "Filtered": {"fmf.drop": 0.5}, "Open": {"privacy": {"epsilon": "inf"}}},
    "grid": {"privacy.epsilon": [1, 10]},
    "seeds": [3, 4],
}


def test_cells_come_seed_by_seed_and_a_case_pins_an_axis(tmp_path):
    cells = load_bench(write_suite(tmp_path, **SUITE)).cells()
    rows = [(0.05, 1), (0.05, 10), (0.5, 1), (0.5, 10), (0.05, math.inf)]
    found = [(c.settings.seed, c.settings.fmf.drop, c.settings.privacy.epsilon) for c in cells]
    assert found == [(seed, *row) for seed in (3, 4) for row in rows]
    assert {cell.settings.partition.clients for cell in cells} == {4}
    assert len({cell.training for cell in cells}) == 6


def test_words_override_every_case_and_collapse_an_axis(tmp_path):
    bench = load_bench(write_suite(tmp_path, **SUITE), ["privacy.epsilon=2", "fmf.drop=0"], seeds=["7"])
    assert [(row.case, row.point) for row in bench.rows] == [(case, {}) for case in SUITE["cases"]]
    (cell,) = bench.cells()
    assert (cell.settings.seed, cell.settings.fmf.drop, cell.settings.privacy.epsilon) == (7, 0, 2)


def test_a_cell_is_named_by_what_it_computes(tmp_path):
    def name(*words):
        return load_bench(write_suite(tmp_path, title="Any"), words).cells()[0].name

    assert name() == name("privacy.epsilon=1e1", "engine=ray", "ray.cpus=2", "device=cpu")
    assert len({name(), name("seed=1"), name("data.source=mnist"), name("classifier.epochs=9")}) == 4


def test_a_quoted_figure_goes_to_the_rows_that_it_describes(tmp_path):
    quoted = [{"case": "Plain", "where": {"privacy.epsilon": "1e1"}, "accuracy": 73.4, "source": "A paper"}]
    path = write_suite(tmp_path, **SUITE, quoted=quoted)
    assert [len(row.quotes) for row in load_bench(path).rows] == [0, 1, 0, 0, 0]
    assert not any(row.quotes for row in load_bench(path, ["privacy.epsilon=3"]).rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grids": {}}, "unknown key 'grids'; use title, base"),
        ({"cases": ["Plain"]}, "cases should be a mapping"),
        ({"cases": {"Odd": {"fmf.dorp": 1}}}, "Case 'Odd': Unknown setting 'fmf.dorp'; did you mean"),
        ({"grid": {"privacy.epsilon": 1}}, "grid should give privacy.epsilon a list"),
        ({"grid": {"privacy.epsilon": [1, -1]}}, "privacy.epsilon cannot be -1"),
        ({"grid": {"privacy.epsilon": [1, 1.0]}}, "privacy.epsilon=1 twice"),
        ({"base": {"seed": 1}}, "list the seeds"),
        ({"seeds": [1, 1]}, "hold one twice"),
        ({"seeds": ["a"]}, "seeds.1 should be a valid integer"),
        ({"quality": {"encoder": "a/b", "count": 5}}, "unknown key 'quality.count'; use encoder, samples"),
        ({"quoted": [{"accuracy": 5}]}, "lacks quoted.1.source"),
        ({"quoted": [{"case": "Plane", "accuracy": 5, "source": "A"}]}, "did you mean 'Plain'"),
        ({"quoted": [{"where": {"privacy.epsilon": 7}, "accuracy": 5, "source": "A"}]}, "fits no row"),
    ],
)
def test_a_mistake_in_a_suite_is_named(tmp_path, change, message):
    with pytest.raises(FedgenError, match=message):
        load_bench(write_suite(tmp_path, **SUITE | change))


def test_a_dry_run_lists_the_work_and_writes_nothing(tmp_path):
    words = ["bench", str(write_suite(tmp_path, **SUITE)), "--out", str(tmp_path / "out"), "--seeds", "0"]
    listed = CliRunner().invoke(app, [*words, "--dry-run", "--only", "Plain", "--only", "Filtered"]).stdout
    assert "4 cells, 4 to run." in listed
    assert (listed.count("sites and server"), listed.count("server")) == (2, 4)
    assert not (tmp_path / "out").exists()
    assert "unknown case 'Plan'" in str(CliRunner().invoke(app, [*words, "--only", "Plan"]).exception)
    assert "No bench has run" in str(CliRunner().invoke(app, [*words, "--tables-only"]).exception)
