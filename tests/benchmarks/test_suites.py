"""The suites in experiments/suites: what they say as written, their stored results, and their runs."""

import itertools
import math
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from fedgen.api.out_files import write_class_folders
from fedgen.api.pretrain import make_bundle
from fedgen.benchmarks.cells import Cell, load_bench
from fedgen.benchmarks.outputs import write_outputs
from fedgen.benchmarks.runner import run_bench
from fedgen.benchmarks.store import Store
from fedgen.config.baselines import BUILT_IN
from fedgen.config.loading import changed, flat, load_settings, under_revision
from fedgen.formatting import setting
from fedgen.progress import silent
from tests.benchmarks.helpers import read_csv
from tests.encoders.helpers import write_encoder
from tests.helpers import PRETRAINING, stripes, write_stripes

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
SUITES = sorted(path.stem for path in EXPERIMENTS.glob("suites/*.yaml"))
RESULTS = sorted(path.name.removesuffix("-results.csv") for path in EXPERIMENTS.glob("results/*-results.csv"))

EPSILON, DATA = "privacy.epsilon", "data.source"
BASELINES = {"strategy", "fedavg.rounds", "classifier.kind"}
PUBLIC = {EPSILON, "public.bundle", "public.retrieval", "prior.enabled"}
PUBLIC |= {"denoiser.kind", "fmf.drop", "sampling.count"}
PARTITION = {"partition.scheme", "partition.clients", "partition.alpha"}
ALONE = {DATA, "strategy", EPSILON, "local.epochs"}

# For each suite: its rows, its seeds, how often the sites train for one seed, and the settings that vary.
DESIGNS = {
    "ablations": (6, 3, 2, {"fmf.drop", "fmf.score", "denoiser.kind", "classifier.kind"}),
    "bundles": (6, 3, 6, {DATA, EPSILON, "public.bundle"}),
    "clients": (36, 2, 30, BASELINES | {DATA, "partition.clients"}),
    "effort": (3, 1, 3, {"effort"}),
    "encoder": (10, 3, 10, {DATA, "data.sites", EPSILON, "partition.scheme", "partition.clients"}),
    "encoder-central": (4, 1, 4, {DATA, "data.sites"}),
    "fedcvae": (2, 3, 1, {"classifier.kind"}),
    "headline": (6, 3, 6, {DATA, EPSILON}),
    "heterogeneity": (36, 2, 30, BASELINES | {DATA, "partition.alpha"}),
    "hospitals": (8, 3, 8, ALONE),
    "joining": (
        10,
        3,
        10,
        {DATA, "data.sites", EPSILON, "codec.kind", "codec.model", "codec.features", "codec.pictures"}
        | PARTITION,
    ),
    "network": (6, 3, 6, {EPSILON, "denoiser.kind"}),
    "paper": (4, 2, 1, {"fmf.drop", "fmf.score"}),
    "people": (7, 3, 7, ALONE | {"privacy.unit"}),
    "privacy": (36, 2, 30, BASELINES | {DATA, EPSILON}),
    "public-different": (9, 1, 9, PUBLIC),
    "public-similar": (11, 1, 10, PUBLIC | {"public.steer", "sampling.neighbours"}),
    "quick": (8, 1, 8, BASELINES),
    "soundness": (5, 1, 4, {"strategy", "fedavg.rounds", "partition.alpha"}),
    "splits": (2, 3, 2, {"partition.alpha", "partition.clients"}),
    "strategies": (8, 3, 8, {"strategy", "fedavg.rounds"}),
    "training": (
        *(19, 3, 19),
        {"strategy", "partition.clients", "sampling.count", "classifier.kind", "public.pool"}
        | {f"privacy.{key}" for key in ("sampling", "accountant", "submodels", "dropout")}
        | {
            f"local.{key}"
            for key in ("views", "augment", "mixups", "pool_mixups", "pool_epochs", "pool_share")
        }
        | {"denoiser.views", "denoiser.augment"},
    ),
}


@cache
def written(name):
    return load_bench(EXPERIMENTS / f"suites/{name}.yaml")


def dotted(tree, prefix=""):
    for key, value in tree.items():
        yield from dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def varying(cells):
    """Under one revision, since the baselines keep the first one's defaults."""
    values = [flat(under_revision(cell.settings, 1)) for cell in cells]
    return {key for one in values for key in one if any(one[key] != other.get(key) for other in values)}


def test_every_suite_has_a_design_and_every_result_a_suite():
    assert set(RESULTS) <= set(SUITES) == set(DESIGNS)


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


@pytest.mark.parametrize("name", ["quick", "strategies"])
def test_a_suite_of_every_strategy_leaves_none_out(name):
    assert {cell.settings.strategy for cell in written(name).cells()} == set(BUILT_IN)


