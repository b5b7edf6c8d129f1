"""From a folder of PNGs to predictions, scores and more samples, through the commands."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fedgen
from fedgen.api.export import Samples
from fedgen.cli import trained
from fedgen.config.loading import changed, to_yaml
from fedgen.runs.folder import read_run
from tests.encoders.helpers import write_encoder
from tests.helpers import CLASSES, QUICK, command, stripes, words

README = Path(__file__).parents[2] / "README.md"


def save(folder, data, by_class=True):
    for index, (image, label) in enumerate(zip(data.images, data.labels, strict=True)):
        path = folder / (CLASSES[label] if by_class else "") / f"{index}-{CLASSES[label]}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(path)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder in which the README's commands for one's own images have run."""
    folder = tmp_path_factory.mktemp("own")
    save(folder / "scans", stripes())
    save(folder / "new-scans", stripes((4, 4, 4), size=(27, 20), seed=1), by_class=False)
    save(folder / "local-scans", stripes((20, 0, 10), seed=2))
    encoder = f"codec.model={write_encoder(folder / 'encoder')}"
    quick = {
        "run": [*words(QUICK), encoder],
        "plan": [encoder, "sampling.count=300", "--epsilons", 10, "--sites", 2],
    }
    block = re.search(r"## Your own images.*?```sh\n(.*?)```", README.read_text(), re.DOTALL)[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDGEN_CACHE", str(folder / "cache"))
        patch.setenv("FEDGEN_STATE", str(folder / "state"))
        for line in block.splitlines():
            arguments = shlex.split(line, comments=True)[1:]
            ran = command(*arguments, *quick.get(arguments[0], ()), cwd=folder)
            assert ran.returncode == 0, ran.stderr
            (folder / f"{arguments[0]}.txt").write_text(ran.stdout + ran.stderr)
    return folder


def test_data_shows_counts_and_a_sheet(work):
    assert re.search(r"middle\s+200", (work / "data.txt").read_text())
    assert Image.open(work / "contact-sheet.png").width > 100


def test_the_run_says_that_it_held_images_out(work):
    assert "120 held-out images" in (work / "run.txt").read_text()


def test_new_files_of_another_size_get_the_right_labels(work):
    with (work / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 12
    for row in rows:
        assert row["file"].endswith(f"-{row['label']}.png")
        assert sum(float(row[f"p_{name}"]) for name in CLASSES) == pytest.approx(1, abs=1e-4)


def test_evaluation_matches_classes_by_name_and_is_marked_not_private(work):
    assert "Not private" in (work / "evaluate.txt").read_text()
    scores = json.loads(command("evaluate", "runs/scans", "local-scans", "--json", cwd=work).stdout)
    assert {one["name"]: one["images"] for one in scores["classes"]} == {"top": 20, "middle": 0, "bottom": 10}
    assert (scores["accuracy"], scores["private"]) == (1, False)


def test_samples_come_as_class_folders_or_arrays_and_are_new(work):
    assert len(list(work.glob("synthetic/*/*.png"))) == 1000
    assert command("sample", "runs/scans", "--count", 7, "--out", "few.npz", cwd=work).returncode == 0
    with np.load(work / "few.npz") as few, np.load(work / "runs/scans/synthetic.npz") as first:
        assert few["images"].shape == (7, 9, 8, 1)
        assert not (few["images"][:, None] == first["images"]).all((2, 3, 4)).any()


def test_export_and_skipped_files(work, tmp_path):
    save(tmp_path / "scans", stripes((2, 2, 2)))
    (tmp_path / "scans/top/broken.png").write_bytes(b"\x89PNG")
    refused = command("data", "scans", cwd=tmp_path)
    assert (refused.returncode, "broken.png" in refused.stderr) == (2, True)
    ran = command("data", "scans", "data.unreadable=skip", "--export", "scans.npz", cwd=tmp_path)
    assert "top/broken.png" in ran.stdout
    assert (tmp_path / "scans.npz").stat().st_mode & 0o077 == 0
    with pytest.raises(fedgen.FedgenError, match="will not overwrite"):
        trained.sample(work / "runs/scans", 5, tmp_path / "scans.npz")
    with np.load(tmp_path / "scans.npz") as arrays:
        for image, label, name in zip(arrays["images"], arrays["labels"], arrays["files"], strict=True):
            assert np.array_equal(image[..., 0], Image.open(tmp_path / "scans" / name))
            assert name.startswith(arrays["classes"][label])
        assert len(arrays["images"]) == 6


def test_the_loaded_module_and_the_onnx_file_agree_without_fedgen(work):
    model, data = fedgen.load(work / "runs/scans"), stripes((2, 2, 1), seed=3)
    inputs = torch.tensor(data.images).permute(0, 3, 1, 2) / 255
    logits = model(inputs).detach()
    assert [model.classes[index] for index in logits.argmax(1)] == [CLASSES[label] for label in data.labels]
    np.save(work / "inputs.npy", inputs.numpy())
    script = (
        "import sys, numpy, onnxruntime; sys.modules['fedgen'] = sys.modules['torch'] = None;"
        "onnxruntime.disable_telemetry_events();"
        "session = onnxruntime.InferenceSession('runs/scans/classifier.onnx');"
        "numpy.save('logits.npy', session.run(None, {'images': numpy.load('inputs.npy')})[0]);"
        "print(*map(session.get_modelmeta().custom_metadata_map.get, ['classes', 'unit']), sep='\\n')"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=work)
    classes, unit = map(json.loads, printed.splitlines())
    assert (tuple(classes), unit) == (model.classes, "record")
    assert np.allclose(np.load(work / "logits.npy"), logits, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["predict", "scans", "new-scans"], "not a run's folder"),
        (["predict", "runs/scans", "new-scans", "data.size=4"], "fixes data.size"),
        (["sample", "runs/scans", "--count", "5", "--out", "scans"], "will not overwrite"),
        (["data", "scans", "--export", "runs/scans/synthetic.npz"], "belongs to a run"),
    ],
)
def test_a_mistake_is_named(work, arguments, cause):
    ran = command(*arguments, cwd=work)
    assert (ran.returncode, cause in ran.stderr) == (2, True)


