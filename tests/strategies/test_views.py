"""Views of a record, DP-Mix, and its pools."""

import numpy as np
import pytest
import torch

import fedgen
from fedgen.data.images import ImageSet
from fedgen.federation.policy import Refusal
from fedgen.federation.site import Site
from fedgen.privacy import mechanism
from fedgen.privacy.budget import Budget
from fedgen.privacy.clipping import gradients
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.views import augmented
from fedgen.strategies import strategy_named
from fedgen.strategies.base import SiteWork
from fedgen.strategies.baselines import dp_mix
from tests.helpers import BASELINES, CLASSES, NO_DENOISER, make_release, settings_for, stripes, write_stripes

MIX = {"local.views": 2, "local.mixups": 1, "local.augment": "flip"}
SHORT = BASELINES | {"strategy": "central", "local.epochs": 1, "privacy.reproducible": True}


def flat_images(levels, labels):
    return ImageSet(
        np.ones((1, 9, 8, 1), np.uint8) * np.uint8(levels)[:, None, None, None], np.array(labels), CLASSES
    )


def test_augmentation_only_moves_an_images_own_pixels():
    image = torch.arange(56.0).view(1, 2, 4, 7)
    views = augmented(image.expand(400, -1, -1, -1), ("flip", "shift"), SecretStream.guessable(0, "")).unique(
        dim=0
    )
    padded = [torch.nn.functional.pad(one, [1] * 4, mode="replicate") for one in (image, image.flip(3))]
    expected = [one[..., y : y + 4, x : x + 7] for one in padded for y in range(3) for x in range(3)]
    assert torch.equal(views, torch.cat(expected).unique(dim=0))


def test_a_records_rows_mix_it_with_itself_or_the_pool_and_never_with_another():
    data, pool = flat_images([50, 100], [0, 1]), flat_images([250], [2])
    job = settings_for(data, SHORT | MIX | {"local.pool_mixups": 40}).job()
    budget = Budget(strategy_named("central").plan(job), SecretStream.guessable(0, ""))
    images, labels = dp_mix.rows_of(
        torch.tensor([1, 0]), SiteWork(job, data, budget, torch.device("cpu"), print), pool
    )
    assert torch.allclose(255 * images.mean((1, 2, 3)), labels @ torch.tensor([50.0, 100, 250]), atol=1e-3)
    first, second = labels.view(2, 43, 3)
    assert first[:, 0].max() == second[:, 1].max() == 0
    assert (first[:3, 1] == 1).all()
    assert 0.3 < first[3:, 2].mean() < 0.7


@pytest.mark.parametrize(
    ("changes", "views"),
    [({"denoiser.views": 3, "denoiser.augment": "flip,shift"}, 3), (MIX | {"strategy": "ensemble"}, 3)],
)
def test_views_are_clipped_once_and_change_no_accounting(changes, views, tmp_path, monkeypatch):
    data, real, seen = stripes((100, 100, 0)), gradients.clipped_sums, []
    short = BASELINES | {"local.epochs": 0.5, "denoiser.steps": 2}
    monkeypatch.setattr(
        gradients, "clipped_sums", lambda *given, **more: seen.append(given[3]) or real(*given, **more)
    )
    with_views = make_release(tmp_path / "views", data, short | changes)
    first = len(seen)
    plain = make_release(tmp_path / "plain", data, short | {"strategy": changes.get("strategy", "feddiff")})
    assert (seen[0], seen[first]) == (views, 1)
    assert with_views.metadata.events == plain.metadata.events


@pytest.fixture
def config(tmp_path):
    return SHORT | {"data.source": write_stripes(tmp_path / "data.npz"), "partition.scheme": "even"}


