"""`fedgen.evaluate`, `predict` and `sample`, and how a result prints."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset

import fedgen
from fedgen.api.trained import card_of
from tests.helpers import CLASSES, QUICK, SMALL_PRIOR, command, stripes, write_stripes


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    config = QUICK | SMALL_PRIOR | {"data.source": write_stripes(folder / "data.npz")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDGEN_STATE", str(folder / "state"))
        return fedgen.run(config, out=folder / "<b>run")


def test_evaluate_agrees_with_the_run_and_the_command(result):
    source, test = result.folder.parent / "data.npz", stripes((30, 30, 30), seed=99)
    scores = fedgen.evaluate(result, source)
    assert (scores.accuracy, scores.auroc, scores.images) == (result.accuracy, result.metrics["auroc"], 90)
    assert fedgen.evaluate(result.folder / "classifier.safetensors", (test.images, test.labels)) == scores
    assert json.loads(command("evaluate", result.folder, source, "--json").stdout) == vars(scores)
    assert len(repr(scores)) < 200


@pytest.mark.parametrize("count", [1, 2, 7])
def test_predict_takes_images_without_labels_in_any_usual_form(result, count):
    data = stripes(seed=5).subset(np.arange(count))
    pictures = [Image.fromarray(one[..., 0]) for one in data.images]
    tensor = torch.tensor(data.images).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        wanted = fedgen.load(result)(tensor).softmax(1).numpy()
    calibrated = card_of(result).calibration.applied(wanted)
    bare = TensorDataset(tensor)
    unlabelled = TensorDataset(tensor, torch.full((count,), -1))
    held = (
        bare,
        Subset(tensor, range(count)),
        DataLoader(bare, 2),
        unlabelled,
        iter(pictures),
        {"images": tensor},
    )
    for given in (data.images, tensor, pictures, list(data.images), (data.images, data.labels), *held):
        found = fedgen.predict(result, given)
        assert found.probabilities == pytest.approx(calibrated, abs=1e-3)
        assert (found.classes, found.labels.tolist()) == (CLASSES, wanted.argmax(1).tolist())


def test_one_image_is_not_taken_for_many(result):
    with pytest.raises(fedgen.FedgenError, match="looks like one image"):
        fedgen.predict(result, stripes().images[0])


def test_samples_pair_pictures_labels_and_latents_and_repeat_by_seed(result):
    first, again, fresh = (fedgen.sample(result, 50, seed=seed) for seed in (3, 3, None))
    assert (first.images.shape, first.classes, len(first.latents)) == ((50, 9, 8, 1), CLASSES, 50)
    assert np.array_equal(first.latents, again.latents)
    assert not np.array_equal(first.latents, fresh.latents)
    assert (fedgen.predict(result, first.images).labels == first.labels).mean() > 0.9
    head = fedgen.load(result)[1:]
    assert (head(torch.tensor(first.latents).float()).argmax(1).numpy() == first.labels).mean() > 0.9
    with pytest.raises(fedgen.FedgenError, match="count cannot be 0"):
        fedgen.sample(result, 0)


def test_a_result_prints_short_with_its_guarantee_and_as_a_table(result):
    assert str(result) == repr(result)
    assert len(str(result)) < 600
    assert "Privacy:   ε=10, δ=1e-05 for each record" in str(result)
    assert "&lt;b&gt;run</td>" in result._repr_html_()


def test_evaluate_leaves_out_what_the_run_trained_on_and_says_how_to_leave_out_a_class(tmp_path):
    data = stripes()
    run = fedgen.run(QUICK, data=(data.images, data.labels), out=tmp_path / "run")
    with pytest.warns(fedgen.FedgenWarning, match="as the run was trained on them"):
        scores = fedgen.evaluate(run, (data.images, data.labels))
    assert (scores.images, scores.accuracy) == (run.metrics["images"], run.accuracy)
    assert fedgen.evaluate(run, (data.images, data.labels), settings={"data.copies": "keep"}).images == len(
        data
    )
    later = stripes((2, 2, 2), seed=7).images, ["0", "0", "1", "1", "owl", "owl"]
    with pytest.raises(fedgen.FedgenError) as refusal:
        fedgen.evaluate(run, later)
    remedy = re.search(r"data.rename='(.*?)'", str(refusal.value))[1]
    assert fedgen.evaluate(run, later, settings={"data.rename": remedy}).images == 4
