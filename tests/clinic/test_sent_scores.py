"""The scores that sites send of the classifier."""

import json

import numpy as np
import pytest
import torch

import fedgen
from fedgen.api import send_scores
from fedgen.config.privacy import PrivacySettings
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.privacy.plan import make_plan
from fedgen.privacy.randomness import SecretStream
from fedgen.release import open_release
from fedgen.runs.sent_scores import scores_of_confusion
from tests.clinic.test_probabilities import CLASSES, overlapping
from tests.deployment.federation import Federation, invoke, wait_until
from tests.helpers import NO_DENOISER, SMALL_PRIOR


@pytest.fixture
def sites(tmp_path):
    facts = {"data.classes": ",".join(CLASSES), "data.size": 8, "data.test": None}
    started = Federation(tmp_path, changes=NO_DENOISER | SMALL_PRIOR | facts)
    for seed, name in enumerate("abc"):
        (images, labels), (test, truth) = overlapping(400, seed, 0.4), overlapping(500, 10 + seed, 0.4)
        arrays = {"train_images": images, "train_labels": labels, "test_images": test, "test_labels": truth}
        np.savez(tmp_path / f"{name}.npz", classes=CLASSES, **arrays)
    yield started
    started.end_processes()


def scoring(sites, name, classifier, *more, cap=11):
    return ["send-scores", sites.kit(name), classifier, *sites.client_words(name, *more, cap=cap)[2:]]


def test_three_processes_give_a_pooled_score_near_the_true_one(sites, tmp_path):
    run = tmp_path / "run"
    server = sites.start("server", sites.kits / "server", "--out", run, "--stay")
    clients = [
        sites.start(*sites.client_words(name, "--fetch", tmp_path / f"{name}.safetensors")) for name in "abc"
    ]
    assert [one.wait(120) for one in clients] == [0, 0, 0]
    wait_until(lambda: "The run is finished" in server.log())
    senders = [sites.start(*scoring(sites, name, tmp_path / f"{name}.safetensors")) for name in "abc"]
    assert [one.wait(120) for one in senders] == [0, 0, 0], senders[0].log()
    wait_until(lambda: "Over 3 sites" in server.log())
    invoke(*scoring(sites, "a", tmp_path / "a.safetensors"))

    pooled = json.loads((run / "result.json").read_text())["pooled_scores"]
    true = np.mean([fedgen.evaluate(run, tmp_path / f"{name}.npz").accuracy for name in "abc"])
    low, high = pooled["intervals"]["accuracy"]
    assert low < true < high < low + 0.07 and 0.6 < true < 0.95
    assert "Scores from the sites" in (run / "report.html").read_text()
    for name in "abc":
        assert [round(one.cost.epsilon) for one in sites.ledger(name).charges()] == [10, 1]
    # The site's release is still its last job.
    assert "has stored" in sites.client("a", cap=11) and len(sites.ledger("a").charges()) == 2


def test_an_outlier_does_not_pay_for_scores_that_the_server_would_not_use(sites, tmp_path):
    arrays = dict(np.load(tmp_path / "c.npz"))
    np.savez(tmp_path / "c.npz", **arrays | {"train_labels": 1 - arrays["train_labels"]})
    server = sites.start("server", sites.kits / "server", "--out", tmp_path / "run", "--stay")
    for name in "abc":
        sites.client(name)
    wait_until(lambda: "The run is finished" in server.log())
    classifier = tmp_path / "run/classifier.safetensors"
    with pytest.raises(FedgenError, match="outlier"):
        invoke(*scoring(sites, "c", classifier))
    invoke(*scoring(sites, "a", classifier))
    assert [len(sites.ledger(name).charges()) for name in "ac"] == [2, 1]


