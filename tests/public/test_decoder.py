"""A bundle whose U-Net draws pictures from an encoder's latents."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy.ndimage import gaussian_filter

import fedgen
from fedgen import FedgenError
from fedgen.api.pretrain import make_bundle
from fedgen.api.simulation.preparing import prepare
from fedgen.config.limits import Limits
from fedgen.config.loading import changed, load_settings
from fedgen.privacy import checkpoint, mechanism
from fedgen.progress import silent
from fedgen.public import store
from fedgen.release import open_release
from fedgen.runs.aggregate import used_releases
from fedgen.runs.folder import read_run
from fedgen.strategies import feddiff
from fedgen.strategies.base import ServerWork
from fedgen.strategies.feddiff.decoder import Decoder
from fedgen.strategies.gallery import read_gallery
from tests.deployment.federation import Federation, invoke
from tests.encoders.helpers import on_encoder, write_encoder
from tests.helpers import NO_DENOISER, QUICK, stripes, words, write_stripes

SMALL = {"pretrain.channels": "16", "pretrain.denoiser_steps": 30}
SEEDED = {"privacy.reproducible": True}
UNSCORED = {"report.picture_score": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    write_encoder(folder / "encoder")
    write_stripes(folder / "private.npz")
    np.savez(folder / "public.npz", images=stripes((60, 60, 60), seed=7).images)
    np.savez(folder / "lacking.npz", images=stripes((60, 60, 0), seed=7).images)
    return folder


def pretrain(folder, out, changes=(), progress=silent):
    values = on_encoder(folder / "encoder") | SMALL | {"data.source": folder / "public.npz"} | dict(changes)
    return make_bundle(load_settings(values), out, progress)


@pytest.fixture(scope="module")
def decoder(folder):
    pretrain(folder, folder / "decoder")
    return {"public.bundle": str(folder / "decoder")}


@pytest.fixture(scope="module")
def config(folder):
    own = {"data.source": str(folder / "private.npz"), "partition.scheme": "even", "sampling.pictures": 285}
    return QUICK | NO_DENOISER | on_encoder(folder / "encoder") | own


def releases(run):
    return {path.name: path.read_bytes() for path in (run / "releases").iterdir()}


def work_of(run, changes=()):
    folder = read_run(run)
    settings = changed(folder.settings, dict(changes))
    return ServerWork(settings, list(used_releases(folder).values()), torch.device("cpu"), silent)


def error_of_the_means(samples):
    """The root mean square between each class's mean picture and its real one."""
    real = stripes()
    found = np.asarray(samples.images)
    means = [found[samples.labels == at].mean(0) - real.images[real.labels == at].mean(0) for at in range(3)]
    return np.sqrt(np.square(means).mean((1, 2, 3)))


