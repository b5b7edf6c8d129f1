"""Calibration, operating points, scores for people, and unfamiliar images."""

import csv
import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from sklearn.metrics import precision_score, recall_score

import fedgen
from fedgen import metrics
from fedgen.classifier import storage
from fedgen.classifier.calibration import Calibration, best_scale
from fedgen.classifier.familiarity import Familiarity
from fedgen.codecs.encoder import EncoderCodec
from fedgen.config.codec import CodecMethod
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.runs.operating import labels_under, operating_points
from fedgen.runs.scoring import scores_of
from tests.data.dicom_files import write_dicom
from tests.deployment.federation import invoke
from tests.helpers import LIGHT

CLASSES = ("well", "ill")


def overlapping(count, seed, ill=0.1):
    """The ill are a little brighter at the top, so that about a fifth of each class must be missed."""
    random = np.random.default_rng(seed)
    labels = (random.random(count) < ill).astype(np.int64)
    top = 100 + 34 * labels + random.normal(0, 20, count)
    pixels = np.where(np.arange(8)[:, None, None] < 4, top[:, None, None, None], 60)
    return (pixels + random.normal(0, 8, (count, 8, 8, 1))).clip(0, 255).astype(np.uint8), labels


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clinic")
    (images, labels), (test, truth) = overlapping(4000, 0), overlapping(2000, 1)
    arrays = {"train_images": images, "train_labels": labels, "test_images": test, "test_labels": truth}
    np.savez(folder / "data.npz", classes=CLASSES, **arrays)
    config = LIGHT | {
        "data.source": str(folder / "data.npz"),
        "sampling.count": 4000,
        "privacy.reproducible": True,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDGEN_STATE", str(folder / "state"))
        return fedgen.run(config | {"partition.scheme": "even"}, out=folder / "run")


def test_probabilities_have_the_prevalence_while_the_label_stays_balanced(run):
    images, labels = overlapping(3000, 2)
    found = fedgen.predict(run, images)
    assert found.probabilities[:, 1].mean() == pytest.approx(0.1, abs=0.03)
    assert metrics.calibration_error(labels, found.probabilities) < 0.04
    assert recall_score(labels, found.labels) > 0.65 > recall_score(labels, found.probabilities.argmax(1))
    with torch.no_grad():
        logits = fedgen.load(run)(torch.tensor(images).permute(0, 3, 1, 2) / 255)
    assert (logits.argmax(1).numpy() == found.labels).mean() > 0.999
    facts = {one.key: one.value for one in onnx.load(run.folder / "classifier.onnx").metadata_props}
    stated = json.loads(facts["calibration"])
    by_hand = (stated["scale"] * logits + torch.tensor(stated["offsets"])).softmax(1)
    assert by_hand.numpy() == pytest.approx(found.probabilities, abs=1e-4)


def test_an_adapted_classifier_is_calibrated_to_its_site(run, tmp_path):
    made = fedgen.adapt(run, overlapping(900, 3, ill=0.4), tmp_path / "own.safetensors", site="client-0")
    images, labels = overlapping(3000, 4, ill=0.4)
    scores = fedgen.evaluate(made.file, (images, labels))
    assert scores.calibration_error < 0.05 < fedgen.evaluate(run, (images, labels)).calibration_error
    assert scores.unfamiliar < 150


def test_the_calibration_error_and_the_best_scale_have_known_values():
    stated = np.array([[0.95, 0.05]] * 10 + [[0.35, 0.65]] * 10)
    assert metrics.calibration_error(np.array([0] * 8 + [1] * 10 + [0] * 2), stated) == pytest.approx(0.15)
    logits = torch.randn(20_000, 3, generator=torch.manual_seed(0))
    assert best_scale(logits, (2 * logits).softmax(1).multinomial(1)[:, 0]) == pytest.approx(2, rel=0.05)
    labels = logits[:, :2].softmax(1).multinomial(1)[:, 0]
    logits[1:, 2] = -1e30  # a class that only one fold knows
    assert best_scale(logits, labels) == pytest.approx(1, rel=0.1)
    assert best_scale(torch.tensor([[1.0, 0], [0, 1]] * 4), torch.tensor([0, 1] * 4)) < 4


def test_an_operating_point_gives_the_same_when_it_is_used(run, tmp_path):
    images, labels = overlapping(1000, 5)
    np.savez(source := tmp_path / "scored.npz", images=images, labels=labels, classes=CLASSES)
    point = json.loads(invoke("evaluate", run.folder, source, "--sensitivity", 0.9, "--json"))[
        "operating_points"
    ][1]
    assert f"{point['threshold']:.6g}" in invoke("evaluate", run.folder, source, "--sensitivity", 0.9)
    invoke(
        "predict",
        run.folder,
        source,
        "--threshold",
        f"ill={point['threshold']:.6g}",
        "--out",
        tmp_path / "p.csv",
    )
    called = [row["label"] == "ill" for row in csv.DictReader((tmp_path / "p.csv").read_text().splitlines())]
    assert 0.9 <= recall_score(labels, called) == point["sensitivity"] < 0.9 + 1.01 / labels.sum()
    assert point["specificity"] == pytest.approx(recall_score(labels, called, pos_label=0))
    assert point["ppv"] == pytest.approx(precision_score(labels, called))
    assert point["npv"] == pytest.approx(precision_score(labels, called, pos_label=0))
    assert all(low < point[key] < high for key, (low, high) in point["intervals"].items())


def test_thresholds_put_a_class_first_or_last_and_a_class_without_images_has_no_point():
    stated = np.array([[0.7, 0.2, 0.1], [0.2, 0.3, 0.5], [0.5, 0.1, 0.4]])
    assert labels_under({1: 0.2, 2: 0.6}, stated, stated).tolist() == [1, 1, 0]
    assert labels_under({0: 0.9, 1: 0.9}, stated, stated, lost=[2]).tolist() == [0, 1, 0]
    assert labels_under({0: 0.9, 1: 0.9, 2: 0.9}, stated, stated).tolist() == [0, 2, 0]
    data = ImageSet(np.zeros((3, 4, 4, 1), np.uint8), np.array([0, 1, 1]), ("a", "b", "c"))
    assert [(one["name"], one["threshold"]) for one in operating_points(data, stated, 1)] == [
        ("a", 0.699999),
        ("b", 0.1),
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("predict", "--threshold", "sick=0.2"), "classes are 'well', 'ill'"),
        (("predict", "--threshold", "ill=20"), "give one probability"),
        (("predict", "--threshold", "0.2"), "as CLASS=P"),
        (("predict", "--by-person"), "name no people"),
        (("evaluate", "--sensitivity", "90"), "such as 0.9"),
    ],
)
def test_a_bad_request_names_its_cause(words, cause, run):
    with pytest.raises(FedgenError, match=cause):
        invoke(words[0], run.folder, run.folder.parent / "data.npz", *words[1:])


