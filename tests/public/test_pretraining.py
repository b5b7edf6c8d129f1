import json

import numpy as np
import pytest
import safetensors.torch
import torch
from diffusers import AutoencoderKL, DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image

import fedgen
from fedgen.api.pretrain import make_bundle
from fedgen.config.loading import load_settings
from fedgen.progress import Step, silent
from fedgen.public import store
from fedgen.public.bundle import BundleError, read_bundle
from tests.deployment.federation import invoke
from tests.helpers import PRETRAINING, QUICK, stripes, words, write_stripes

CPU = torch.device("cpu")


def pretrain(source, out, changes=(), progress=silent):
    return make_bundle(load_settings(PRETRAINING | {"data.source": source} | dict(changes)), out, progress)


def test_the_command_takes_a_folder_without_labels_and_names_the_bundle_by_its_hash(tmp_path):
    (tmp_path / "images").mkdir()
    for index, image in enumerate(stripes((7, 7, 7)).images):
        Image.fromarray(image[..., 0]).save(tmp_path / f"images/{index}.png")
    command = ("pretrain", tmp_path / "images", *words(PRETRAINING), "--out", tmp_path / "bundle")
    printed, name = invoke(*command), store.name_of(tmp_path / "bundle/bundle.safetensors")
    assert all(text in printed for text in (name, "21 of 9×8×1, with no labels", "Training the denoiser"))
    assert json.loads((tmp_path / "bundle/bundle.json").read_text())["name"] == name
    assert {path.name for path in (tmp_path / "bundle").glob("[!.]*")} == {
        "bundle.json",
        "bundle.safetensors",
    }
    assert "finished already" in invoke(*command)
    with pytest.raises(fedgen.FedgenError, match="holds a bundle of seed=0"):
        invoke(*command, "seed=1")
    with pytest.raises(fedgen.FedgenError, match="something other than a bundle"):
        invoke(*command[:-1], tmp_path / "images")
    (tmp_path / "bundle/bundle.safetensors").write_bytes(b"")
    with pytest.raises(fedgen.FedgenError, match="is damaged"):
        invoke(*command)


def test_a_test_split_stays_out_of_the_bundle(tmp_path):
    card = pretrain(write_stripes(tmp_path / "data.npz", counts=(9, 9, 9)), tmp_path / "bundle")
    assert card["manifest"]["entries"] == 27


@pytest.mark.parametrize("stage", ["autoencoder", "denoiser"])
def test_an_interrupted_pretraining_carries_on_to_the_same_bundle(
    public_images, tmp_path, monkeypatch, stage
):
    monkeypatch.setattr("fedgen.privacy.checkpoint._SHORTEST_INTERVAL", 0)
    monkeypatch.setattr("fedgen.privacy.checkpoint._PATIENCE", 0)
    stop, events = Step(f"Training the {stage}", 2, 4), []

    def interrupt(event):
        if event == stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pretrain(public_images, tmp_path / "cut", progress=interrupt)
    resumed = pretrain(public_images, tmp_path / "cut", progress=events.append)
    assert [event.done for event in events if getattr(event, "task", "") == stop.task] == [3, 4]
    assert resumed["name"] == pretrain(public_images, tmp_path / "whole")["name"]


def test_the_networks_have_learned(bundle):
    opened, images = read_bundle(bundle / store.FILE), stripes((20, 20, 20), seed=3)
    public, base = opened.networks(CPU), opened.base
    latents = public.codec.encode(images.images)
    assert np.abs(public.codec.decode(latents) - images.images.astype(float)).mean() < 15
    noise = torch.randn(latents.shape, generator=torch.manual_seed(0))
    assert (public.denoiser.estimate(latents, noise, 0.5) - latents).square().mean() < 0.3 * latents.var()
    same = torch.tensor(stripes(seed=7).labels).eq(torch.tensor(stripes(seed=7).labels)[:, None])
    assert (base.keys @ base.keys.T)[same].mean() > (base.keys @ base.keys.T)[~same].mean() + 0.2