def test_a_finished_run_takes_a_bundle_at_no_cost_and_its_pictures_teach(
    config, decoder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    before = fedgen.run(config)
    run = before.folder
    assert (before.pictures.kind, before.pictures.accuracy) == ("previews", None)
    assert "fedgen pretrain" in str(before)
    assert "only previews" in (run / "report.html").read_text()
    assert "only previews" in fedgen.sample(run, 3).card
    sent = releases(run)

    after = fedgen.run(config | decoder)
    assert (after.folder, releases(run)) == (run, sent)
    assert (after.pictures.kind, after.pictures.count, after.samples) == ("decoded", 285, 600)
    assert min(after.accuracy, json.loads((run / "result.json").read_text())["pictures"]["accuracy"]) > 0.9
    page = (run / "report.html").read_text()
    assert "The picture score is" in page
    assert "dropped 15 of 300 decoded pictures" in page
    assert "The picture score is" not in (run / "classifier.html").read_text()
    gallery = read_gallery(run / "gallery.npz")
    assert page.count("Nearest public image") == page.count('alt="Synthetic image"') == 24
    assert np.abs(gallery.images.astype(int) - gallery.nearest).mean() < 20
    with np.load(run / "synthetic.npz") as stored:
        assert stored["labels"].tolist() == stored["latent_labels"][:285].tolist()

    store.place(read_run(run).settings.public.bundle).unlink()
    assert error_of_the_means(fedgen.sample(run, 150)).max() < 15
    assert fedgen.run(config, out=run).pictures.kind == "previews"
    assert not (run / store.FILE).exists()


def test_releases_without_magnitudes_are_aggregated_with_a_bundle_and_not_filtered(config, decoder, tmp_path):
    plain = config | {"codec.pictures": 0, "sampling.pictures": None}
    run = fedgen.run(plain, out=tmp_path / "run").folder
    given = words(decoder | {"sampling.count": 100})
    assert "not filtered" not in invoke("aggregate", run, *given, "--out", tmp_path / "filtered")
    assert read_run(tmp_path / "filtered").read_result().pictures.count in range(94, 97)
    for path in (run / "releases").iterdir():
        release = open_release(path)
        tensors = {name: one for name, one in release.tensors("").items() if name != "magnitudes"}
        safetensors.torch.save_file(tensors, path, {"fedgen": release.metadata.model_dump_json()})
    assert "3 sites hold no Fourier magnitudes" in invoke("aggregate", run, *given, "--out", tmp_path / "all")
    assert read_run(tmp_path / "all").read_result().pictures.count == 100
    invoke(
        "aggregate", tmp_path / "all", *words(UNSCORED | {"sampling.count": 9}), "--out", tmp_path / "again"
    )
    assert read_run(tmp_path / "again").read_result().pictures.kind == "decoded"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"codec.resolution": 8},
            r"other features, with codec.resolution=16; pretrain with codec.resolution=8",
        ),
        ({"codec.features": 8}, "other features, with codec.features=16"),
        ({"data.channels": 3}, "data.channels=1"),
        ({"codec.kind": "dct", "codec.model": "facebook/dinov2-small"}, "add codec.kind=encoder"),
        ({"public.tune": "attention", "denoiser.kind": "auto"}, "no attention"),
        ({"public.tune": "moments", "public.retrieval": False}, "corrects retrieved images"),
        ({"public.steer": False}, "public.steer has no effect"),
    ],
)
def test_a_bundle_for_other_features_is_refused_before_anything_is_spent(
    config, decoder, tmp_path, changes, cause
):
    with pytest.raises(FedgenError, match=cause):
        fedgen.run(config | decoder | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_another_encoder_and_a_bundle_without_one_are_refused(config, decoder, bundle, tmp_path):
    with pytest.raises(FedgenError, match="other features, those of a local vit model"):
        fedgen.run(
            config | decoder | on_encoder(write_encoder(tmp_path / "other", seed=1)), out=tmp_path / "a"
        )
    with pytest.raises(FedgenError, match=r"pretrain one with codec\.kind=encoder"):
        fedgen.run(config | {"public.bundle": str(bundle)}, out=tmp_path / "b")


def test_the_sites_moments_add_a_class_that_the_public_images_lack(folder, config, tmp_path):
    pretrain(folder, tmp_path / "bundle", {"data.source": folder / "lacking.npz"})
    config = config | SEEDED | UNSCORED | {"public.bundle": str(tmp_path / "bundle")}
    untuned = fedgen.run(config, out=tmp_path / "untuned")
    tuned = fedgen.run(config | {"public.tune": "moments"}, out=tmp_path / "tuned")
    assert error_of_the_means(fedgen.sample(untuned, 150))[2] > 60
    assert error_of_the_means(fedgen.sample(tuned, 150)).max() < 30
    release = open_release(next((tuned.folder / "releases").iterdir()))
    assert "moments" in [event.name for event in release.metadata.events]
    with pytest.raises(FedgenError, match=r"public\.tune=none"):
        fedgen.run(config | {"public.tune": "moments"}, out=untuned.folder)


def test_private_images_in_a_decoder_are_found_or_said_to_be_beyond_finding(folder, config, tmp_path):
    np.savez(tmp_path / "public.npz", images=stripes().images[:20])
    pretrain(
        folder, tmp_path / "bundle", {"data.source": tmp_path / "public.npz", "pretrain.denoiser_steps": 1}
    )
    for size, warning in (("9x8", "20 of the 600 private images"), (16, "read at 9x8 and these at 16x16")):
        events = []
        prepare(config | {"public.bundle": str(tmp_path / "bundle"), "data.size": size}, events.append)
        assert any(warning in getattr(event, "text", "") for event in events)
    run = fedgen.run(config | UNSCORED | {"public.bundle": str(tmp_path / "bundle")}, out=tmp_path / "run")
    assert "holds 20 private images" in (run.folder / "report.html").read_text()
    assert "Nothing protects those" in fedgen.sample(run, 3).card


def test_pretraining_refuses_idle_settings_and_says_how_to_use_its_bundle(folder, tmp_path):
    for idle in ({"pretrain.size": 64, "codec.kind": "dct"}, {"pretrain.latent_channels": 8}):
        with pytest.raises(FedgenError, match=f"{next(iter(idle))} has no effect"):
            pretrain(folder, tmp_path / "refused", idle)
    (tmp_path / "c.yaml").write_text(json.dumps(on_encoder(folder / "encoder") | {"data.size": 40}))
    brief = words(SMALL | {"pretrain.denoiser_steps": 1})
    printed = invoke("pretrain", folder / "public.npz", tmp_path / "c.yaml", *brief, "--out", tmp_path / "b")
    assert "will be 32×32; pretrain.size" in printed
    assert "codec.kind=encoder" in printed
    assert "data.size=[40,40]" in printed


@pytest.mark.parametrize("tune", ["moments", "adapters"])
def test_a_tuning_site_releases_nothing_but_its_mechanisms_outputs(config, decoder, tune, monkeypatch):
    """With those replayed, other images give the same bytes."""
    tuning = {"public.tune": tune, "denoiser.kind": "auto", "denoiser.steps": 2, "denoiser.sample_rate": 0.01}
    simulation = prepare(config | decoder | tuning)
    real = mechanism.add_noise
    outputs = []

    def release(site, add_noise):
        monkeypatch.setattr(mechanism, "add_noise", add_noise)
        deployed = replace(simulation.site(site, silent), name="a", limits=Limits(max_epsilon=10))
        return deployed.answer("job", simulation.settings.job())

    first = release("client-0", lambda *given: outputs.append(real(*given)) or outputs[-1].clone())
    assert (b'"moments"' if tune == "moments" else b'"decoder.unet') in first
    assert release("client-1", lambda *_: outputs.pop(0)) == first
    assert not outputs


def test_the_filter_removes_planted_failures(config, decoder, tmp_path, monkeypatch):
    run = fedgen.run(config | SEEDED | {"privacy.epsilon": 30}, out=tmp_path / "run").folder
    sound = Decoder.renders
    planted = []

    def renders(self, *arguments):
        def render(label):
            def failing(latents, generator):
                images = self.codec.decode(sound(self, *arguments)(label)(latents, generator))
                images[0] = np.random.default_rng(label).integers(256, size=images[0].shape)
                images[1] = images[1].mean()
                images[2] = gaussian_filter(images[2], (2, 2, 0))
                planted.extend(image.tobytes() for image in images[:3])
                return self.codec.encode(images)

            return failing

        return render

    monkeypatch.setattr(Decoder, "renders", renders)
    named = {"public.bundle": store.add(tmp_path / decoder["public.bundle"])}
    for score, survivors in (("shortfall", [0]), ("random", range(6, 10))):
        planted.clear()
        kept = feddiff.synthesise(work_of(run, named | {"fmf.score": score})).images.images
        assert len(planted) == 9
        assert sum(image.tobytes() in planted for image in kept) in survivors


def test_from_noise_the_latent_alone_gives_the_class(folder, config, tmp_path):
    pretrain(folder, tmp_path / "bundle", {"pretrain.denoiser_steps": 120})
    noise = {"public.bundle": str(tmp_path / "bundle"), "public.retrieval": False, "sampling.steps": 4}
    result = fedgen.run(config | noise | {"classifier.kind": "cnn"}, out=tmp_path / "run")
    assert min(result.accuracy, result.pictures.accuracy) > 0.8


def test_larger_pictures_go_through_an_autoencoder_and_smaller_ones_are_reduced(folder, config, tmp_path):
    np.savez(tmp_path / "public.npz", images=stripes((10, 10, 10), size=(40, 36), seed=7).images)
    large = {"data.source": tmp_path / "public.npz", "data.size": "40x36"}
    brief = {"pretrain.denoiser_steps": 1, "pretrain.autoencoder_steps": 1}
    run = fedgen.run(config, out=tmp_path / "run").folder
    for side, size, has_autoencoder in ((64, (40, 36), True), (20, (20, 18), False)):
        card = pretrain(folder, tmp_path / str(side), large | brief | {"pretrain.size": side})
        assert bool(card["manifest"]["autoencoder"]) == has_autoencoder
        work = work_of(run, {"public.bundle": store.add(tmp_path / str(side)), "sampling.pictures": 19})
        assert feddiff.synthesise(work).images.size == size


def test_an_interrupted_pretraining_ends_in_the_same_bundle(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SHORTEST_INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "_PATIENCE", 0)
    brief = {"pretrain.denoiser_steps": 4}
    steps = []

    def interrupt(event):
        if getattr(event, "task", "") == "Training the decoder":
            steps.append(event.done)
            if steps == [1, 2]:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pretrain(folder, tmp_path / "cut", brief, interrupt)
    resumed = pretrain(folder, tmp_path / "cut", brief, interrupt)
    assert steps == [1, 2, 3, 4]
    assert resumed["name"] == pretrain(folder, tmp_path / "whole", brief)["name"]
    assert str(folder) not in (tmp_path / "cut" / "bundle.json").read_text()
    with pytest.raises(FedgenError, match="holds a bundle of"):
        make_bundle(
            load_settings(SMALL | brief | {"data.source": folder / "public.npz"}), tmp_path / "cut", silent
        )


def test_three_client_processes_tune_the_decoder_over_grpc(folder, decoder, tmp_path):
    encoder = on_encoder(folder / "encoder")
    federation = Federation(tmp_path, changes=encoder | decoder | {"public.tune": "adapters"})
    try:
        with federation.serving() as outcome:
            own = f"codec.model={encoder['codec.model']}"
            clients = [federation.start(*federation.client_words(name, own)) for name in "abc"]
            assert [client.wait(300) for client in clients] == [0] * 3, [client.log() for client in clients]
            result = outcome.result(60)
    finally:
        federation.end_processes()
    assert (len(result.used), result.variant["decoder"]) == (3, "public, adapters tuned")
    assert result.pictures.accuracy > 0.9
    work = work_of(result.folder, {"sampling.count": 30})
    assert all(one.tensor("decoder.unet.class_embedding.classes.weight").any() for one in work.releases)
    untuned = [one.changed([name for name in one.shapes if "decoder." in name], {}) for one in work.releases]
    first, second = (
        feddiff.synthesise(one).images.images[:] for one in (work, replace(work, releases=untuned))
    )
    assert not np.array_equal(first, second)
