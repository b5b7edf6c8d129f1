import json
import math
from itertools import islice

import numpy as np
import onnxruntime
import pytest
import torch

import fedgen
from fedgen.classifier.networks import Ensemble
from fedgen.codecs.base import as_input
from fedgen.config.baselines import BUILT_IN
from fedgen.config.loading import load_settings
from fedgen.devices import seeded
from fedgen.privacy import mechanism
from fedgen.runs.aggregate import used_releases
from fedgen.runs.folder import read_run
from fedgen.strategies import strategy_named
from fedgen.strategies.baselines.dense import inversion
from fedgen.strategies.baselines.ensemble import LOCAL
from tests.helpers import BASELINES, NO_DENOISER, make_release, settings_for, stripes, write_stripes

CASES = [{"strategy": name} for name in BUILT_IN[1:]] + [{"strategy": "fedavg", "fedavg.rounds": 3}]
CPU = torch.device("cpu")


def named(case):
    return "-".join(map(str, case.values()))


@pytest.fixture
def config(tmp_path):
    return BASELINES | {"data.source": write_stripes(tmp_path / "data.npz"), "partition.scheme": "even"}


@pytest.mark.parametrize("epsilon", [10, math.inf])
@pytest.mark.parametrize("case", CASES, ids=named)
def test_every_strategy_learns_and_leaves_a_usable_run(config, tmp_path, case, epsilon):
    repeatable = {"privacy.epsilon": epsilon, "privacy.reproducible": True}
    result = fedgen.run(config | case | repeatable, out=tmp_path / "run")
    assert result.accuracy > 0.8
    spent = [client.epsilon for client in result.clients]
    assert spent == [None if math.isinf(epsilon) else pytest.approx(10, rel=0.01)] * len(spent)
    assert len(spent) == (1 if case["strategy"] == "central" else 3)
    assert case["strategy"] in (result.folder / "report.html").read_text()

    images = as_input(stripes((2, 2, 1)).images, CPU)
    session = onnxruntime.InferenceSession(result.folder / "classifier.onnx")
    [logits] = session.run(None, {"images": images.numpy()})
    assert logits == pytest.approx(fedgen.load(result)(images).detach().numpy(), abs=2e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["private"]) is False
    if not result.samples:
        with pytest.raises(fedgen.FedgenError, match="no generator to sample"):
            fedgen.sample(result, 1)


@pytest.mark.parametrize("name", ["fedavg", "ensemble", "fedcvae", "statistics"])
def test_a_release_depends_on_the_images_only_through_noised_sums(name, tmp_path, monkeypatch):
    """With every mechanism's output replayed, other images must give the very same release."""
    real, outputs = mechanism.add_noise, []
    changes = BASELINES | {"strategy": name, "local.epochs": 0.3, "fedcvae.steps": 3}

    def record(total, sensitivity, multiplier, stream):
        assert multiplier > 0
        outputs.append(real(total, sensitivity, multiplier, stream))
        return outputs[-1].clone()

    monkeypatch.setattr(mechanism, "add_noise", record)
    first = make_release(tmp_path / "first", stripes((200, 200, 0)), changes)
    for index, other in enumerate([stripes((5, 300, 40), seed=1), stripes((0, 0, 0))]):
        replay = iter(outputs)
        monkeypatch.setattr(mechanism, "add_noise", lambda *_, replay=replay: next(replay).clone())
        second = make_release(tmp_path / str(index), other, changes)
        assert (first.metadata, first.shapes) == (second.metadata, second.shapes)
        assert all(torch.equal(first.tensor(key), second.tensor(key)) for key in first.shapes)


def test_fedcvae_sends_no_encoder(tmp_path):
    release = make_release(tmp_path / "release", stripes(), {"strategy": "fedcvae", "fedcvae.steps": 2})
    assert {name.partition(".")[0] for name in release.shapes} == {"counts", "decoder"}


def teachers(tmp_path, epsilon):
    changes = BASELINES | {"strategy": "dense", "privacy.epsilon": epsilon, "privacy.reproducible": True}
    release = make_release(tmp_path / "release", stripes(), changes)
    return Ensemble([LOCAL.load(release)]).requires_grad_(False), settings_for(stripes(), changes)


