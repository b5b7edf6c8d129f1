"""Writes references.json: what timm and open_clip themselves compute with tiny ViTs.

Neither is a dependency, so run `python -m tests.encoders.make_references` where both are installed. The
stored file is from timm 1.0.32 and open_clip_torch 4.3.0. It has the shapes of each model's tensors, whose
values `helpers.drawn` makes again from their names.
"""

import json
from pathlib import Path

import timm
import torch
from open_clip.model import _build_vision_tower
from timm.layers import SwiGLUPacked

from tests.encoders.helpers import MEAN, STD, drawn, reference_pixels

TINY = {
    "img_size": 24,
    "patch_size": 4,
    "embed_dim": 12,
    "depth": 2,
    "num_classes": 0,
    "dynamic_img_size": True,
}
GATED = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
# The architecture, the options in its config.json, and those that its card gives to `create_model`.
TIMM = {
    "uni": ("vit_large_patch16_224", {"num_heads": 2}, {"init_values": 1e-5}),
    "uni2": (
        "vit_giant_patch14_224",
        {"num_heads": 4},
        GATED | {"init_values": 1e-5, "mlp_ratio": 16 / 3, "no_embed_class": True, "reg_tokens": 8},
    ),
    "virchow2": ("vit_huge_patch14_224", {"num_heads": 2, "reg_tokens": 4, "mlp_ratio": 5.3375}, GATED),
    "retfound": ("vit_large_patch16_224", {"num_heads": 2}, {}),
    "fine-tuned": ("vit_large_patch16_224", {"num_heads": 2}, {"global_pool": "avg", "num_classes": 3}),
    "dinov2": ("vit_giant_patch14_reg4_dinov2", {"num_heads": 2}, {}),
    "clip": ("vit_base_patch16_clip_quickgelu_224", {"num_heads": 2}, {}),
    "heads by name": ("vit_tiny_patch16_224", {}, {"qkv_bias": False}),
}
NATIVE = {"image_size": 24, "patch_size": 4, "width": 12, "layers": 2, "head_width": 4}
TRUNK = {"timm_model_name": "vit_tiny_patch16_224", "timm_proj": "linear", "timm_model_kwargs": TINY}
OPEN_CLIP = {
    "biomedclip": {"vision_cfg": TRUNK | {"timm_pool": ""}},
    "mean of a trunk": {"vision_cfg": TRUNK},
    "open_clip": {"vision_cfg": NATIVE, "quick_gelu": True},
    "mean of open_clip": {"vision_cfg": NATIVE | {"pool_type": "avg", "ls_init_value": 1, "no_ln_pre": True}},
}


def filled(model, prefix=""):
    shapes = {key: list(one.shape) for key, one in model.state_dict().items()}
    model.load_state_dict({key: drawn(prefix + key, shape) for key, shape in shapes.items()})
    model.eval().requires_grad_(False)
    return {prefix + key: shape for key, shape in shapes.items()}


def normalised(side):
    return (reference_pixels(side) - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


def listed(values):
    return values.double().round(decimals=6).tolist()


def of_timm(architecture, stated, unstated):
    model = timm.create_model(architecture, **TINY | stated | unstated)
    inputs = {"input_size": [3, 24, 24], "mean": MEAN, "std": STD}
    config = {"architecture": architecture, "model_args": TINY | stated, "pretrained_cfg": inputs}
    found = {"files": {"config.json": config}, "shapes": filled(model)}
    found["summaries"] = {
        side: listed(model.forward_head(model.forward_features(normalised(side)), pre_logits=True))
        for side in (24, 16)
    }
    (first,) = model.forward_intermediates(normalised(16), [0], intermediates_only=True)
    return found | {"middle of layer 1": listed(first[0, :, 1:3, 1:3].permute(1, 2, 0))}


def of_open_clip(config):
    tower = _build_vision_tower(5, **config)
    stated = {"model_cfg": {"embed_dim": 5} | config, "preprocess_cfg": {"mean": MEAN, "std": STD}}
    found = {"files": {"open_clip_config.json": stated}, "shapes": filled(tower, "visual.")}
    tower.proj = None
    return found | {"summaries": {24: listed(getattr(tower, "trunk", tower)(normalised(24)))}}


if __name__ == "__main__":
    references = {name: of_timm(*one) for name, one in TIMM.items()}
    references |= {name: of_open_clip(one) for name, one in OPEN_CLIP.items()}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(one)}" for name, one in references.items())
    Path(__file__).with_name("references.json").write_text(f"{{\n{lines}\n}}\n")
