import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedgen
from fedgen.codecs import codec_of
from fedgen.codecs.restorer import Restorer
from fedgen.config.data import DataSettings
from fedgen.config.loading import flat, load_settings
from fedgen.data import sources
from fedgen.data.readers.npz import read_npz
from fedgen.diffusion import process
from fedgen.diffusion.denoisers import MixtureDenoiser
from fedgen.diffusion.networks import Mlp
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.subspace import Subspace, leading_axes
from fedgen.errors import FedgenError, ReleaseError
from fedgen.privacy.budget import Budget
from fedgen.privacy.randomness import SecretStream
from fedgen.progress import silent
from fedgen.release import open_release
from fedgen.runs.checks import checked_release
from fedgen.strategies import strategy_named
from fedgen.strategies.base import ServerWork
from fedgen.strategies.feddiff import variant_of
from fedgen.strategies.sampling import sample_count
from fedgen.strategies.weighting import apportion
from tests.deployment.federation import invoke
from tests.helpers import NO_DENOISER, QUICK, make_release, settings_for, stripes, write_stripes

RECIPES = Path(__file__).parents[2] / "strategies"
CPU = torch.device("cpu")
SEEDED = {"privacy.reproducible": True}


def synthesise(data, releases, changes):
    work = ServerWork(settings_for(data, changes), releases, CPU, silent)
    return strategy_named("feddiff").synthesise(work).images


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDGEN_STATE", str(tmp_path_factory.mktemp("state")))
        return fedgen.run(SEEDED | {"sampling.pictures": 500}, out=tmp_path_factory.mktemp("demo") / "run")


def test_the_demo_keeps_its_accuracy_and_both_its_networks_help(demo_run):
    """The accuracy was 87.85% when this floor was set."""
    assert demo_run.accuracy > 0.86
    assert demo_run.variant == {"codec": "dct", "start": "prior", "denoiser": "mlp"}

    release = max(
        map(open_release, demo_run.folder.glob("releases/*")), key=lambda one: one.tensor("counts").max()
    )
    variant, label = variant_of(release.metadata.job), int(release.tensor("counts").argmax())
    test = sources.load(DataSettings(), 0).test
    images, labels = test.images[test.labels == label].repeat(10, 0), torch.full((2000,), label)
    mixture = variant.prior.own(release.tensors(""), release.tensor("counts"), release.modelled)[label]
    space, codec = Subspace(mixture, leading_axes(mixture, 48)), variant.codec

    @torch.no_grad()
    def losses(networks):
        denoiser, stream = (
            MixtureDenoiser({label: space.mixture}, networks["denoiser"]),
            SecretStream.guessable(0, ""),
        )
        return (
            process.private_losses(denoiser, space.project(codec.encode(images)), labels, stream).mean(),
            Restorer(codec, networks["restorer"]).losses(codec.planes.encode(images), labels, stream).mean(),
        )

    denoising, restoring = losses({one.name: one.trained(release, CPU) for one in variant.networks})
    untrained = losses({one.name: one.untrained() for one in variant.networks})
    assert denoising < untrained[0]
    assert restoring < 0.85 * untrained[1]


