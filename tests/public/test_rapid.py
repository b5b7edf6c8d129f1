import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedgen
from fedgen.api.pretrain import make_bundle
from fedgen.api.simulation.preparing import prepare
from fedgen.config.limits import Limits
from fedgen.config.loading import load_settings
from fedgen.data.readers.npz import read_npz
from fedgen.diffusion import process
from fedgen.federation.site import Site
from fedgen.files import cache_folder
from fedgen.privacy import mechanism
from fedgen.privacy.clipping import gradients
from fedgen.privacy.randomness import SecretStream
from fedgen.progress import Notice, silent
from fedgen.public import rapid, steering, store
from fedgen.public.networks import seated_outputs
from fedgen.public.rapid import Retrieval, keys_of
from fedgen.public.tuning import tunable
from fedgen.strategies import feddiff
from fedgen.strategies.base import ServerWork
from fedgen.strategies.feddiff import variant_of
from fedgen.strategies.weighting import class_weights
from tests.helpers import PRETRAINING, QUICK, make_release, settings_for, stripes, write_stripes
from tests.privacy.looped import clipped_and_looped, flat

CPU = torch.device("cpu")
UNTUNED = {
    "public.tune": "none",
    "denoiser.kind": "none",
    "prior.enabled": False,
    "privacy.reproducible": True,
}


@pytest.fixture
def named(bundle):
    return {"public.bundle": store.add(bundle), "public.tune": "adapters"}


@pytest.fixture
def config(bundle, tmp_path):
    source = {"data.source": write_stripes(tmp_path / "data.npz"), "public.bundle": bundle}
    return QUICK | source | {"sampling.steps": 5, "denoiser.steps": 3, "privacy.reproducible": True}


@given(queries=st.integers(0, 9), keys=st.integers(1, 30), count=st.integers(1, 8))
def test_search_in_blocks_is_exact(queries, keys, count):
    generator = torch.Generator().manual_seed(0)
    asked, stored = (torch.randn(rows, 5, generator=generator) for rows in (queries, keys))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rapid, "_QUERIES_AT_ONCE", 4)
        patch.setattr(rapid, "_KEYS_AT_ONCE", 7)
        found = rapid.nearest(asked, stored, count)
    assert torch.equal(found, (asked @ stored.T).argsort(descending=True)[:, :count])


def test_noised_means_steer_each_class_to_its_own_public_images(named, tmp_path):
    release = make_release(tmp_path / "release", stripes(), named | UNTUNED)
    means = release.tensor("steering")
    descriptors, truth = store.bundle_named(named["public.bundle"]).base.descriptors, stripes(seed=7).labels
    for label, entries in enumerate(
        steering.among_classes(descriptors, means, release.tensor("counts").double())
    ):
        assert len(entries) > 180
        assert (truth[entries] == label).mean() > 0.95
        assert (truth[steering.like_one_class(descriptors, means[label], 1 / 3)] == label).mean() > 0.85


def test_one_sites_huge_descriptors_do_not_steer_the_others_classes(named, tmp_path):
    changes = named | UNTUNED
    releases = [make_release(tmp_path / name, stripes(), changes, name) for name in "abc"]
    tensors = releases[0].tensors("")
    tensors |= {"steering": 1e4 * tensors["steering"].flip(0)}
    safetensors.torch.save_file(tensors, releases[0].path)
    work = ServerWork(settings_for(stripes(), changes), releases, CPU, lambda _: None)
    steered = variant_of(work.settings.job()).start.find(work, class_weights(work), None).entries
    for label, entries in steered.items():
        assert (stripes(seed=7).labels[entries] == label).mean() > 0.95


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({}, "retrieval and prior"),
        ({"prior.enabled": False, "denoiser.views": 2, "denoiser.augment": "flip"}, "retrieval"),
        (
            {
                "public.retrieval": False,
                "sampling.scheduler": "ddpm",
                "privacy.dropout": True,
                "public.tune": "all",
            },
            "prior",
        ),
    ],
)
def test_each_start_learns_the_classes(config, tmp_path, changes, start):
    result = fedgen.run(config | {"public.tune": "adapters"} | changes, out=tmp_path / "run")
    assert (result.variant["start"], result.variant["codec"]) == (start, "public")
    assert result.accuracy > 0.9


