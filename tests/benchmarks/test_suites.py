"""The suites in experiments/suites: what they say as written, and their stored results."""

import itertools
import math
from functools import cache
from pathlib import Path

import pytest
import yaml

from fedgen.benchmarks.cells import load_bench
from fedgen.config.baselines import BUILT_IN
from fedgen.config.loading import flat, load_settings
from fedgen.formatting import setting
from tests.benchmarks.helpers import read_csv

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
SUITES = sorted(path.stem for path in EXPERIMENTS.glob("suites/*.yaml"))
RESULTS = sorted(path.name.removesuffix("-results.csv") for path in EXPERIMENTS.glob("results/*-results.csv"))

EPSILON, DATA = "privacy.epsilon", "data.source"
BASELINES = {"strategy", "fedavg.rounds", "classifier.kind"}
PARTITION = {"partition.scheme", "partition.clients", "partition.alpha"}
SITES = {DATA, "data.sites"}
SPLITS = {"partition.scheme", "partition.clients"}
LOCAL = {"codec.kind", "local.epochs", "local.learning_rate", "local.sample_rate"}

# For each suite: its rows, its seeds, how often the sites train for one seed, and the settings that vary.
DESIGNS = {
    "ablations": (7, 3, 6, {"strategy", "fmf.drop", "denoiser.kind"} | SPLITS),
    "amplification": (5, 3, 5, {"privacy.sampling", "privacy.submodels", "privacy.dropout"}),
    "baselines": (16, 3, 16, SITES | BASELINES | LOCAL | {EPSILON}),
    "baselines-tuning": (58, 1, 58, SITES | BASELINES | LOCAL | {EPSILON}),
    "clients": (36, 2, 30, BASELINES | {DATA, "partition.clients"}),
    "encoder": (14, 3, 14, SITES | SPLITS | {EPSILON}),
    "encoder-central": (6, 1, 6, SITES),
    "headline": (6, 3, 6, {DATA, EPSILON}),
    "heterogeneity": (36, 2, 30, BASELINES | {DATA, "partition.alpha"}),
    "joining": (10, 3, 10, SITES | PARTITION | {EPSILON, "codec.kind"}),
    "mixup": (
        *(5, 3, 5),
        {f"local.{key}" for key in ("views", "augment", "mixups", "pool_mixups", "pool_epochs")}
        | {"public.pool"},
    ),
    "paper": (4, 2, 1, {"fmf.drop", "fmf.score"}),
    "people": (12, 3, 12, {DATA, EPSILON, "privacy.unit"}),
    "pictures": (7, 3, 7, SPLITS | {DATA, EPSILON, "public.bundle", "public.tune"}),
    "privacy": (36, 2, 30, BASELINES | {DATA, EPSILON}),
    "quick": (8, 1, 8, BASELINES),
    "rapid": (4, 2, 4, {"public.bundle", "public.tune", "public.retrieval", "prior.enabled"}),
    "sharing": (20, 3, 20, SITES | SPLITS | {EPSILON, "privacy.noise"}),
    "sharing-central": (4, 3, 4, {DATA}),
    "soundness": (5, 1, 4, {"strategy", "fedavg.rounds", "partition.alpha"}),
}


@cache
def written(name):
    return load_bench(EXPERIMENTS / f"suites/{name}.yaml")


def dotted(tree, prefix=""):
    for key, value in tree.items():
        yield from dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def varying(cells):
    values = [flat(cell.settings) for cell in cells]
    return {key for one in values for key in one if any(one[key] != other.get(key) for other in values)}


def test_every_suite_has_a_design_and_results():
    assert set(RESULTS) == set(SUITES) == set(DESIGNS)


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_has_its_cells_and_varies_only_what_it_studies(name):
    bench, (rows, seeds, trainings, studied) = written(name), DESIGNS[name]
    cells = bench.cells()
    assert (len(bench.rows), len(cells)) == (rows, rows * seeds)
    assert len({cell.training for cell in cells}) == trainings * seeds
    assert varying([row.cells[0] for row in bench.rows]) == studied
    for row in bench.rows:
        assert [cell.settings.seed for cell in row.cells] == list(range(seeds))
        assert varying(row.cells) <= {"seed"}
    assert not any(cell.settings.privacy.reproducible for cell in cells)


@pytest.mark.parametrize("name", SUITES)
def test_each_row_has_the_values_that_the_file_states(name):
    suite = yaml.safe_load((EXPERIMENTS / f"suites/{name}.yaml").read_text())
    base, grid = (dict(dotted(suite.get(part, {}))) for part in ("base", "grid"))
    stated = []
    for case, tree in suite.get("cases", {"": {}}).items():
        own = dict(dotted(tree))
        axes = [[(key, value) for value in values] for key, values in grid.items() if key not in own]
        stated += [(case, load_settings(base | dict(point) | own)) for point in itertools.product(*axes)]
    assert [(row.case, row.cells[0].settings) for row in written(name).rows] == stated


def test_the_suite_of_every_strategy_leaves_none_out():
    assert {cell.settings.strategy for cell in written("quick").cells()} == set(BUILT_IN)


@pytest.mark.parametrize("name", RESULTS)
def test_stored_results_have_the_rows_of_their_suite(name):
    lines = read_csv(EXPERIMENTS / f"results/{name}-results.csv")
    cells = [(row, cell) for row in written(name).rows for cell in row.cells]
    assert [line["case"] for line in lines] == [row.case for row, _ in cells]
    for line, (row, cell) in zip(lines, cells, strict=True):
        values = flat(cell.settings)
        for key in ("strategy", "seed", DATA, EPSILON, "partition.clients", "partition.alpha", *row.point):
            is_number = isinstance(values[key], float)
            expected = f"{values[key]:.10g}" if is_number else setting(values[key])
            # A bench writes a source's name without its folder.
            assert Path(line[key]).name == Path(expected).name, key
        assert line["status"] == "done"
        assert 0 < float(line["accuracy"]) <= 1
        assert line["private"] == setting(math.isfinite(values[EPSILON]))
        assert float(line["epsilon_spent"] or "inf") <= values[EPSILON]