def test_the_server_finds_a_sites_axes_again_where_eigenvectors_would_turn():
    """Many variances are equal, as after shrinkage, and the two machines round differently."""
    chance = torch.Generator().manual_seed(0)
    spreads = torch.cat([torch.linspace(5, 1, 20), torch.ones(180)])
    factor = torch.linalg.qr(torch.randn(200, 200, generator=chance))[0] * spreads
    rounded = factor * (1 + 1e-6 * torch.randn(200, 200, generator=chance))
    axes = [
        leading_axes(Mixture(torch.ones(1), torch.zeros(1, 200), one[None]), 48) for one in (factor, rounded)
    ]
    assert (axes[0] - axes[1]).norm() < 1e-3 * axes[0].norm()
    leading = factor[:, :10]
    assert (torch.linalg.qr(axes[0].T)[0].T @ leading).norm() > 0.999 * leading.norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"denoiser.kind": "unet", "denoiser.channels": 8},
            "denoiser.kind=unet works on pixels",
        ),
        (
            {"denoiser.kind": "none", "denoiser.steps": 5},
            "denoiser.steps has no effect with denoiser.kind=none",
        ),
        ({"public.rank": 8}, "public.rank has no effect without public.bundle"),
        ({"codec.features": 64}, "codec.features has no effect with codec.kind=dct"),
        ({"codec.kind": "pixels", "prior.components": 3}, "prior.components has no effect"),
        ({"codec.kind": "pixels", "denoiser.kind": "none"}, "leaves no generator"),
    ],
)
def test_a_value_that_would_have_no_effect_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(FedgenError, match=message):
        fedgen.run(changes | {"data.source": write_stripes(tmp_path / "data.npz")}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_release_needs_a_row_for_each_class_that_it_models(tmp_path):
    release = make_release(tmp_path / "release", stripes((200, 0, 200)), SEEDED)
    assert release.modelled == [0, 2]
    edited = release.tensors("") | {"modelled": torch.ones(3)}
    safetensors.torch.save_file(edited, tmp_path / "edited", {"fedgen": release.metadata.model_dump_json()})
    with pytest.raises(ReleaseError, match="lacks a row for each class"):
        checked_release(tmp_path / "edited", "site", release.metadata.job)


def test_every_sample_goes_through_the_denoiser(tmp_path, monkeypatch):
    data, rows, real = stripes(), [], Mlp.forward
    release = make_release(tmp_path / "release", data, SEEDED)
    monkeypatch.setattr(Mlp, "forward", lambda *given: rows.append(len(given[1])) or real(*given))
    synthesise(data, [release], {"sampling.count": 500, "sampling.steps": 3})
    assert sum(rows) == 3 * 500


def test_the_stored_model_is_a_head_on_the_stored_latents(tmp_path):
    result = fedgen.run(QUICK | {"data.source": write_stripes(tmp_path / "data.npz")}, out=tmp_path / "run")
    model, stored = fedgen.load(result), np.load(tmp_path / "run/synthetic.npz")
    latents = torch.tensor(stored["latents"]).float()
    assert len(latents) == len(stored["images"]) == len(stored["labels"]) == result.samples
    assert torch.allclose(model[1].centre, latents.mean(0), atol=1e-4)
    assert (model[1:](latents).argmax(1).numpy() == stored["labels"]).mean() > 0.95
    again, own = model[0].encode(stored["images"]), torch.tensor(stored["labels"] == 0)
    again, latents = (rows[own] - rows[own].mean(0) for rows in (again, latents))
    assert torch.cosine_similarity(again, latents).mean() > 0.2
    assert torch.cosine_similarity(again, latents.flip(0)).mean() < 0.1


@pytest.mark.parametrize("kind", ["envelopes", "linear"])
def test_the_stored_pictures_are_capped_and_the_training_set_is_not(tmp_path, kind):
    config, events = QUICK | {"classifier.kind": kind, "sampling.pictures": 100}, []
    config["data.source"] = write_stripes(tmp_path / "data.npz")
    for attempt in ("whole", "from the stored samples"):
        events.clear()
        result = fedgen.run(config, out=tmp_path / "run", progress=events.append)
        assert any(f"of its {result.samples} samples" in getattr(event, "text", "") for event in events), (
            attempt
        )
        steps = [event for event in events if getattr(event, "task", "") == "Training the classifier"]
        assert len(steps) == 3 * math.ceil(result.samples / 32)
        assert result.accuracy > 0.9
        for name in ("result.json", "classifier.safetensors"):
            (tmp_path / "run" / name).unlink()
    stored = np.load(tmp_path / "run/synthetic.npz")
    assert len(stored["latents"]) == len(stored["latent_labels"]) == result.samples > 560
    assert np.bincount(stored["labels"]) == pytest.approx([33] * 3, abs=4)
    assert np.array_equal(stored["labels"], stored["latent_labels"][: len(stored["images"])])


def test_samples_follow_the_noised_counts_and_fmf_drops_its_share(tmp_path):
    sets = [stripes((600, 200, 0)), stripes((0, 200, 0))]
    releases = [
        make_release(tmp_path / name, data, SEEDED, name) for name, data in zip("ab", sets, strict=True)
    ]
    noised = releases[0].tensor("counts")[0], sum(release.tensor("counts")[1] for release in releases)
    synthetic = synthesise(sets[0], releases, {"sampling.count": 2000, "fmf.drop": 0.25})
    expected = [float(1500 * count / sum(noised)) for count in noised]
    assert synthetic.counts().tolist() == pytest.approx([*expected, 0], abs=2)


def test_only_counts_that_are_known_to_be_of_people_get_more_samples():
    settings = settings_for(stripes(), {"sampling.count": None})
    counts = {}
    for unit in ("record", "auto", "group"):
        privacy = settings.privacy.model_copy(update={"unit": unit})
        counts[unit] = sample_count(
            settings.model_copy(update={"privacy": privacy}), codec_of(settings.job()), 25_000
        )
    assert counts == {"record": 25_000, "auto": 25_000, "group": 100_000}


def test_effort_scales_what_is_left_open_and_nothing_else():
    def sizes(*words):
        settings = load_settings(None, ["data.classes=a,b", "data.size=8", "data.channels=1", *words])
        training = strategy_named("feddiff").plan(settings.job()).training
        return sample_count(settings, codec_of(settings.job()), 20_000), training.sample_rate * training.steps

    samples, epochs = sizes()
    assert sizes("effort=4") == (2 * samples, pytest.approx(4 * epochs))
    assert sizes("effort=4", "sampling.count=50", "denoiser.steps=20") == (50, pytest.approx(2))


def test_a_small_site_trains_no_network_and_its_prior_gets_that_budget(tmp_path, monkeypatch):
    balanced, amounts, real = SEEDED | {"denoiser.steps": 40}, [], Budget.records
    monkeypatch.setattr(Budget, "records", lambda *given: amounts.append(real(*given)) or amounts[-1])
    releases, noises = [], []
    for name, counts in (("small", (100, 100, 0)), ("large", (0, 900, 900))):
        releases.append(make_release(tmp_path / name, stripes(counts), balanced, name))
        noises.append(amounts[-1].noise_multiplier())
    assert [bool(release.tensors("denoiser.")) for release in releases] == [False, True]
    assert releases[0].metadata.events == releases[1].metadata.events
    assert noises[0] < 0.97 * noises[1]
    assert synthesise(stripes(), releases, balanced).counts().all()


def test_small_sites_restorers_are_hardly_used_unless_the_user_asks(tmp_path):
    fedgen.run(QUICK | SEEDED | {"data.source": write_stripes(tmp_path / "data.npz")}, out=tmp_path / "run")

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
    parameters = sum(map(math.prod, variant_of(settings.job()).denoiser.shapes().values()))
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
        NO_DENOISER,
        {"privacy.epsilon": "inf"},
        {"sampling.refined": 1},
        {"codec.kind": "rgb", "denoiser.views": 2, "denoiser.augment": "flip"},
        {"classifier.kind": "cnn"},
    ],
    ids=str,
)
def test_each_variant_learns_colour_images(tmp_path, changes):
    source = write_stripes(tmp_path / "data.npz", channels=3)
    settings = QUICK | changes | {"data.source": source, "partition.clients": 2}
    assert fedgen.run(settings, out=tmp_path / "run").accuracy > 0.9


@pytest.mark.parametrize("words", ["denoiser.kind=conv", "denoiser.kind=none denoiser.steps=6"])
def test_no_kit_is_made_for_a_job_that_the_server_would_refuse(tmp_path, words):
    facts = (
        "data.classes=a,b",
        "data.size=8",
        "data.channels=1",
        "--sites",
        "a",
        "--host",
        "127.0.0.1",
        "--port",
        8443,
    )
    with pytest.raises(FedgenError, match=words.split()[-1].partition("=")[0]):
        invoke("provision", tmp_path / "kits", *facts, *words.split())
    assert not (tmp_path / "kits").exists()
