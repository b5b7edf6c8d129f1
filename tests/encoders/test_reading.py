"""A model's files mean what they mean to transformers, and a stored job keeps its earlier reading of them."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file

from fedgen.config.codec import CodecMethod
from fedgen.encoders.opening import open_encoder
from fedgen.encoders.weights import read_weights
from fedgen.errors import FedgenError
from tests.encoders.helpers import (
    MEAN,
    MODELS,
    STD,
    change_json,
    drawn,
    encode,
    load_encoder,
    reference_pixels,
    write_encoder,
)
from tests.encoders.test_models import normalised

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
EFFICIENTNET = {"image_processor_type": "EfficientNetImageProcessor", "image_mean": MEAN, "image_std": STD}


@pytest.mark.parametrize(
    ("processor", "stated"),
    [
        ("EfficientNet", EFFICIENTNET),
        ("EfficientNet", EFFICIENTNET | {"include_top": False}),
        ("EfficientNet", EFFICIENTNET | {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNet", EFFICIENTNET | {"do_normalize": False}),
        ("MobileViT", {"feature_extractor_type": "MobileViTFeatureExtractor"}),
        ("MobileViT", {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": False}),
    ],
)
def test_pixels_reach_the_model_as_its_image_processor_gives_them(tmp_path, processor, stated):
    folder = write_encoder(tmp_path, "Dinov2Model")
    (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    theirs = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(folder)
    pixels = theirs(list(IMAGES), do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
    expected = transformers.Dinov2Model.from_pretrained(folder)(pixels).pooler_output.detach()
    np.testing.assert_allclose(encode(load_encoder(folder), IMAGES), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("stated", "side"),
    [
        ({"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}, 32),
        ({"size": 36, "crop_size": 32, "do_center_crop": False}, 36),
        (EFFICIENTNET | {"size": 36, "crop_size": 32}, 36),
        ({}, 16),
    ],
)
def test_the_side_is_that_of_a_crop_that_is_made_else_of_the_resizing_else_of_the_image_half(
    tmp_path, stated, side
):
    (write_encoder(tmp_path, "CLIPModel") / "preprocessor_config.json").write_text(json.dumps(stated))
    assert read_weights(str(tmp_path)).side == side


def test_a_processors_own_file_comes_first(tmp_path):
    stated = {"image_processor": {"size": 20, "image_mean": [0.1] * 3, "image_std": [0.7] * 3}}
    (write_encoder(tmp_path, "CLIPModel") / "processor_config.json").write_text(json.dumps(stated))
    weights = read_weights(str(tmp_path))
    assert (weights.side, weights.architecture.mean, weights.architecture.std) == (20, (0.1,) * 3, (0.7,) * 3)


def test_a_vit_that_was_saved_without_its_pooler_gives_its_class_token(tmp_path):
    model = transformers.ViTForImageClassification.from_pretrained(write_encoder(tmp_path)).vit
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["ViTModel"]
    expected = model(normalised(IMAGES)).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(encode(load_encoder(tmp_path), IMAGES), expected, atol=2e-3)


def test_a_masked_autoencoder_sees_every_patch_also_where_its_config_states_no_ratio(tmp_path):
    model = transformers.ViTMAEModel.from_pretrained(write_encoder(tmp_path, "ViTMAEModel"), mask_ratio=0.0)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["mask_ratio"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = model(normalised(IMAGES)).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(encode(load_encoder(tmp_path), IMAGES), expected, atol=2e-3)


@pytest.mark.parametrize("kind", ["CLIPModel", "SiglipModel", "BlipModel", "GroupViTModel"])
def test_only_the_image_half_is_kept(tmp_path, kind):
    encoder = load_encoder(write_encoder(tmp_path, kind))
    assert all(key.startswith("vision_model.") for key in encoder.weights.tensors)
    tower = getattr(transformers, kind).from_pretrained(tmp_path).vision_model
    expected = tower(normalised(IMAGES), return_dict=True).pooler_output.detach()
    np.testing.assert_allclose(encode(encoder, IMAGES), expected, atol=2e-3, rtol=2e-3)


def misread_clip(folder):
    """Earlier releases hashed its text tower, and missed both `include_top` and processor_config.json."""
    weights = write_encoder(folder, "CLIPModel") / "model.safetensors"
    save_file({key: drawn(key, one.shape) for key, one in load_file(weights).items()}, weights)
    (folder / "config.json").write_text(json.dumps({"model_type": "clip"} | MODELS["CLIPModel"]))
    change_json(folder / "preprocessor_config.json", include_top=True)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"do_normalize": False}}))
    return folder


def test_a_stored_job_keeps_its_models_hash_and_features(tmp_path):
    """The hash and the features are those of the release 58a38de."""
    digest = "sha256:13f24b707bdf945c858f34bcea03399381fa4faac61518faadc2f0ccfdb1b9c8"
    model = str(misread_clip(tmp_path))
    stored = open_encoder(CodecMethod(kind="encoder", weights=digest, resolution=16, layers=()), model)
    np.testing.assert_allclose(
        stored(reference_pixels(16))[0, :4], [0.450786, -0.144253, 0.364517, -0.598596], atol=1e-5
    )
    assert read_weights(model).digest != digest
    with pytest.raises(FedgenError, match="but the job's has"):
        open_encoder(CodecMethod(kind="encoder", weights="sha256:" + "0" * 64), model)


def test_a_gated_models_error_says_how_to_log_in(monkeypatch):
    refusal = GatedRepoError("401 Client Error", response=Mock(headers={}))
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=refusal))
    with pytest.raises(FedgenError, match=r"owner/model is gated; ask for access .* `hf auth login`"):
        read_weights("owner/model@main")