@pytest.mark.parametrize(
    "changes",
    [
        {"denoiser.steps": 30, "denoiser.sample_rate": 0.2, "denoiser.learning_rate": 0.05},
        # Only the class embedding tells one site's classes apart, and 600 images teach it only without noise.
        {"denoiser.steps": 90, "partition.clients": 1, "privacy.epsilon": "inf"},
    ],
    ids=["skewed sites", "one site"],
)
def test_plain_fine_tuning_teaches_the_public_denoiser_the_classes(config, tmp_path, changes):
    plain = {"public.tune": "adapters", "prior.enabled": False, "public.retrieval": False}
    result = fedgen.run(config | plain | changes, out=tmp_path / "run")
    assert result.variant["start"] == "noise"
    assert result.accuracy > 0.8


@pytest.mark.parametrize("part", ["all", "attention", "adapters"])
def test_clipping_a_tuned_denoiser_matches_one_record_at_a_time(named, part):
    public = store.bundle_named(named["public.bundle"]).networks(CPU).denoiser
    denoiser = tunable(public, settings_for(stripes(), named | {"public.tune": part}).job()).double()
    chance = torch.Generator().manual_seed(0)
    for weight in gradients.trainable(denoiser):
        weight.data += 0.05 * torch.randn(weight.shape, generator=chance)
    clean, noise = torch.randn(2, 6, 4, 3, 2, generator=chance).double()

    def losses(rows):
        return process.losses(denoiser, clean[rows], noise[rows], denoiser.sigmas[150 * rows + 20], rows % 3)

    found, expected = clipped_and_looped(denoiser, losses, 6)
    assert torch.allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_public_class_of_the_same_name_is_used_and_others_are_not_needed(public_images, tmp_path):
    make_bundle(
        load_settings(PRETRAINING | {"data.source": public_images, "pretrain.labels": True}), tmp_path, silent
    )
    tuned = variant_of(
        settings_for(stripes(), {"public.bundle": store.add(tmp_path)} | UNTUNED).job()
    ).denoiser
    entries = tuned.retrieval({0: torch.tensor([5]), 1: None, 2: None}).entries
    assert [set(stripes(seed=7).labels[entries[label]]) for label in range(3)] == [{0}, {1}, {0, 1, 2}]


@pytest.mark.parametrize("part", ["all", "attention", "adapters"])
def test_a_site_sends_only_the_weights_that_it_changed(named, tmp_path, part):
    release = make_release(
        tmp_path / "release", stripes(), named | {"public.tune": part, "denoiser.steps": 2}
    )
    public = store.bundle_named(named["public.bundle"]).networks(CPU).denoiser
    before, sent = tunable(public, release.metadata.job), release.tensors("denoiser.")
    assert not any(torch.equal(value, before.state_dict()[name]) for name, value in sent.items())
    assert (len(sent) > len(list(public.parameters()))) == (part == "all")
    assert all(
        part == "all" or {"attentions", "down", "up", "class_embedding"} & set(name.split("."))
        for name in sent
    )
    noisy, sigma, labels = torch.randn(2, 4, 3, 2), public.sigmas[[9, 500]], torch.tensor([0, 2])
    assert torch.allclose(before.denoise(noisy, sigma, labels), public.denoise(noisy, sigma, None), atol=1e-6)


