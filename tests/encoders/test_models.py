"""Which models load, what they compute, and how one is named."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from fedgen.encoders.weights import read_weights
from fedgen.errors import FedgenError
from tests.deployment.federation import invoke
from tests.encoders.helpers import MEAN, STD, change_json, encode, load_encoder, write_encoder
from tests.helpers import stripes

# The hub's library reads its variables while it is imported, and waits 23 s in all for a hub that is down.
WITHOUT_PAUSES = "import time; time.sleep = lambda _: None; import fedgen.__main__"


@pytest.fixture
def folder(tmp_path):
    return write_encoder(tmp_path / "encoder")


def normalised(images, side=16):
    """By Pillow's resizing, in floats."""
    planes = [
        [Image.fromarray(plane / np.float32(255)).resize((side, side), Image.BICUBIC) for plane in image]
        for image in images.transpose(0, 3, 1, 2)
    ]
    pixels = torch.tensor(np.array(planes)).clamp(0, 1)
    return (pixels - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


@pytest.mark.parametrize(
    ("kind", "summary"),
    [
        ("ViTForImageClassification", lambda model, x: model.vit(x).last_hidden_state[:, 0]),
        ("IJepaForImageClassification", lambda model, x: model.ijepa(x).last_hidden_state.mean(1)),
        ("Dinov2Model", lambda model, x: model(x).pooler_output),
        ("ResNetForImageClassification", lambda model, x: model.resnet(x).pooler_output.flatten(1)),
        ("CLIPModel", lambda model, x: model.vision_model(x).pooler_output),
    ],
)
@pytest.mark.parametrize(("size", "channels"), [((9, 8), 1), ((50, 21), 3)])
def test_features_are_the_models_own_on_images_normalised_as_it_asks(tmp_path, kind, summary, size, channels):
    images, folder = stripes((3, 3, 3), size, channels).images, write_encoder(tmp_path, kind)
    expected = summary(getattr(transformers, kind).from_pretrained(folder), normalised(images)).detach()
    np.testing.assert_allclose(encode(load_encoder(folder), images), expected, atol=2e-3, rtol=2e-3)


def test_a_vit_runs_at_another_resolution_than_it_was_trained_at(folder):
    images, model = stripes((2, 2, 2)).images, transformers.ViTForImageClassification.from_pretrained(folder)
    expected = model.vit(normalised(images, 24), interpolate_pos_encoding=True).last_hidden_state[:, 0]
    np.testing.assert_allclose(encode(load_encoder(folder, 24), images), expected.detach(), atol=3e-3)


def test_so_does_one_with_registers(tmp_path):
    images = stripes((2, 2, 2)).images
    model = transformers.AutoModel.from_pretrained(write_encoder(tmp_path, "Dinov2WithRegistersModel"))
    expected = model(normalised(images, 12)).pooler_output.detach()
    np.testing.assert_allclose(encode(load_encoder(tmp_path, 12), images), expected, atol=3e-3)


def test_a_grey_model_takes_colour_images_and_a_masked_autoencoder_masks_nothing(tmp_path):
    grey, encoder = (
        stripes((2, 2, 2)).images,
        load_encoder(write_encoder(tmp_path, "ViTMAEModel", num_channels=1)),
    )
    np.testing.assert_allclose(encode(encoder, grey.repeat(3, 3)), encode(encoder, grey), atol=3e-3)


def test_a_wide_models_features_are_summed_in_groups(folder):
    images = stripes((2, 2, 2)).images
    whole, folded = (encode(load_encoder(folder, most=most), images) for most in (100, 8))
    np.testing.assert_allclose(folded, whole[:, :8] - whole[:, 8:], atol=5e-3)


def test_batch_statistics_are_never_used(tmp_path):
    encoder = load_encoder(write_encoder(tmp_path, "ResNetForImageClassification")).train()
    pixels = torch.rand(4, 3, 16, 16)
    torch.testing.assert_close(encoder(pixels)[:1], encoder(pixels[:1]))


def test_the_hash_follows_what_decides_the_features_and_not_the_files(folder, tmp_path):
    digest, copy = read_weights(str(folder)).digest, shutil.copytree(folder, tmp_path / "copy")
    tensors = list(load_file(folder / "model.safetensors").items())
    (copy / "model.safetensors").unlink()
    for part in (0, 1):
        save_file(dict(tensors[part::2]), copy / f"model-0000{part + 1}-of-00002.safetensors")
    config = json.loads((copy / "config.json").read_text()) | {
        "_name_or_path": "x",
        "transformers_version": "4",
    }
    (copy / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert read_weights(str(copy)).digest == digest

    digests = {digest, read_weights(str(write_encoder(tmp_path / "other", seed=1))).digest}
    for file, change in [
        ("config", {"hidden_act": "relu"}),
        ("preprocessor_config", {"do_normalize": False}),
    ]:
        change_json(copy / f"{file}.json", **change)
        digests.add(read_weights(str(copy)).digest)
    assert len(digests) == 4


def test_a_model_that_states_no_normalisation_is_said_to_get_imagenets(folder):
    (folder / "preprocessor_config.json").unlink()
    notices = []
    weights = read_weights(str(folder), notices.append)
    assert (weights.architecture.mean, weights.side) == ((0.485, 0.456, 0.406), 16)
    assert "ImageNet's" in notices[0].text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "knows no model_type own"),
        ({"model_type": "timm_wrapper"}, "names timm"),
        ({"attn_implementation": "someone/kernel"}, "names attn_implementation"),
        ({"model_type": "detr", "backbone": "someone/model"}, "names backbone"),
        ({"model_type": "detr"}, "wraps another"),
        ({"model_type": "edgetam_vision_model"}, "wraps another"),
        ({"num_hidden_layers": 2}, "its weights lack"),
        ({"hidden_size": 2**20}, "do not fill its architecture"),
        ({"patch_size": 8}, "does not work as an image encoder"),
    ],
)
def test_only_an_architecture_of_transformers_that_the_weights_fill_is_built(folder, change, cause):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\n")
    change_json(folder / "config.json", **change)
    with pytest.raises(FedgenError, match=cause):
        load_encoder(folder)
    assert not (folder / "ran").exists()


