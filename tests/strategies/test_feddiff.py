from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedgen
from fedgen.config.data import DataSettings
from fedgen.config.loading import flat, load_settings
from fedgen.data import sources
from fedgen.data.npz import read_npz
from fedgen.diffusion.codecs import make_codec
from fedgen.errors import FedgenError
from fedgen.privacy.randomness import SecretStream
from fedgen.progress import silent
from fedgen.strategies import strategy_named
from fedgen.strategies.base import ServerWork
from fedgen.strategies.claims import apportion
from fedgen.strategies.feddiff import budget, model
from fedgen.strategies.sampling import sample_count
from tests.deployment.federation import invoke
from tests.helpers import QUICK, make_release, settings_for, stripes, write_stripes

RECIPES = Path(__file__).parents[2] / "strategies"
CPU = torch.device("cpu")
SEEDED = {"privacy.reproducible": True}


def synthesise(data, releases, changes):
    work = ServerWork(settings_for(data, changes), releases, CPU, silent)
    return strategy_named("feddiff").synthesise(work).images


def test_the_network_beats_the_prior_on_held_out_images(tmp_path):
    demo = sources.load(DataSettings(validation=0.1), 0)
    train, held_out = (part.subset(np.flatnonzero(part.labels == 0)) for part in (demo.train, demo.test))
    defaults = {key: flat(load_settings())[key] for key in QUICK}
    release = make_release(tmp_path / "release", train, defaults | SEEDED)
    diffusion = model.load_diffusion(release, [0], CPU)
    latents = make_codec(release.metadata.job).encode(held_out.images)
    with torch.no_grad():
        trained, prior = (
            one.losses(latents, torch.tensor(held_out.labels), SecretStream.guessable(0, "test")).mean()
            for one in (diffusion, replace(diffusion, network=None))
        )
    assert trained < 0.85 * prior


def test_samples_follow_the_noised_counts_and_fmf_drops_its_share(tmp_path):
    sets = [stripes((600, 200, 0)), stripes((0, 200, 0))]
    releases = [
        make_release(tmp_path / name, data, SEEDED, name) for name, data in zip("ab", sets, strict=True)
    ]
    noised = releases[0].tensor("counts")[0], sum(release.tensor("counts")[1] for release in releases)
    synthetic = synthesise(sets[0], releases, {"sampling.count": 2000, "fmf.drop": 0.25})
    expected = [float(1500 * count / sum(noised)) for count in noised]
    assert synthetic.counts().tolist() == pytest.approx([*expected, 0], abs=2)


def test_effort_scales_what_is_left_open_and_nothing_else():
    def sizes(*words):
        settings = load_settings(None, ["data.classes=a,b", "data.size=8", "data.channels=1", *words])
        training = budget.plan(settings.job()).training
        return sample_count(settings, 20_000), training.sample_rate * training.steps

    samples, epochs = sizes()
    assert sizes("effort=4") == (2 * samples, pytest.approx(4 * epochs))
    assert sizes("effort=4", "sampling.count=50", "denoiser.sample_rate=0.02") == (50, pytest.approx(2))


def test_small_sites_networks_are_hardly_used_unless_the_user_asks(tmp_path):
    config, events = QUICK | SEEDED | {"data.source": write_stripes(tmp_path / "data.npz")}, []
    fedgen.run(config, out=tmp_path / "run", progress=events.append)
    assert any("too small to train good networks" in getattr(event, "text", "") for event in events)

    def drawn(name, *options):
        invoke("sample", tmp_path / "run", "--count", 200, "--seed", 0, "--out", tmp_path / name, *options)
        return read_npz(tmp_path / name).images.astype(float).mean(0)

    usual, none, every = drawn("a.npz"), drawn("b.npz", "--refined", 0), drawn("c.npz", "--refined", 1)
    assert np.abs(usual - none).mean() < 0.5 * np.abs(every - none).mean()


def test_sites_with_nothing_to_model_give_a_clear_error(tmp_path):
    data = stripes((1, 0, 0))
    with pytest.raises(FedgenError, match="No site had enough images"):
        synthesise(data, [make_release(tmp_path / "release", data, SEEDED)], {})


@given(st.lists(st.floats(0, 1e9), min_size=1, max_size=30), st.integers(1, 10**6))
def test_apportioning_is_exact_and_fair(weights, total):
    weights = np.array([*weights, 1.0])
    quotas = apportion(weights, total)
    assert quotas.sum() == total
    assert (np.abs(quotas - weights * total / weights.sum()) < 1 + 1e-6).all()
    assert not quotas[weights == 0].any()


def test_the_papers_recipe_has_the_papers_size():
    settings = load_settings(
        RECIPES / "feddiff-paper.yaml", ["data.classes=a,b", "data.size=28", "data.channels=1"]
    )
    parameters = sum(parameter.numel() for parameter in model.new_network(settings.job()).parameters())
    assert parameters == pytest.approx(5.8e6, rel=0.07)
    assert settings.denoiser.steps * settings.denoiser.sample_rate == 200


def test_the_papers_recipe_runs_at_a_tiny_size(tmp_path):
    tiny = QUICK | {"data.source": write_stripes(tmp_path / "data.npz"), "denoiser.channels": [8, 8]}
    tiny |= {"sampling.count": 60, "denoiser.steps": 2}
    result = fedgen.run(flat(load_settings(RECIPES / "feddiff-paper.yaml")) | tiny, out=tmp_path / "run")
    assert result.variant == {"codec": "pixels", "start": "noise", "denoiser": "unet"}
    assert all(client.status == "ok" and 9.9 < client.epsilon <= 10 for client in result.clients)


@pytest.mark.parametrize("scheduler", ["ddim", "ddpm"])
def test_diffusion_from_noise_learns_the_classes(tmp_path, scheduler):
    data = stripes((150, 0, 150))
    data = replace(
        data, images=np.broadcast_to(np.uint8(40 + 80 * data.labels)[:, None, None, None], data.images.shape)
    )
    changes = SEEDED | {"prior.enabled": False, "denoiser.steps": 400, "denoiser.ema": 0.9}
    changes |= {"sampling.steps": 20, "sampling.scheduler": scheduler, "sampling.count": 100}
    synthetic = synthesise(data, [make_release(tmp_path / "release", data, changes)], changes)
    dark, bright = (synthetic.images[synthetic.labels == label].mean() for label in (0, 2))
    assert bright - dark > 80


def test_ema_releases_other_weights_than_the_last(tmp_path):
    last, averaged = (
        make_release(tmp_path / str(ema), stripes(), SEEDED | {"denoiser.ema": ema}).tensor(
            "denoiser.last.weight"
        )
        for ema in (0, 0.9)
    )
    assert 0 < (last - averaged).norm() < 0.5 * last.norm()


@pytest.mark.parametrize(
    "changes",
    [
        {"denoiser.kind": "none"},
        {"privacy.epsilon": "inf"},
        {"sampling.refined": 1},
        {"classifier.kind": "cnn"},
        {"denoiser.kind": "unet", "denoiser.channels": [8, 8], "denoiser.steps": 2},
    ],
    ids=str,
)
def test_each_variant_learns_colour_images(tmp_path, changes):
    source = write_stripes(tmp_path / "data.npz", channels=3)
    assert fedgen.run(QUICK | changes | {"data.source": source}, out=tmp_path / "run").accuracy > 0.9