def test_what_one_record_retrieves_changes_no_other_records_gradient(named, monkeypatch):
    opened, data = store.bundle_named(named["public.bundle"]), stripes((3, 3, 2))
    public, job = opened.networks(CPU), settings_for(data, named | {"public.tune": "all"}).job()
    rapid, denoiser = (
        variant_of(job).denoiser.retrieval(dict.fromkeys(range(3))),
        tunable(public.denoiser, job),
    )
    latents, labels, real, hits = (
        public.codec.encode(data.images),
        torch.tensor(data.labels),
        Retrieval.found,
        [],
    )

    def gradients_with(first_latent, first_entry=None):
        def found(*given):
            hits.append(real(*given))
            hits[-1][0] = hits[-1][0] if first_entry is None else first_entry
            return hits[-1]

        monkeypatch.setattr(Retrieval, "found", found)
        rows = torch.cat([first_latent[None], latents[1:]])
        stream = SecretStream.guessable(0, "")
        keys = keys_of(public, rows, stream.normal(*rows.shape).to(rows), opened.manifest.key_step)
        losses = rapid.losses(denoiser, rows, rapid.found(keys, labels)[:, 0], labels, stream)
        parameters = gradients.trainable(denoiser)
        each = (torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses)
        return torch.stack([flat(blocks) for blocks in each])

    before = gradients_with(latents[0])
    for after in (gradients_with(latents[0], (hits[0][0] + 1) % 600), gradients_with(-50 * latents[0])):
        assert not torch.equal(before[0], after[0])
        assert torch.equal(before[1:], after[1:])
    gradients_with(latents[0] * torch.nan)
    assert all(torch.equal(one[1:], hits[0][1:]) for one in hits)


def test_a_deployed_site_passes_a_bundle_the_same_number_of_rows_whatever_its_batch(named, monkeypatch):
    real, sizes = Retrieval.losses, set()
    monkeypatch.setattr(Retrieval, "losses", lambda *given: sizes.add(len(given[2])) or real(*given))
    Site("a", stripes(), limits=Limits(max_epsilon=10)).answer(
        "job", settings_for(stripes(), named | {"denoiser.steps": 4}).job()
    )
    assert len(sizes) == 1
    describer, images = store.bundle_named(named["public.bundle"]).networks(CPU).describer, stripes().images
    form = (9, 8), describer.axes.shape[1:], CPU
    fewer, more = (
        seated_outputs(describer, images[:n], *form, SecretStream.guessable(0, "")) for n in (3, 600)
    )
    assert torch.equal(fewer, more[:3])


def test_nothing_about_retrieval_is_in_a_release(named, tmp_path, monkeypatch):
    """With the mechanisms' outputs replayed, other images that retrieve other entries give the same bytes."""
    real, find, outputs, hits = mechanism.add_noise, Retrieval.found, [], []
    monkeypatch.setattr(Retrieval, "found", lambda *given: hits.append(find(*given)) or hits[-1])
    monkeypatch.setattr(
        mechanism, "add_noise", lambda *given: outputs.append(real(*given)) or outputs[-1].clone()
    )
    first, retrieved = (
        make_release(tmp_path / "first", stripes((200, 200, 0)), named),
        torch.cat(hits).tolist(),
    )
    for index, other in enumerate([stripes((5, 300, 40), seed=1), stripes((0, 0, 0))]):
        hits.clear()
        replay = iter(outputs)
        monkeypatch.setattr(mechanism, "add_noise", lambda *_, replay=replay: next(replay).clone())
        second = make_release(tmp_path / str(index), other, named)
        assert [row for part in hits for row in part.tolist()] != retrieved
        assert second.path.read_bytes() == first.path.read_bytes()
    assert first.metadata.job.public.bundle == named["public.bundle"]


def test_one_record_changes_no_other_records_latent_under_extreme_weights(named):
    codec, images = store.bundle_named(named["public.bundle"]).networks(CPU).codec, stripes((9, 9, 9)).images
    for weight in codec.parameters():
        weight *= 1e3
    other = np.concatenate([255 - images[:1], images[1:]])
    assert torch.equal(codec.encode(images)[1:].nan_to_num(), codec.encode(other)[1:].nan_to_num())


def test_a_run_keeps_its_bundle(config, bundle, tmp_path):
    shutil.copytree(bundle, tmp_path / "bundle")
    result = fedgen.run(
        config | {"public.bundle": tmp_path / "bundle", "classifier.epochs": 1}, out=tmp_path / "run"
    )
    for folder in (tmp_path / "bundle", cache_folder()):
        shutil.rmtree(folder)
    samples = fedgen.sample(result, 30, seed=1)
    assert samples.images.shape == (30, *read_npz(result.folder / "synthetic.npz").images.shape[1:])


