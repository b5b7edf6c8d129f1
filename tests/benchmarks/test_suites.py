"""Every suite in experiments/suites, at a tiny size."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fedgen.api.pretrain import make_bundle
from fedgen.benchmarks.cells import load_bench
from fedgen.benchmarks.runner import run_bench
from fedgen.cli.out_files import write_class_folders
from fedgen.config.loading import load_settings
from fedgen.progress import silent
from tests.benchmarks.helpers import read_csv
from tests.encoders.helpers import write_encoder
from tests.helpers import PRETRAINING, stripes, words, write_stripes

SUITES = sorted((Path(__file__).parents[2] / "experiments/suites").glob("*.yaml"))

# These override every case and collapse their axes. Add the sizes of each new strategy here.
TINY = {
    "partition.clients": 2,
    "partition.alpha": 1,
    "privacy.epsilon": 10,
    "prior.components": 1,
    "denoiser.channels": "8,8",
    "denoiser.steps": 2,
    "denoiser.sample_rate": 0.1,
    "sampling.count": 60,
    "sampling.steps": 2,
    "classifier.epochs": 1,
    "local.epochs": 0.2,
    "fedavg.rounds": 2,
    "fedcvae.steps": 2,
    "dense.rounds": 2,
    "dense.steps": 2,
}
OWN = {"training": {"local.epochs": 1, "local.sample_rate": 0.5, "denoiser.sample_rate": 0.5, "data.size": 8}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, so that a cell that several suites have is run once."""
    folder = tmp_path_factory.mktemp("suites")
    with np.load(write_stripes(folder / "plain.npz", counts=(60, 60, 60), size=(8, 8))) as arrays:
        np.savez(folder / "stripes.npz", **arrays, train_person=np.arange(180))
    (folder / "runs").mkdir()
    public = write_stripes(folder / "public.npz", seed=7, counts=(9, 9, 9), size=(8, 8))
    make_bundle(load_settings(PRETRAINING | {"data.source": public}), folder / "runs/bundles/fashion", silent)
    (folder / "runs/bundles/cifar100").symlink_to("fashion")
    write_class_folders(folder / "runs/pool", stripes((9, 9, 9)))
    return folder


@pytest.mark.parametrize("path", SUITES, ids=lambda path: path.stem)
def test_the_suite_is_valid_as_written_and_runs_at_a_tiny_size(path, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("fedgen.strategies.baselines.dp_mix._OWN_POOL", 60)
    first_seed = load_bench(path).cells()[0].settings.seed
    tiny = TINY | OWN.get(path.stem, {}) | {"data.source": folder / "stripes.npz"}
    if path.stem.startswith("encoder"):
        tiny |= {"codec.model": write_encoder(folder / "encoder"), "data.sites": "null"}
    bench = load_bench(path, words(tiny), seeds=[first_seed])
    if bench.quality:
        tiny = {"encoder": str(write_encoder(folder / "encoder")), "size": None}
        bench = replace(bench, quality=bench.quality.model_copy(update=tiny))
    run_bench(bench, folder / "out", workers=1)
    lines = read_csv(folder / f"out/{path.stem}-results.csv")
    assert [(line["case"], line["cause"]) for line in lines if line["status"] != "done"] == []
    assert all(line["accuracy"] for line in lines)
