"""What a run's closing lines, result and pages say: of weak classes, people, networks and local paths."""

import json
import re

import numpy as np
import pytest

import fedgen
from fedgen.classifier.storage import read_card
from fedgen.cli.results import print_result
from fedgen.privacy.ledger import Cost, Ledger, Order
from fedgen.runs.folder import read_run
from fedgen.runs.result import Result
from tests.deployment.federation import invoke
from tests.encoders.helpers import on_encoder, write_encoder
from tests.helpers import CLASSES, QUICK, SMALL_PRIOR, USUAL_PRIOR, stripes, words, write_stripes
from tests.runs.test_report import read_page

# Ten steps make a whole epoch, which a small site can give up for its prior.
SEEDED = QUICK | SMALL_PRIOR | {"privacy.reproducible": True, "denoiser.steps": 10}
CENTRAL = {"strategy": "central", "privacy.epsilon": "inf", "classifier.kind": "linear", "local.epochs": 1}


def write_clinic(path, seed):
    """Each person has two images. 'bottom' is too rare to learn, and most tests of 'middle' mislead."""
    arrays = {}
    for split, counts in (("train", (100, 60, 1)), ("test", (30, 10, 2))):
        data = stripes(counts, seed=seed + len(split))
        if split == "test":
            data.images[np.flatnonzero(data.labels == 1)[1:]] = stripes((9, 0, 0), seed=seed).images
        arrays |= {
            f"{split}_images": np.concatenate([data.images, data.images[:, :, ::-1]]),
            f"{split}_labels": np.tile(data.labels, 2),
            f"{split}_patient": np.tile([f"{seed} {split} {at}" for at in range(len(data))], 2),
        }
    np.savez(path, classes=CLASSES, **arrays)
    return str(path)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two clinics that are too small to train a network."""
    folder = tmp_path_factory.mktemp("confidential")
    sites = ",".join(
        write_clinic(folder / f"{name}.npz", 10 * at) for at, name in enumerate(("east", "west"))
    )
    config = SEEDED | {"data.sites": sites, "data.group": "patient"}
    config |= {"privacy.unit": "group", "privacy.epsilon": 5}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDGEN_STATE", str(folder / "state"))
        (folder / "printed").write_text(invoke("run", *words(config), "--out", folder / "run"))
    return folder


def test_lost_and_barely_recognised_classes_come_before_any_score(study):
    result = read_run(study / "run").read_result()
    for text in ((study / "printed").read_text(), repr(result)):
        assert re.search(r"recognise 'bottom'.*'middle' \(found 4 of 40\).*\nBalanced accuracy: ", text, re.S)
    top = read_page(study / "run/report.html").part("summary").text
    assert re.search(r"2 clients The classifier cannot tell 1 .*bottom.*4 of 40 images of middle\.", top)
    for_sites = read_page(study / "run/classifier.html")
    assert "bottom" in for_sites.part("unlearned").text
    assert for_sites.part("weak") is None
    assert read_card(study / "run/classifier.safetensors").unlearned == ("bottom",)


@pytest.mark.parametrize(
    ("changes", "lost"),
    [
        ({"strategy": "statistics"}, ("bottom",)),
        (CENTRAL | {"data.classes": (*CLASSES, "none")}, ("none",)),
    ],
)
def test_a_strategy_without_samples_names_its_lost_classes_too(tmp_path, changes, lost):
    source = write_stripes(tmp_path / "data.npz", counts=(100, 100, 2))
    config = SEEDED | {"data.source": source, "partition.clients": 1} | changes
    result = fedgen.run(config, out=tmp_path / "run")
    assert result.unlearned == read_card(result.folder / "classifier.safetensors").unlearned == lost


def test_sites_are_compared_by_the_headline_measure(study):
    east, west = read_run(study / "run").read_result().clients
    federated = east.comparison.metrics["federated"]
    assert east.scores["federated"] == federated["balanced_accuracy"] < federated["accuracy"] - 0.2
    assert east.comparison.elsewhere["west"]["alone"] < 0.72 < west.comparison.metrics["alone"]["accuracy"]
    assert "Each site's balanced accuracy" in (study / "printed").read_text()
    assert "balanced accuracy is" in read_page(study / "run/report.html").part("sites").text


def test_a_comparison_that_was_stored_without_a_measure_is_called_plain(study, capsys):
    stored = json.loads((study / "run/result.json").read_text())
    for client in stored["clients"]:
        del client["comparison"]["measure"]
    print_result(Result.model_validate(stored))
    assert re.search(r"Each site's accuracy .*Balanced accuracy: ", capsys.readouterr().out, re.S)


def test_evaluate_and_adapt_lead_with_the_same_measure(study, tmp_path):
    clinic = study / "east.npz"
    printed = invoke("evaluate", study / "run", clinic, "data.group=patient")
    assert re.search(r"'middle' \(found 2 of 20\).*84 images of 42 people.*Balanced.*Accuracy", printed, re.S)
    adapting = ("adapt", study / "run", "data.group=patient", "--data", clinic, "--out", tmp_path / "own")
    assert re.search(r"of 42 people, with 95% intervals\s+Classifier +Balanced accuracy", invoke(*adapting))
    found = json.loads(invoke(*adapting, "--json").splitlines()[-1])
    assert found["measure"] == "balanced_accuracy"
    assert found["scores"]["federated"] == found["comparison"]["metrics"]["federated"]["balanced_accuracy"]


def test_the_report_says_people_where_it_counts_people(study):
    page = read_page(study / "run/report.html")
    assert "These count people, whereas the true counts are of images" in page.part("noised-counts").text
    assert "644 training images" in page.part("true-counts").text
    assert "168 real test images (84 people)" in page.part("evaluation").text
    assert "168 test images of 84 people" in (study / "printed").read_text()


def test_a_network_that_no_site_trained_is_not_listed(study):
    result = read_run(study / "run").read_result()
    assert (result.variant["denoiser"], result.noise_multiplier) == ("none", None)
    assert "denoiser none" in (study / "printed").read_text()
    assert "DP-SGD" not in invoke("privacy", "show", study / "run/releases/east.safetensors")
    for name in ("report.html", "classifier.html"):
        page = read_page(study / "run" / name)
        assert "DP-SGD" not in page.text
        assert re.search(r"No site trained a network.* synthetic latents", page.part("summary").text)
        assert "synthetic images" not in page.part("summary").text


def test_an_encoder_run_says_where_its_network_was_trained_and_shares_no_path(tmp_path):
    folder = tmp_path / "confidential"
    folder.mkdir()
    sites = [write_stripes(folder / f"{size}.npz", size, counts=(size,) * 3) for size in (30, 450)]
    config = SEEDED | USUAL_PRIOR | on_encoder(write_encoder(folder / "confidential-model"))
    config |= {"data.sites": sites, "data.test": sites[0], "pretrain.denoiser": folder / "unused"}
    config |= {"report.site_scores": False, "report.tensorboard": True}
    pytest.importorskip("tensorboard")
    result = fedgen.run(config, out=tmp_path / "run")
    assert "denoiser mlp at 1 of 2 sites" in result.method
    assert "DP-SGD" in read_page(result.folder / "report.html").part("budget").text
    shared = [
        *result.folder.glob("*.html"),
        result.folder / "result.json",
        *result.folder.glob("tensorboard/*"),
    ]
    assert len(shared) == 4
    assert [path.name for path in shared if b"confidential" in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("units", "printed", "on_the_page"),
    [
        (["group"], "for each person\nEach person is protected", "Each person is protected"),
        (["auto"], "and otherwise each image file\nSome files here name nobody", "otherwise one image file"),
        (["record"], "for each record\n", "The unit is one image"),
        (["group", "auto"], "a person whom the data named in every job", "named in every job"),
        (["group", "record"], "a person with one image", "a person with one image"),
    ],
)
def test_a_ledger_claims_what_its_units_allow_and_its_page_has_no_path(tmp_path, units, printed, on_the_page):
    ledger = Ledger(tmp_path / "confidential")
    for at, unit in enumerate(units):
        order = Order(federation="f", site="east", job=str(at), settings="s")
        cost = Cost(strategy="feddiff", unit=unit, private=True, epsilon=1, delta=1e-5, events=())
        ledger.release_once(order, cost, "data", lambda _: b"sent").unlink()
    shown = invoke("privacy", "show", ledger.folder, "--html", tmp_path / "page.html")
    page = read_page(tmp_path / "page.html").text
    assert printed in shown
    assert on_the_page in page
    assert ("Each person is protected" in shown + page) == (units == ["group"])
    assert "confidential" not in page