@pytest.mark.parametrize("name", RESULTS)
def test_stored_results_have_the_rows_of_their_suite(name):
    lines = read_csv(EXPERIMENTS / f"results/{name}-results.csv")
    cells = [(row, cell) for row in written(name).rows for cell in row.cells]
    assert [line["case"] for line in lines] == [row.case for row, _ in cells]
    for line, (row, cell) in zip(lines, cells, strict=True):
        values = flat(cell.settings)
        for key in ("strategy", "seed", DATA, EPSILON, "partition.clients", "partition.alpha", *row.point):
            is_number = isinstance(values[key], float)
            assert line[key] == (f"{values[key]:.10g}" if is_number else setting(values[key])), key
        assert line["status"] in ("done", "pending")
        if line["status"] == "done":
            assert 0 < float(line["accuracy"]) <= 1
            assert line["private"] == setting(math.isfinite(values[EPSILON]))
            assert float(line["epsilon_spent"] or "inf") <= values[EPSILON]


# These replace amounts and files, and leave every choice of method as the suite has it. Cells that differ
# only in the former become one, and the suites share a folder, so each distinct cell runs once.
TINY = {
    "effort": 1,
    "privacy.reproducible": True,
    "data.source": "stripes.npz",
    "data.sites": None,
    "data.size": 8,
    "data.validation": 0,
    "partition.clients": 2,
    "partition.scheme": "even",
    "partition.alpha": 1,
    "prior.components": 1,
    "prior.dimensions": 8,
    "denoiser.channels": "8,8",
    "denoiser.steps": 2,
    "denoiser.sample_rate": 0.5,
    "sampling.count": 60,
    "sampling.pictures": 60,
    "sampling.steps": 2,
    "classifier.epochs": 1,
    "local.epochs": 1,
    "local.sample_rate": 0.5,
    "fedcvae.steps": 2,
    "fedcvae.width": 8,
    "dense.rounds": 2,
    "dense.steps": 2,
    "dense.width": 8,
}


def shrunk(cell):
    settings = cell.settings
    amounts = {"fedavg.rounds": min(settings.fedavg.rounds, 2)}
    amounts |= {EPSILON: 10} if math.isfinite(settings.privacy.epsilon) else {}
    amounts |= {"public.bundle": "bundle"} if settings.public.bundle else {}
    amounts |= {"codec.model": "./encoder"} if settings.codec.kind == "encoder" else {}
    return Cell(cell.label, changed(settings, TINY | amounts))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suites")
    with np.load(write_stripes(folder / "plain.npz", counts=(60, 60, 60), size=(8, 8))) as arrays:
        np.savez(folder / "stripes.npz", **arrays, train_person=np.arange(180) // 2)
    public = write_stripes(folder / "public.npz", seed=7, counts=(9, 9, 9), size=(8, 8))
    make_bundle(load_settings(PRETRAINING | {"data.source": public}), folder / "bundle", silent)
    (folder / "runs").mkdir()
    write_class_folders(folder / "runs/pool", stripes((9, 9, 9)))
    write_encoder(folder / "encoder")
    return folder


def weights(result):
    tensors = load_file(result.folder / "classifier.safetensors")
    return b"".join(tensors[name].tobytes() for name in sorted(tensors))


@pytest.mark.parametrize("name", SUITES)
def test_each_distinct_cell_runs_at_a_tiny_size_and_its_settings_take_effect(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("fedgen.strategies.baselines.dp_mix._OWN_POOL", 60)
    # The tables and plots would be drawn again after every cell; once, below, is enough.
    monkeypatch.setattr("fedgen.benchmarks.runner.write_outputs", lambda *_: None)
    bench = written(name)
    rows = tuple(replace(row, cells=(shrunk(row.cells[0]),)) for row in bench.rows)
    quality = bench.quality and bench.quality.model_copy(update={"encoder": "./encoder", "size": None})
    bench = replace(bench, rows=rows, quality=quality)
    outcomes = run_bench(bench, "out", workers=1)

    assert [(one.cell.label, one.record.cause) for one in outcomes if one.status != "done"] == []
    alike = {}
    for one in outcomes:
        settings, result, label = one.cell.settings, one.result, one.cell.label
        epsilon = settings.privacy.epsilon
        spent = pytest.approx(epsilon, rel=0.02) if math.isfinite(epsilon) else None
        sites = 1 if settings.strategy == "central" else 2
        unit = "group" if settings.privacy.unit == "auto" else settings.privacy.unit
        assert (result.strategy, result.unit) == (settings.strategy, unit), label
        assert [(client.status, client.epsilon) for client in result.clients] == [("ok", spent)] * sites, (
            label
        )
        assert all(client.epsilon <= epsilon for client in result.clients if client.epsilon), label
        assert (result.accuracy is not None, one.quality is not None) == (True, bool(quality)), label
        alike.setdefault(weights(result), []).append(label)
    # The noise is seeded, so a case whose setting did nothing would repeat another's classifier.
    assert [labels for labels in alike.values() if len(labels) > 1] == []

    write_outputs(bench, Store(folder / "out"))
    table = read_csv(folder / f"out/{name}-table.csv")
    assert [(line["case"], line["n"]) for line in table] == [(row.case, "1") for row in rows]
    assert all(row.case in (folder / f"out/{name}-table.md").read_text() for row in rows)