def test_a_model_of_another_kind_or_a_broken_one_is_refused(folder, tmp_path):
    with pytest.raises(FedgenError, match="a bert model does not take images"):
        load_encoder(write_encoder(tmp_path / "text", "BertModel"))
    with pytest.raises(FedgenError, match="depend on the rest of its batch"):
        load_encoder(write_encoder(tmp_path / "packing", "PixtralVisionModel"))
    weights = folder / "model.safetensors"
    save_file({name: one * torch.nan for name, one in load_file(weights).items()}, weights)
    with pytest.raises(FedgenError, match="not finite"):
        load_encoder(folder)
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(FedgenError, match="damaged or incomplete"):
        load_encoder(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(FedgenError, match=r"no model\.safetensors"):
        load_encoder(folder)


@pytest.mark.parametrize("name", ["models/dino", "dino", "./other/dino", "~/dino", "a/b/c", "/absent/dino"])
def test_a_mistyped_folder_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, name):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FedgenError, match="There is no encoder folder"):
        read_weights(name)


def test_a_kit_keeps_a_relative_folder_from_passing_for_a_hub_name(tmp_path, monkeypatch):
    write_encoder(tmp_path / "models/tiny")
    monkeypatch.chdir(tmp_path)
    words = "codec.kind=encoder", "codec.model=models/tiny", "data.classes=a,b", "data.channels=1"
    invoke("provision", "kits", *words, "--host", "localhost", "--port", 1, "--sites", "a")
    monkeypatch.chdir("kits")
    with pytest.raises(FedgenError, match="There is no encoder folder"):
        invoke("server", "server", "--out", "run")


def test_the_command_refuses_a_model_without_its_codec(folder):
    with pytest.raises(FedgenError, match=r"codec.model has no effect with codec.kind=dct"):
        invoke("run", f"codec.model={folder}", "--dry-run")


def test_a_hub_name_is_taken_from_the_hubs_cache_at_its_revision_or_else_fails_clearly(folder, tmp_path):
    revision = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
    shutil.copytree(folder, tmp_path / "hub" / "models--facebook--dinov2-small" / "snapshots" / revision)
    hub = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": os.environ["FEDGEN_MIRROR"]}

    def provision(*words):
        words = ("codec.kind=encoder", "data.source=demo", "--host", "localhost", "--port", 1, *words)
        arguments = map(str, ("provision", tmp_path / "kits", *words, "--sites", "a"))
        return subprocess.run(
            [sys.executable, "-c", WITHOUT_PAUSES, *arguments],
            env=os.environ | hub,
            capture_output=True,
            text=True,
            timeout=300,
        )

    failed = provision("codec.model=facebook/dinov2-small@other")
    assert (failed.returncode, "Cannot fetch the encoder" in failed.stderr) == (2, True)
    assert not (tmp_path / "kits").exists()
    assert read_weights(str(folder)).digest in provision().stdout