def unet(channels, **options):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "norm_num_groups": 4}
    return UNet2DModel(8, channels, channels, block_out_channels=[8], layers_per_block=1, **blocks | options)


@pytest.fixture
def models(tmp_path):
    DDPMPipeline(unet(1), DDPMScheduler(100)).save_pretrained(tmp_path / "pixels")
    DDPMPipeline(unet(2), DDPMScheduler(100)).save_pretrained(tmp_path / "latent")
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(1, 1, block_out_channels=[8, 8], latent_channels=2, norm_num_groups=4, **levels)
    vae.save_pretrained(tmp_path / "vae")
    return tmp_path


@pytest.mark.parametrize(
    ("given", "latent"),
    [
        ({"denoiser": "pixels"}, [1, 9, 8]),
        ({"autoencoder": "vae"}, [2, 5, 4]),
        ({"autoencoder": "vae", "denoiser": "latent"}, [2, 5, 4]),
    ],
)
def test_diffusers_models_take_the_place_of_training(public_images, models, given, latent):
    card = pretrain(
        public_images, models / "bundle", {f"pretrain.{part}": models / name for part, name in given.items()}
    )
    assert list(card["latent"]) == latent
    assert str(models) not in (models / "bundle/bundle.json").read_text()
    kept = safetensors.torch.load_file(models / "bundle" / store.FILE)
    for part, name in given.items():
        theirs = safetensors.torch.load_file(next((models / name).rglob("*.safetensors")))
        prefix = "denoiser.unet." if part == "denoiser" else "codec.autoencoder."
        assert all(torch.equal(kept[prefix + key], value) for key, value in theirs.items())
    config = {"data.source": write_stripes(models / "data.npz"), "public.bundle": models / "bundle"}
    short = {"public.tune": "adapters", "denoiser.steps": 1, "sampling.count": 60, "partition.clients": 1}
    assert fedgen.run(QUICK | config | short, out=models / "run").samples > 50


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"denoiser": "latent"}, "takes 2 channels, and would get 1"),
        ({"denoiser": "vae"}, "it is a AutoencoderKL"),
        ({"autoencoder": "absent"}, "no model folder"),
        ({"denoiser": "conditional"}, "num_class_embeds=3"),
        ({"denoiser": "bare"}, "no scheduler_config"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_the_cause(public_images, models, given, message):
    DDPMPipeline(unet(1, num_class_embeds=3), DDPMScheduler(100)).save_pretrained(models / "conditional")
    unet(1).save_pretrained(models / "bare")
    with pytest.raises(fedgen.FedgenError, match=message):
        pretrain(
            public_images,
            models / "bundle",
            {f"pretrain.{part}": models / name for part, name in given.items()},
        )
    assert not (models / "bundle").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format=3), "format 3"),
        (lambda manifest: manifest.update(descriptors=0), "does not know"),
        (lambda manifest: manifest["denoiser"].update(kind="UNet3DConditionModel"), "does not know"),
        (lambda manifest: manifest["denoiser"].update(dropout=0.5), "does not know"),
        (
            lambda manifest: manifest["denoiser"].update(block_out_channels=[1024] * 2),
            "not those that it describes",
        ),
        (lambda manifest: manifest["autoencoder"].update(num_decoder_blocks=[1] * 8), "does not know"),
        (lambda manifest: manifest.update(entries=10**7), "not those that it describes"),
    ],
)
def test_a_changed_manifest_is_refused_before_anything_is_built(bundle, tmp_path, change, message):
    manifest = json.loads((bundle / "bundle.json").read_text())["manifest"]
    change(manifest)
    tensors = safetensors.torch.load_file(bundle / store.FILE)
    safetensors.torch.save_file(tensors, tmp_path / "changed", {"fedgen-bundle": json.dumps(manifest)})
    with pytest.raises(BundleError, match=message):
        store.add(tmp_path / "changed")
