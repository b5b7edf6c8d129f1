"""Simulations in an encoder's features, and using what they made."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fedgen
from fedgen import FedgenError, files
from fedgen.api.simulation.preparing import prepare
from fedgen.benchmarks.cells import load_bench
from fedgen.benchmarks.runner import run_bench
from fedgen.codecs.base import as_input
from fedgen.config.codec import DEFAULT_ENCODER
from fedgen.data.readers.npz import write_npz
from fedgen.encoders.weights import read_weights
from fedgen.progress import Notice, Step
from fedgen.release import open_release
from tests.benchmarks.helpers import read_csv, write_suite
from tests.data.dicom_files import write_dicom
from tests.deployment.federation import invoke
from tests.encoders.helpers import on_encoder, write_encoder
from tests.helpers import CLASSES, NO_DENOISER, QUICK, stripes, write_stripes


@pytest.fixture
def config(tmp_path):
    source = write_stripes(tmp_path / "stripes.npz")
    return QUICK | on_encoder(write_encoder(tmp_path / "encoder")) | {"data.source": str(source)}


def texts(events):
    return " ".join(event.text for event in events if isinstance(event, Notice))


@pytest.mark.parametrize("kind", ["Dinov2Model", "ResNetForImageClassification"])
def test_a_run_gives_a_classifier_of_images_that_needs_neither_the_encoder_nor_the_cache(tmp_path, kind):
    folder, source = (
        write_encoder(tmp_path / "encoder", kind),
        write_stripes(tmp_path / "a.npz", size=(14, 9)),
    )
    config = QUICK | on_encoder(folder) | {"data.source": str(source), "denoiser.share": 0.3}
    config["codec.pictures"] = 0.2
    result, digest = fedgen.run(config, out=(run := tmp_path / "run")), read_weights(str(folder)).digest
    assert result.accuracy > 0.9
    name = "a local dinov2 model" if kind == "Dinov2Model" else "a local resnet model"
    stated = {"name": name, "weights": digest, "resolution": 16, "training_data": "public"}
    assert json.loads((run / "result.json").read_text())["encoder"] == stated
    assert "training data of the encoder" in (run / "report.html").read_text()
    assert "(FMF) dropped 30 of 600" in (run / "report.html").read_text()
    release = open_release(next((run / "releases").iterdir()))
    assert release.metadata.job.codec.weights == digest
    assert str(folder) not in release.metadata.model_dump_json()

    moved = folder.rename(tmp_path / "moved")
    assert fedgen.run(config | on_encoder(moved), out=run) == result
    shutil.rmtree(moved)
    shutil.rmtree(files.cache_folder())
    test = stripes((30, 30, 30), (14, 9), seed=99)
    pixels = as_input(test.images, torch.device("cpu"))
    logits = fedgen.load(run)(pixels).detach().numpy()
    assert (logits.argmax(1) == test.labels).mean() == pytest.approx(result.accuracy, abs=0.03)
    session = onnxruntime.InferenceSession(run / "classifier.onnx")
    np.testing.assert_allclose(session.run(None, {"images": pixels[:5].numpy()})[0], logits[:5], atol=2e-3)
    scores = json.loads(invoke("evaluate", run / "classifier.safetensors", source, "--json").splitlines()[-1])
    assert scores["accuracy"] == result.accuracy

    invoke("sample", run, "--count", 90, "--out", tmp_path / "more.npz")
    with np.load(tmp_path / "more.npz") as more:
        brightest = more["images"].mean((2, 3)).argmax(1) * 3 // 14
        assert (brightest == more["labels"]).mean() > 0.9


def test_a_large_site_trains_the_denoiser_and_a_second_run_encodes_nothing(config, tmp_path):
    source = write_stripes(tmp_path / "large.npz", counts=(400, 400, 400))
    config |= {"data.source": str(source), "partition.clients": 1}
    for epsilon, encodes in ((10, True), (9, False)):
        events = []
        result = fedgen.run(
            config | {"privacy.epsilon": epsilon}, out=tmp_path / f"{epsilon}", progress=events.append
        )
        assert any(isinstance(one, Step) and "Encoding" in one.task for one in events) == encodes
    release = open_release(result.folder / "releases" / "client-0.safetensors")
    assert [event.name for event in release.metadata.events] == ["counts", "magnitudes", "prior", "denoiser"]
    assert any(name.startswith("denoiser.") for name in release.shapes)
    assert result.accuracy > 0.9


def test_without_pictures_the_features_alone_teach_and_what_is_absent_is_said(config, tmp_path):
    config, events, run = config | {"codec.pictures": 0, "report.tensorboard": True}, [], tmp_path / "run"
    result = fedgen.run(config, out=run, progress=events.append)
    assert (result.accuracy > 0.9, result.samples) == (True, 600)
    assert "no pictures and no Fourier Magnitude Filtering" in texts(events)
    assert "No pictures, and no filter" in (run / "report.html").read_text()
    with np.load(run / "synthetic.npz") as stored:
        assert (len(stored["images"]), stored["latents"].shape) == (0, (600, 16))
    assert "magnitudes" in [
        one.name for one in open_release(next((run / "releases").iterdir())).metadata.events
    ]
    with pytest.raises(FedgenError, match="no pictures to draw"):
        invoke("sample", run, "--count", 5, "--out", tmp_path / "more")
    for name in ("result.json", "classifier.safetensors"):
        (run / name).unlink()
    assert fedgen.run(config, out=run).accuracy == result.accuracy


@pytest.mark.parametrize(
    "changes",
    [
        {"strategy": "statistics"},
        {"strategy": "central"},
        {"strategy": "central", "privacy.epsilon": "inf", "classifier.kind": "mlp"},
        {"strategy": "fedavg", "partition.scheme": "even", "fedavg.rounds": 2},
        {"classifier.kind": "linear", "partition.clients": 2},
    ],
)
def test_baselines_and_a_linear_head_use_the_same_features(config, tmp_path, changes):
    result = fedgen.run(config | changes, out=tmp_path / "run")
    assert result.accuracy > 0.9
    assert result.variant["encoder"] == "a local vit model"
    stored = load_file(result.folder / "classifier.safetensors")
    assert stored["2.weight"].shape[1] == (16 if "strategy" in changes else 16 + 8)
    assert fedgen.load(result)(torch.zeros(1, 1, 9, 8)).shape == (1, 3)


def test_a_classifier_of_pixels_learns_from_the_pictures(config, tmp_path):
    with pytest.raises(FedgenError, match=r"learns from pictures.*public\.bundle, or codec\.pictures=0\.2"):
        fedgen.run(config | {"classifier.kind": "cnn"}, out=tmp_path / "run")
    result = fedgen.run(config | {"classifier.kind": "cnn", "codec.pictures": 0.2}, out=tmp_path / "run")
    assert result.accuracy > 0.9
    assert not any(
        name.startswith("encoder.") for name in load_file(result.folder / "classifier.safetensors")
    )


def test_people_in_dicom_files_are_protected_as_people(config, tmp_path):
    data = stripes((100, 100, 100), (24, 40))
    for index, (image, label) in enumerate(zip(data.images, data.labels, strict=True)):
        write_dicom(tmp_path / "scans" / CLASSES[label] / f"{index}.dcm", image[..., 0], f"P{index // 2}")
    people = {"data.source": str(tmp_path / "scans"), "data.group": "PatientID", "privacy.unit": "group"}
    result = fedgen.run(config | people | {"partition.clients": 1}, out=tmp_path / "run")
    assert (result.unit, result.accuracy > 0.9) == ("group", True)
    counts = open_release(result.folder / "releases" / "client-0.safetensors").tensor("counts")
    assert counts.sum() == pytest.approx(120, abs=30)


DCT = {"codec.kind": "dct", "codec.model": DEFAULT_ENCODER}


@pytest.mark.parametrize(
    ("stored", "changes", "size"),
    [
        ((400, 300), {"codec.resolution": 192}, (256, 192)),
        ((40, 800), {"codec.resolution": 200}, (20, 400)),
        ((32, 32), {"codec.resolution": 192}, (32, 32)),
        ((400, 300), {"codec.resolution": 192, "data.size": 50}, (50, 50)),
        ((400, 300), DCT, (128, 96)),
    ],
)
def test_images_are_read_at_a_size_that_serves_the_encoder_and_never_enlarged(
    config, tmp_path, stored, changes, size
):
    for name in "ab":
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", stored[::-1]).save(tmp_path / "photos" / name / "1.png")
    events = []
    assert (
        prepare(config | changes | {"data.source": str(tmp_path / "photos")}, events.append).data.train.size
        == size
    )
    assert ("codec.kind=encoder would" in texts(events)) == ("codec.kind" in changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"codec.model": "absent"}, "no encoder folder"),
        ({"codec.weights": "sha256:" + "0" * 64}, "but the job's has sha256:000"),
        ({"strategy": "dense"}, "is for feddiff, statistics, fedavg, central, not dense"),
        ({"denoiser.kind": "conv"}, "denoiser.kind=conv works on pixels"),
        ({"denoiser.augment": "flip"}, "denoiser.augment works on pixels"),
        ({"prior.enabled": False}, "prior.enabled=false works on pixels"),
        ({"strategy": "fedavg", "classifier.kind": "cnn"}, "classifier.kind=cnn works on pixels"),
        ({"codec.pictures": 0, "classifier.kind": "cnn"}, "makes none"),
        ({"codec.pictures": 0, "report.leakage": True}, "makes none"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_starts(config, tmp_path, changes, cause):
    with pytest.raises(FedgenError, match=cause):
        fedgen.run(config | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_aggregate_needs_the_releases_encoder_and_a_changed_classifier_is_refused(config, tmp_path):
    run, test = fedgen.run(config, out=tmp_path / "run").folder, tmp_path / "test.npz"
    write_npz(test, stripes((30, 30, 30), seed=99))
    again = ("aggregate", run, f"data.test={test}", "sampling.count=600", "--out", tmp_path / "again")
    with pytest.raises(FedgenError, match="but the job's has"):
        invoke(*again, f"codec.model={write_encoder(tmp_path / 'other', seed=1)}")
    with pytest.raises(FedgenError, match="ask the coordinator which model"):
        invoke("aggregate", run / "releases", *again[2:])
    assert "its training data counts as public" in invoke(*again)
    assert json.loads((tmp_path / "again/result.json").read_text())["accuracy"] > 0.9

    with safe_open(run / "classifier.safetensors", "pt") as file:
        card, tensors = file.metadata(), load_file(run / "classifier.safetensors")
    tensors["encoder.vit.layernorm.bias"] += 1
    save_file(tensors, tmp_path / "changed.safetensors", card)
    with pytest.raises(FedgenError, match=r"The encoder in .* is damaged"):
        fedgen.load(tmp_path / "changed.safetensors")


def test_a_bench_keeps_encoders_apart_and_names_them(config, tmp_path):
    other = str(write_encoder(tmp_path / "other", seed=1))
    cases = {"dct": DCT, "first": {}, "second": {"codec.model": other}}
    suite = write_suite(tmp_path, base=config | NO_DENOISER, cases=cases, seeds=[0])
    outcomes = run_bench(load_bench(suite, folder=tmp_path / "bench"), tmp_path / "bench", workers=1)
    assert [(one.status, one.record.borrowed_from) for one in outcomes] == [("done", None)] * 3
    rows = read_csv(tmp_path / "bench/suite-results.csv")
    assert [(row["codec.model"], row["data.source"]) for row in rows] == [
        (model, "stripes.npz") for model in (DEFAULT_ENCODER, "encoder", "other")
    ]
    assert "was trained on counts as public" in next((tmp_path / "bench").glob("*.md")).read_text()
