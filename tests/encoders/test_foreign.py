"""ViTs of timm and open_clip, beside what those libraries compute (see make_references.py), and `convert`."""

import argparse
import json
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import layer_norm, normalize

import fedgen
from fedgen.encoders.weights import read_weights
from fedgen.errors import FedgenError
from tests.deployment.federation import invoke
from tests.encoders.helpers import (
    change_json,
    drawn,
    load_encoder,
    on_encoder,
    reference_pixels,
    write_encoder,
)
from tests.helpers import stripes

REFERENCES = json.loads(Path(__file__).with_name("references.json").read_bytes())


def tensors_of(name):
    return {key: drawn(key, shape) for key, shape in REFERENCES[name]["shapes"].items()}


def describe(folder, name):
    folder.mkdir(exist_ok=True)
    for file, content in REFERENCES[name]["files"].items():
        (folder / file).write_text(json.dumps(content))
    return folder


def published(folder, name, **others):
    is_open_clips = "open_clip_config.json" in REFERENCES[name]["files"]
    file = "open_clip_model.safetensors" if is_open_clips else "model.safetensors"
    save_file(tensors_of(name) | others, describe(folder, name) / file)
    return folder


def assert_computes(folder, name):
    for side, expected in REFERENCES[name]["summaries"].items():
        found = load_encoder(folder, int(side))(reference_pixels(int(side)))
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("name", REFERENCES)
def test_the_summary_is_that_of_the_models_own_library(tmp_path, name):
    assert_computes(published(tmp_path, name), name)
    assert read_weights(str(tmp_path)).side == 24


@pytest.mark.parametrize("name", ["uni", "uni2", "virchow2", "clip"])
def test_a_middle_layer_is_timms(tmp_path, name):
    summary = torch.tensor(REFERENCES[name]["summaries"]["16"])[0]
    centre = layer_norm(torch.tensor(REFERENCES[name]["middle of layer 1"]), [12]).mean((0, 1))
    found = load_encoder(published(tmp_path, name), layers=None)(reference_pixels(16))[0]
    np.testing.assert_allclose(found, normalize(summary, dim=0) + normalize(centre, dim=0), atol=1e-4)


def test_a_scale_that_could_mix_the_images_of_a_batch_is_refused(tmp_path):
    folder = published(tmp_path, "uni", **{"blocks.0.ls2.gamma": torch.ones(2, 1, 1, 12)})
    with pytest.raises(FedgenError, match=r"blocks\.0\.ls2\.gamma is not a vector"):
        load_encoder(folder)


