"""Simulations, classifiers and benchmarks that were stored under revision 2 of the method.

`people.npz` names its patients, has copies and no test split. Its runs were given no `data.group`, and so
dealt and held out single images. In `half-done`, one site has answered, one has been charged and has a
checkpoint, and one has not begun.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fedgen
from fedgen.benchmarks.cells import load_bench
from fedgen.classifier.storage import read_card
from fedgen.config.loading import load_settings
from fedgen.release import open_release
from tests.deployment.federation import invoke
from tests.stored.helpers import answer_anew

SIMULATIONS = "dct", "encoder", "bundle", "tuned", "fedavg", "statistics", "statistics-encoder", "people"
ANEW = "sampling.count=2000", "sampling.pictures=30", "data.test=test.npz"


def contents(folder, *patterns):
    return {path: path.read_bytes() for pattern in patterns for path in Path(folder).rglob(pattern)}


def result_of(run):
    return json.loads(Path(run, "result.json").read_text())


def assert_same_logits(model, expected):
    images = torch.tensor(np.load("test.npz")["images"][: len(expected)]).permute(0, 3, 1, 2) / 255
    assert model.classes == ("shirt", "pullover", "dress")
    np.testing.assert_allclose(model(images).detach(), expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("name", [*SIMULATIONS, "first", "fetched", "adapted"])
def test_a_stored_classifier_gives_the_same_logits_and_score(recorded, name):
    path = recorded.paths[name]
    assert_same_logits(fedgen.load(path), recorded.logits[name])
    # An encoder's precision depends on the hardware.
    tolerance = 0.02 if "encoder" in name else 0.004
    assert fedgen.evaluate(path, "test.npz").accuracy == pytest.approx(
        recorded.evaluated[name], abs=tolerance
    )


@pytest.mark.parametrize("name", ["dct", "encoder"])
def test_a_stored_classifier_needs_neither_its_run_nor_its_encoders_folder(recorded, name):
    shutil.copy(Path(recorded.paths[name], "classifier.safetensors"), "lone.safetensors")
    shutil.rmtree("vit")
    assert_same_logits(fedgen.load("lone.safetensors"), recorded.logits[name])


@pytest.mark.parametrize("name", SIMULATIONS)
def test_the_command_of_a_finished_run_prints_its_result(recorded, name):
    run = recorded.paths[name]
    accuracy = result_of(run)["accuracy"]
    before = contents(run, "*.safetensors", "*.npz")
    printed = invoke(*recorded.words(name))
    assert "finished already" in printed
    assert f"{accuracy:.2%}" in printed
    assert result_of(run)["accuracy"] == accuracy
    assert contents(run, "*.safetensors", "*.npz").items() >= before.items()
    assert list(Path("runs").iterdir()) == [Path(recorded.paths["dct"])]


def test_the_command_of_a_half_done_run_finishes_it(recorded):
    before = contents("half-done", "client-0.safetensors")
    invoke(*recorded.words("half-done"))
    result = result_of("half-done")
    assert [client["status"] for client in result["clients"]] == ["ok"] * 3
    assert (result["unit"], result["evaluation"]) == ("record", "held_out")
    assert result["accuracy"] > 0.75
    assert contents("half-done", "client-0.safetensors") == before


def test_a_finished_run_takes_other_settings_for_the_server_and_keeps_its_releases(recorded):
    before = contents("people/releases", "*")
    assert "at no cost to the sites" in invoke(*recorded.words("people"), "sampling.count=300")
    assert result_of("people")["samples"] > 200
    assert "finished already" in invoke(*recorded.words("people"), "sampling.count=300")
    assert contents("people/releases", "*") == before


@pytest.mark.parametrize("name", ["people", "half-done"])
def test_a_stored_run_refuses_other_images(recorded, name):
    arrays = dict(np.load("people.npz"))
    np.savez("people.npz", **arrays | {"images": 255 - arrays["images"]})
    with pytest.raises(fedgen.FedgenError, match=r"images.* have changed"):
        invoke(*recorded.words(name))


@pytest.mark.parametrize("name", [*SIMULATIONS, "first"])
def test_stored_releases_aggregate_anew_and_lose_at_most_two_points(recorded, name):
    before = contents(Path(recorded.paths[name], "releases"), "*")
    invoke("aggregate", recorded.paths[name], *ANEW, "--out", "anew")
    result = result_of("anew")
    assert [client["status"] for client in result["clients"]] == ["ok"] * len(before)
    assert result["accuracy"] >= recorded.anew[name] - 0.02
    assert sorted(contents("anew/releases", "*").values()) == sorted(before.values())


@pytest.mark.parametrize("name", ["dct", "encoder", "people", "statistics-encoder"])
def test_stored_releases_lose_at_most_two_points_beside_a_new_one(recorded, name):
    answer_anew(Path(recorded.paths[name]), "client-1")
    invoke("aggregate", recorded.paths[name], *ANEW, "--out", "anew")
    result = result_of("anew")
    assert [client["status"] for client in result["clients"]] == ["ok", "ok"]
    assert result["accuracy"] >= recorded.anew[name] - 0.02


@pytest.mark.parametrize("name", [*SIMULATIONS, "first"])
def test_stored_settings_give_the_job_of_their_releases(recorded, name):
    run = Path(recorded.paths[name])
    jobs = {open_release(path).metadata.job for path in run.glob("releases/*")}
    assert jobs == {load_settings(run / "config.yaml").job()}


@pytest.mark.parametrize("name", ["bundle", "tuned", "fedavg"])
def test_a_stored_runs_settings_file_is_a_command_for_that_run(recorded, name):
    bundle = [] if name == "fedavg" else ["public.bundle=public"]
    assert "finished already" in invoke("run", f"{name}/config.yaml", *bundle, "--out", name)


@pytest.mark.parametrize("name", ["dct", "tuned"])
def test_a_stored_run_gives_pictures_of_its_classes(recorded, name):
    drawn = fedgen.sample(recorded.paths[name], 300, seed=1)
    with np.load("test.npz") as real:
        means = np.stack([real["images"][real["labels"] == label].mean(0) for label in range(3)])
    for label in range(3):
        distances = np.abs(means - drawn.images[drawn.labels == label].mean(0)).mean((1, 2, 3))
        assert distances.argmin() == label


@pytest.mark.parametrize("model", ["fetched", "dct"])
def test_a_stored_classifier_is_adapted_with_its_stored_latents(recorded, model):
    """The new file replaces the adapted classifier that is stored."""
    before = Path("own.safetensors").read_bytes()
    fedgen.adapt(recorded.paths[model], "scans", "own.safetensors")
    assert Path("own.safetensors").read_bytes() != before
    assert fedgen.evaluate("own.safetensors", "test.npz").accuracy > 0.8


def test_stored_classifiers_and_releases_state_their_guarantee(recorded):
    for path in (recorded.paths["fetched"], "first/releases/north.safetensors"):
        assert "ε=10, δ=1e-05 for each record" in invoke("privacy", "show", path)
    assert "NOT PRIVATE" in invoke("privacy", "show", recorded.paths["adapted"])


def test_the_command_of_a_stored_bench_computes_nothing_again(recorded):
    before = contents("bench/cells", "*.safetensors")
    accuracies = [result_of(cell)["accuracy"] for cell in Path("bench/cells").iterdir()]
    Path("bench/suite-table.md").unlink()
    assert "Finished already: 2 of 2 cells" in invoke(*recorded.words("bench"))
    assert all(f"{100 * one:.1f}" in Path("bench/suite-table.md").read_text() for one in accuracies)
    assert contents("bench/cells", "*.safetensors") == before


def test_a_stored_cell_stands_in_only_for_its_own_settings(recorded):
    for other in ("prior.components=3", "data.size=16", "partition.clients=2", "data.copies=drop"):
        bench = load_bench("suite.yaml", [other], folder=Path("bench"))
        assert not any(Path("bench/cells", cell.name).exists() for cell in bench.cells())


def test_a_stored_encoder_has_no_middle_layers_whatever_its_depth(recorded):
    run = Path(recorded.paths["encoder"])
    assert load_settings(run / "config.yaml").codec.layers == ()
    assert read_card(run / "classifier.safetensors").front.codec.layers == ()