def test_denses_statistics_loss_pulls_images_towards_the_teachers_batch_norm(tmp_path):
    ensemble, settings = teachers(tmp_path, math.inf)

    def gap(images):
        return float(inversion.losses(ensemble, ensemble, images, torch.zeros(len(images)).long()).statistics)

    def inverted(weight):
        dense = settings.dense.model_copy(update={"statistics_weight": weight, "steps": 30})
        with seeded(0):
            *_, (images, _) = islice(inversion.invert(ensemble, ensemble, settings.job(), dense, CPU), 30)
        return images

    real, noise = as_input(stripes().images, CPU), torch.rand(64, 1, 9, 8)
    assert gap(real) < gap(noise) / 3
    assert gap(inverted(1)) < 0.7 * gap(inverted(0))


def test_private_teachers_have_no_batch_norm_and_the_boundary_loss_rewards_disagreement(tmp_path):
    ensemble, settings = teachers(tmp_path, 10)
    images, labels = as_input(stripes().images, CPU), torch.tensor(stripes().labels)
    agreeing = inversion.losses(ensemble, ensemble, images, labels)
    assert (agreeing.statistics, agreeing.boundary) == (0, 0)
    assert inversion.losses(ensemble, lambda batch: -ensemble(batch), images, labels).boundary < 0
    assert strategy_named("dense").variant(settings.job()) == {"teachers": "without BatchNorm"}


def test_the_ensemble_weighs_the_probabilities_of_the_sites_that_trained_by_their_size(tmp_path):
    sets = {
        "a": stripes((100, 100, 100), seed=1),
        "b": stripes((300, 300, 300), seed=2),
        "c": stripes((1, 0, 0)),
    }
    result = fedgen.run(
        BASELINES | {"strategy": "ensemble", "privacy.epsilon": 2, "privacy.reproducible": True},
        data={name: (one.images, one.labels) for name, one in sets.items()},
        out=tmp_path / "run",
    )
    images, releases = torch.rand(4, 1, 9, 8), used_releases(read_run(result.folder))
    small, large = (LOCAL.load(releases[name])(images).softmax(1) for name in "ab")
    share = 1 / (1 + releases["b"].tensor("counts").sum() / releases["a"].tensor("counts").sum())
    assert share == pytest.approx(0.25, abs=0.05)
    assert torch.allclose(fedgen.load(result)(images).exp(), large.lerp(small, share), atol=1e-5)


def test_a_site_with_one_class_keeps_its_logits_small(tmp_path):
    changes = {"strategy": "dense", "local.epochs": 10, "privacy.reproducible": True}
    release = make_release(tmp_path / "release", stripes((600, 0, 0)), BASELINES | changes)
    assert LOCAL.load(release)(as_input(stripes().images, CPU)).abs().max() < 5


@pytest.mark.parametrize("kind", ["envelopes", "resnet"])
def test_denses_student_starts_as_its_teacher_without_the_batch_norm(config, tmp_path, kind):
    config |= {"strategy": "dense", "classifier.kind": kind, "privacy.epsilon": "inf", "partition.clients": 1}
    result = fedgen.run(config | {"dense.rounds": 1, "dense.student_rate": 1e-9}, out=tmp_path / "run")
    (release,), images = used_releases(read_run(result.folder)).values(), torch.rand(4, 1, 9, 8)
    assert torch.allclose(fedgen.load(result)(images), LOCAL.load(release)(images), atol=1e-3)


def test_random_dropping_drops_as_many_as_fmf_and_others(config, tmp_path):
    config |= {**NO_DENOISER, "privacy.reproducible": True, "classifier.epochs": 1}
    runs = [fedgen.run(config | {"fmf.score": one}, out=tmp_path / one) for one in ("magnitudes", "random")]
    first, second = (np.load(run.folder / "synthetic.npz")["images"] for run in runs)
    assert first.shape == second.shape
    assert not np.array_equal(first, second)


def test_an_own_classifier_is_refused_where_the_sites_would_have_to_train_it(config):
    with pytest.raises(fedgen.FedgenError, match="choose a built-in"):
        fedgen.run(config | {"strategy": "fedavg"}, classifier=torch.nn.Linear(1, 1))


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_strategy_has_a_recipe(name):
    assert load_settings(f"strategies/{name}.yaml").strategy == name