def test_a_run_on_one_stores_a_classifier_that_needs_only_itself_and_has_no_text_tower(tmp_path):
    folder = published(tmp_path / "model", "biomedclip", **{"text.pooler.weight": torch.ones(3, 3)})
    data = stripes((15, 15, 15), (16, 16), 3)
    settings = {"strategy": "statistics", "partition.clients": 1, "codec.resolution": 16}
    fedgen.run(on_encoder(folder) | settings, data=(data.images, data.labels), out=tmp_path / "run")
    (folder / "open_clip_model.safetensors").unlink()
    assert not any("text" in key for key in load_file(tmp_path / "run/classifier.safetensors"))
    pixels = reference_pixels(16)[[0, 1, 0]]
    (logits,) = onnxruntime.InferenceSession(tmp_path / "run/classifier.onnx").run(
        None, {"images": pixels.numpy()}
    )
    np.testing.assert_allclose(logits, fedgen.load(tmp_path / "run")(pixels).detach(), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architecture": "resnet50"}, "only plain ViTs are taken, and resnet50 is none"),
        ({"architecture": "vit_base_patch16_siglip_224"}, "only plain ViTs"),
        ({"model_args": {}}, "12 wide, unlike vit_large_patch16_224, so its number of heads is unknown"),
        ({"model_args": {"num_heads": 5}}, "12 features do not divide into 5 heads"),
        ({"model_args": {"num_heads": 2, "norm_layer": "rmsnorm"}}, "its config has norm_layer"),
        ({"model_args": {"num_heads": 2, "act_layer": "mish"}}, "its activation cannot be mish"),
        ({"global_pool": "max"}, "its pool cannot be max"),
        ({"pretrained_cfg": {"input_size": [3, 16, 36]}}, "not square"),
        ({"pretrained_cfg": 3}, "damaged or incomplete"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(tmp_path, change, cause):
    change_json(published(tmp_path, "uni") / "config.json", **change)
    with pytest.raises(FedgenError, match=cause):
        load_encoder(tmp_path)


def test_tensors_and_options_that_would_go_unused_are_refused(tmp_path):
    with pytest.raises(FedgenError, match=r"it has blocks\.0\.attn\.q_norm\.weight"):
        load_encoder(published(tmp_path / "timm", "uni", **{"blocks.0.attn.q_norm.weight": torch.ones(6)}))
    folder = published(tmp_path / "clip", "open_clip")
    change_json(folder / "open_clip_config.json", model_cfg={"vision_cfg": {"final_ln_after_pool": True}})
    with pytest.raises(FedgenError, match="its config has final_ln_after_pool"):
        load_encoder(folder)


def as_retfound(tensors):
    decoder = {"mask_token": torch.ones(1, 1, 4), "decoder_blocks.0.norm1.weight": torch.ones(4)}
    return {"model": tensors | decoder, "epoch": 800, "args": argparse.Namespace(mask_ratio=0.75)}


def as_dinobloom(tensors):
    """In DINOv2's names, with a chunk for each block, and a position for the class token."""
    first = drawn("first", (1, 1, 12))
    tensors["pos_embed"] = torch.cat([first, tensors["pos_embed"]], dim=1)
    tensors["cls_token"] -= first
    tensors["register_tokens"] = tensors.pop("reg_token")
    tensors["mask_token"] = torch.ones(1, 12)
    backbone = {
        "backbone."
        + re.sub(r"^blocks\.(\d)", r"blocks.\1.\1", key).replace("fc1", "w12").replace("fc2", "w3"): one
        for key, one in tensors.items()
    }
    return {"teacher": backbone | {"dino_head.mlp.0.weight": torch.ones(3, 12)}}


@pytest.mark.parametrize(
    ("name", "checkpoint"),
    [
        ("uni", dict),
        ("uni", lambda tensors: {"model_state_dict": {f"model.{key}": tensors[key] for key in tensors}}),
        ("retfound", as_retfound),
        ("dinov2", as_dinobloom),
        ("biomedclip", lambda tensors: tensors | {"logit_scale": torch.tensor(1.0)}),
        ("open_clip", lambda tensors: {"state_dict": {f"module.{key}": tensors[key] for key in tensors}}),
    ],
)
def test_a_converted_checkpoint_computes_the_same(tmp_path, name, checkpoint):
    torch.save(checkpoint(tensors_of(name)), describe(tmp_path, name) / "weights.pth")
    printed = invoke("convert", tmp_path / "weights.pth", tmp_path / "out")
    assert_computes(tmp_path / "out", name)
    assert read_weights(str(tmp_path / "out")).digest in printed


def test_a_bare_checkpoint_needs_its_architecture_and_any_unusual_number_of_heads(tmp_path):
    torch.save(as_retfound(tensors_of("fine-tuned")), tmp_path / "bare.pth")
    words = "convert", tmp_path / "bare.pth", tmp_path / "out", "--architecture", "vit_large_patch16_224"
    for given, remedy in [(words[:3], "--architecture"), (words, "--heads")]:
        with pytest.raises(FedgenError, match=remedy):
            invoke(*given)
    assert not (tmp_path / "out").exists()
    assert "ImageNet's" in invoke(*words, "--heads", 2)
    found = read_weights(str(tmp_path / "out")).architecture
    assert found.config == read_weights(str(published(tmp_path, "fine-tuned"))).architecture.config
    with pytest.raises(FedgenError, match="nothing is overwritten"):
        invoke(*words, "--heads", 4)


def test_a_model_of_transformers_has_one_hash_in_either_format(tmp_path):
    folder = write_encoder(tmp_path / "model")
    digest = read_weights(str(folder)).digest
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FedgenError, match="fedgen convert FILE FOLDER"):
        read_weights(str(folder))
    invoke("convert", folder / "pytorch_model.bin", tmp_path / "out")
    assert read_weights(str(tmp_path / "out")).digest == digest


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: torch.save({"rate": Fraction(1, 3)}, path), "holds fractions.Fraction, and opening"),
        (lambda path: torch.save([torch.ones(1)], path), "has no tensors by name"),
        (lambda path: path.write_text("<html>"), "is no checkpoint"),
        (lambda path: path.write_bytes(b""), "damaged or incomplete"),
        (lambda path: None, "There is no file"),
    ],
)
def test_only_tensors_are_unpickled(tmp_path, write, cause):
    write(describe(tmp_path, "uni") / "weights.bin")
    with pytest.raises(FedgenError, match=cause):
        invoke("convert", tmp_path / "weights.bin", tmp_path / "out")