def test_public_images_that_are_also_private_are_warned_of_and_none_is_scored(config, tmp_path):
    train, test, public, notices = stripes(), stripes((9, 9, 9), seed=99), stripes(seed=7), []
    train.images[:2], test.images[:1] = public.images[:2], public.images[5:6]
    arrays = {"train_images": train.images, "train_labels": train.labels}
    np.savez(tmp_path / "data.npz", **arrays, test_images=test.images, test_labels=test.labels)
    assert (prepare(config, notices.append).data.test.images[:] == test.images[1:]).all()
    said = " ".join(event.text for event in notices if isinstance(event, Notice))
    assert "2 of the 600 private images are also in the bundle" in said
    assert "1 of the 27 scoring images" in said


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.size": 8}, "made with data.size=9x8"),
        ({"public.key_step": 0.5}, "pretrain again"),
        ({"public.value_step": 0.9}, "lower it"),
        ({"public.bundle": "absent"}, "no finished bundle"),
        ({"public.bundle": "sha256:" + "0" * 64}, "not on this machine"),
        ({"privacy.dropout": True, "public.tune": "adapters"}, "need public.tune=all"),
        ({"prior.enabled": False}, "add public.tune=adapters to tune it"),
        ({"strategy": "fedavg"}, "for strategy=feddiff"),
    ],
)
def test_a_bundle_that_does_not_fit_is_refused_before_anything_is_spent(config, tmp_path, changes, message):
    with pytest.raises(fedgen.FedgenError, match=message):
        fedgen.run(config | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("brightness", "asked", "retrieves"), [(1, None, True), (0.2, None, False), (0.2, 1, True)]
)
def test_by_default_a_bundle_takes_no_budget_and_only_similar_images_are_retrieved(
    bundle, tmp_path, monkeypatch, brightness, asked, retrieves
):
    data, real, highest, events = stripes(), process.sample, set(), []
    # So small an autoencoder smooths the stripes' noise away, and only images without it are like its own.
    codec = store.bundle_named(store.add(bundle)).networks(CPU).codec
    data = replace(data, images=(codec.decode(codec.encode(data.images)) * brightness).astype(np.uint8))
    plain = {"privacy.reproducible": True, "sampling.retrieved": asked}
    changes = plain | {"public.bundle": store.add(bundle)}
    alone, release = (
        make_release(tmp_path / "alone", data, plain),
        make_release(tmp_path / "with", data, changes),
    )
    assert all(torch.equal(value, alone.tensor(name)) for name, value in release.tensors("").items())

    monkeypatch.setattr(process, "sample", lambda *given: highest.add(float(given[2].max())) or real(*given))
    found = feddiff.synthesise(ServerWork(settings_for(data, changes), [release], CPU, events.append))
    assert (min(highest) < 1) == retrieves
    assert any("unlike the sites'" in getattr(event, "text", "") for event in events) != retrieves
    stripe = found.images.images.reshape(-1, 3, 24).mean(2).argmax(1)
    assert (stripe == found.labels).mean() > 0.9


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        ("public.rank=4 public.steer=true denoiser.kind=auto", ("dct", "prior", "mlp")),
        ("codec.kind=rgb", ("rgb", "prior", "mlp")),
        ("codec.kind=pixels", ("pixels", "noise", "conv")),
        ("prior.enabled=false denoiser.kind=mlp", ("dct", "noise", "mlp")),
        ("BUNDLE public.rank=4", ("dct", "retrieval and prior", "mlp")),
        ("BUNDLE denoiser.kind=none", ("dct", "retrieval and prior", "none")),
        ("BUNDLE public.tune=all", ("public", "retrieval and prior", "public, all tuned")),
        ("BUNDLE prior.enabled=false denoiser.kind=none", ("public", "retrieval", "public")),
    ],
)
def test_the_parts_follow_from_the_values_alone(bundle, words, parts):
    words = words.replace("BUNDLE", f"public.bundle={store.add(bundle)}").split()
    job = load_settings(None, ["data.classes=a,b", "data.size=9x8", "data.channels=1", *words]).job()
    assert tuple(feddiff.STRATEGY.variant(job).values()) == parts