def test_scores_go_by_file_within_the_budget_and_only_for_the_runs_classifier(sites, tmp_path):
    sites.client("a", "--release-to", tmp_path / "release")
    for name, epochs in (("run", 1), ("other", 2)):
        invoke(
            "aggregate",
            tmp_path / "release",
            "sampling.count=300",
            f"classifier.epochs={epochs}",
            "--out",
            tmp_path / name,
        )
    classifier, file = tmp_path / "run/classifier.safetensors", tmp_path / "scores"
    with pytest.raises(FedgenError, match="on top of the site's release"):
        invoke(*scoring(sites, "a", classifier, "--release-to", file, cap=10))
    with pytest.raises(FedgenError, match="server"):
        invoke(*scoring(sites, "a", classifier, "--timeout", 0))
    with pytest.raises(FedgenError, match="No site has scored"):
        invoke("pool-scores", tmp_path / "run")
    assert len(sites.ledger("a").charges()) == 1

    assert "Charged" in invoke(*scoring(sites, "a", classifier, "--release-to", file))
    assert open_release(file).shapes == {"confusion": (2, 2)}
    with pytest.raises(FedgenError, match="--start-over to be charged anew"):
        invoke(*scoring(sites, "a", classifier, "--epsilon", 2, "--release-to", tmp_path / "more", cap=99))
    with pytest.raises(FedgenError, match="protects people"):
        invoke(*scoring(sites, "b", classifier, "--require-group", "--release-to", tmp_path / "more"))
    few = dict(np.load(tmp_path / "b.npz"))
    np.savez(tmp_path / "b.npz", **few | {key: few[key][:9] for key in ("test_images", "test_labels")})
    with pytest.raises(FedgenError, match="would be all noise"):
        invoke(*scoring(sites, "b", classifier, "--release-to", tmp_path / "more"))
    assert not sites.ledger("b").charges()
    assert "Over 1 site" in invoke("pool-scores", tmp_path / "run", file)
    for run, given, cause in (
        ("other", file, "another classifier"),
        ("run", tmp_path / "release", "holds no scores"),
    ):
        with pytest.raises(FedgenError, match=cause):
            invoke("pool-scores", tmp_path / run, given)
    said = invoke("privacy", "show", sites.ledger("a").folder, "--html", tmp_path / "page.html")
    assert "In all: ε=11" in said and "cannot check" not in said
    assert "taken for each other" in (tmp_path / "page.html").read_text()


def test_each_entry_has_its_noise_and_a_person_counts_once(monkeypatch):
    monkeypatch.setattr(send_scores, "SecretStream", lambda: SecretStream.guessable(0, ""))
    plan, classes = make_plan(PrivacySettings(epsilon=1), {"confusion": 1}), tuple(map(str, range(60)))

    def matrix(labels, people):
        test = ImageSet(
            np.zeros((len(labels), 4, 4, 1), np.uint8), np.array(labels, np.int64), classes, people=people
        )
        return send_scores._noised_confusion(test, torch.zeros(len(labels), dtype=torch.long), plan)

    noise = matrix([], None)
    assert float(noise.std()) == pytest.approx(3.7306, rel=0.04)
    assert (matrix([0, 0, 0, 5], np.zeros(4, np.int64)) - noise)[[0, 5], 0].tolist() == pytest.approx(
        [0.75, 0.25]
    )


@pytest.mark.parametrize("scale", [1, 10])
def test_the_intervals_cover_the_truth_with_the_noise(scale):
    random, rates = (
        np.random.default_rng(0),
        np.array([[0.5, 0.05, 0.05], [0.04, 0.2, 0.01], [0.01, 0.04, 0.1]]),
    )
    truth = {"accuracy": 0.8, "balanced_accuracy": np.mean(rates.diagonal() / rates.sum(1))}
    covered = dict.fromkeys(truth, 0)
    for _ in range(300):
        counts = random.multinomial(600 * scale, rates.ravel()).reshape(3, 3)
        found = scores_of_confusion(counts + random.normal(0, 7, (3, 3)), 49, "abc")["intervals"]
        covered = {key: covered[key] + (found[key][0] <= truth[key] <= found[key][1]) for key in truth}
    assert all(0.91 <= hits / 300 <= 0.99 for hits in covered.values())
    assert scores_of_confusion(np.ones((3, 3)), 49, "abc")["accuracy"] is None