def test_a_person_has_their_images_mean_and_one_with_two_labels_is_not_scored():
    data = ImageSet(
        np.zeros((6, 4, 4, 1), np.uint8),
        np.array([1, 1, 1, 0, 0, 1]),
        CLASSES,
        people=np.array([7, 7, 7, 2, 4, 4]),
    )
    ill = np.array([0.9, 0.4, 0.4, 0.6, 0.1, 0.9])
    found = scores_of(data, np.stack([1 - ill, ill], 1), Calibration())
    assert (found["accuracy"], found["by_person"]["accuracy"]) == (0.5, 0.5)
    assert (found["by_person"]["confusion"], found["by_person"]["mixed"]) == ([[0, 1], [0, 1]], 1)


@pytest.mark.parametrize("layout", ["folders", "pattern", "table", "dicom", "arrays"])
def test_predict_gives_a_row_for_each_person(layout, run, tmp_path):
    images, people = overlapping(6, 6)[0], ["=p1"] * 3 + ["p2"] * 2 + ["p3"]
    paths = [
        tmp_path / "new" / (who if layout == "folders" else "") / f"{who}_{at}.png"
        for at, who in enumerate(people)
    ]
    for path, image, who in zip(paths, images[..., 0], people, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_dicom(path.with_suffix(".dcm"), image, who) if layout == "dicom" else Image.fromarray(
            image
        ).save(path)
    rows = (f"{path.name},{who}\n" for path, who in zip(paths, people, strict=True))
    (tmp_path / "list.csv").write_text("file,patient_id\n" + "".join(f"new/{row}" for row in rows))
    np.savez(tmp_path / "new.npz", images=images, patient=people)
    source, *more = {
        "folders": ("new", "data.group=1"),
        "pattern": ("new", "data.pattern={group}_*"),
        "table": ("list.csv",),
        "dicom": ("new", "data.range=0,255"),
        "arrays": ("new.npz",),
    }[layout]
    invoke("predict", run.folder, tmp_path / source, *more, "--by-person", "--out", tmp_path / "p.csv")
    found = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert [row["person"] for row in found] == ["'=p1", "p2", "p3"]
    each = fedgen.predict(run, images).probabilities[:, 1]
    assert [float(row["p_ill"]) for row in found] == pytest.approx(
        [each[:3].mean(), each[3:5].mean(), each[5]], abs=1e-4
    )


def test_the_stored_classifier_alone_tells_unfamiliar_images(run, tmp_path):
    lone = tmp_path / "lone.safetensors"
    lone.write_bytes((run.folder / "classifier.safetensors").read_bytes())
    images, labels = overlapping(400, 7)
    assert fedgen.evaluate(lone, (images, labels)).unfamiliar <= 20
    noise = np.random.default_rng(0).integers(0, 256, images.shape, np.uint8)
    for others in (
        noise,
        np.zeros_like(images),
        np.full_like(images, 80),
        255 - images.transpose(0, 2, 1, 3),
    ):
        with pytest.warns(fedgen.FedgenWarning, match="unlike those trained on"):
            assert fedgen.predict(lone, others).unfamiliar.mean() > 0.9
    storage.save_classifier(lone, *storage.load_classifier(lone))
    assert fedgen.predict(lone, images).unfamiliar is None
    storage.save_classifier(lone, *storage.load_classifier(lone), Familiarity(*torch.zeros(3, 2)))
    with pytest.raises(FedgenError, match="is damaged"):
        fedgen.predict(lone, images)


def test_an_encoders_features_are_judged_by_direction_whatever_the_noise_on_their_spread():
    codec = EncoderCodec(CodecMethod(kind="encoder", features=64, pictures=0), (8, 8), 1)
    torch.manual_seed(0)
    common, other, *own = torch.nn.functional.normalize(torch.randn(4, 64))
    labels = torch.arange(2000) % 2

    def around(centres, spread):
        return codec.longest * torch.nn.functional.normalize(centres + spread * torch.randn(2000, 64) / 8)

    real = around(common + 0.3 * torch.stack(own)[labels], 0.4)
    familiarity = Familiarity.of(codec, real + 3 * torch.randn(2000, 64), labels)
    images = overlapping(2000, 0)[0]
    assert familiarity.unfamiliar(codec, real, images).mean() < 0.02
    assert familiarity.unfamiliar(codec, around(common + other, 0.4), images).mean() > 0.9


def test_the_report_has_the_plots_and_the_sites_copy_has_none(run):
    page = (run.folder / "report.html").read_text()
    assert page.count("<polyline") == 4 and f"{run.metrics['calibration_error']:.3f}" in page
    assert sum(run.curves.sizes) == 2000 and len(run.curves.reliability) == len(run.curves.sizes)
    assert run.curves.roc["ill"][0] == (0, 0) and run.curves.roc["ill"][-1] == (1, 1)
    assert "<polyline" not in (run.folder / "classifier.html").read_text()