def copy_of_run(work, target, changes):
    shutil.copytree(work / "runs/scans", target)
    (target / "config.yaml").write_text(to_yaml(changed(read_run(target).settings, changes)))
    return target


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"privacy.epsilon": 3}, "ε=3, δ=1e-05 for each record"),
        ({"privacy.epsilon": "inf"}, "NOT PRIVATE (the run had privacy.epsilon=inf)"),
        ({"privacy.reproducible": True}, "NOT PRIVATE (the run had privacy.reproducible=true)"),
    ],
)
def test_sampling_states_the_guarantee_of_the_run(work, tmp_path, capsys, monkeypatch, changes, said):
    drawn = Samples(stripes().images, stripes().labels, stripes().classes, None)
    monkeypatch.setattr("fedgen.api.sample.sample", lambda *_, **__: drawn)
    run = copy_of_run(work, tmp_path / "run", {"privacy.reproducible": False} | changes)
    trained.sample(run, 5, tmp_path / "few.npz")
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    ("setting", "trained_on", "scored", "warned"),
    [
        ("data.source", "flat", "./flat/", True),
        ("data.sites", "other,flat", "flat", True),
        ("data.source", "other", "flat", False),
        ("data.source", "split", "split", False),
    ],
)
def test_scoring_the_training_images_is_warned_of(
    work, tmp_path, capsys, monkeypatch, setting, trained_on, scored, warned
):
    monkeypatch.chdir(tmp_path)
    for seed, folder in enumerate(("flat", "split/train", "split/test")):
        save(tmp_path / folder, stripes((2, 2, 2), seed=seed))
    trained.evaluate(copy_of_run(work, tmp_path / "run", {setting: trained_on}), scored)
    assert ("include its training images" in capsys.readouterr().err) == warned