@pytest.mark.parametrize("use", ["local.pool_mixups", "local.pool_epochs"])
def test_a_pool_teaches_a_class_that_the_site_lacks(config, tmp_path, use):
    config |= {"data.source": write_stripes(tmp_path / "two.npz", counts=(200, 200, 0)), "local.epochs": 3}
    config |= {"data.classes": CLASSES, "public.pool": write_stripes(tmp_path / "pool.npz", seed=5), use: 3}
    slow = {"local.learning_rate": 1e-4} if use == "local.pool_epochs" else {}
    assert fedgen.run(config | slow, out=tmp_path / "run").metrics["classes"][2]["sensitivity"] > 0.9


def test_a_runs_generator_serves_as_the_pool_of_many_rounds(config, tmp_path):
    fedgen.run(config | {"strategy": "feddiff", **NO_DENOISER}, out=tmp_path / "generator")
    mixing = {"public.pool": tmp_path / "generator", "local.pool_mixups": 1, "local.epochs": 3}
    assert (
        fedgen.run(
            config | mixing | {"strategy": "fedavg", "fedavg.rounds": 2}, out=tmp_path / "run"
        ).accuracy
        > 0.8
    )


def test_a_sites_own_pool_is_charged_and_comes_from_noised_values_alone(tmp_path, monkeypatch):
    changes = SHORT | {"strategy": "ensemble", "local.pool_share": 0.3, "local.pool_epochs": 1}
    changes |= {"local.pool_mixups": 1, "local.epochs": 0.3}
    real, outputs = mechanism.add_noise, []
    monkeypatch.setattr(
        mechanism, "add_noise", lambda *given: outputs.append(real(*given)) or outputs[-1].clone()
    )
    first = make_release(tmp_path / "first", stripes((200, 200, 0)), changes)
    assert [event.name for event in first.metadata.events] == ["counts", "prior", "classifier"]
    assert first.metadata.epsilon <= 10
    monkeypatch.setattr(mechanism, "add_noise", lambda *_: outputs.pop(0))
    second = make_release(tmp_path / "second", stripes((5, 30, 40), seed=1), changes)
    assert all(torch.equal(first.tensor(key), second.tensor(key)) for key in first.shapes)


@pytest.mark.parametrize(
    "option", [{"privacy.submodels": 2}, {"privacy.dropout": True, "privacy.accountant": "rdp"}]
)
def test_a_split_network_learns_and_is_reported(config, tmp_path, option):
    result = fedgen.run(config | option | {"local.epochs": 4}, out=tmp_path / "run")
    assert result.accuracy > 0.8
    assert (
        f"2 submodels, noise multiplier {result.noise_multiplier:.3g}"
        in (result.folder / "report.html").read_text()
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"local.views": 2}, "views that differ"),
        ({"local.pool_mixups": 2}, "need a pool"),
        ({"public.pool": "demo"}, "Nothing would use"),
        ({"public.pool": "absent", "local.pool_epochs": 1}, "public.pool cannot be used"),
        ({"local.pool_share": 0.3}, "nothing uses"),
        (
            {"local.pool_share": 0.3, "local.pool_mixups": 1, "strategy": "fedavg", "fedavg.rounds": 2},
            "one round",
        ),
        ({"privacy.dropout": True, "privacy.submodels": 2}, "keep one"),
        ({"privacy.dropout": True, "classifier.kind": "linear"}, "no hidden layer"),
        ({"report.leakage": True}, "makes none"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_anything_is_spent(config, tmp_path, changes, message):
    with pytest.raises(fedgen.FedgenError, match=message):
        fedgen.run(config | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_private_images_in_the_pool_are_left_out_of_the_sites(config, tmp_path):
    heard, pooled = [], {"public.pool": config["data.source"], "local.pool_epochs": 1}
    with pytest.raises(fedgen.FedgenError, match="No site had enough images"):
        fedgen.run(config | pooled, out=tmp_path / "run", progress=heard.append)
    assert any("leaving out 600 private images" in getattr(event, "text", "") for event in heard)


def test_a_site_without_a_pool_refuses_a_job_that_needs_one():
    with pytest.raises(Refusal, match="needs a pool"):
        Site("a", stripes()).answer("job", settings_for(stripes(), SHORT | {"local.pool_epochs": 1}).job())
