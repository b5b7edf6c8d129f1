"""A ViT in the form of timm, open_clip, MAE or DINOv2, as the config and the tensors of `vit.Vit`.

What would change the features and is not understood raises a ValueError. Nothing is guessed.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fedgen.encoders.vit import VitConfig, is_gated

# The width and the number of heads that timm gives each size.
_SIZES = {
    "tiny": (192, 3),
    "small": (384, 6),
    "base": (768, 12),
    "large": (1024, 16),
    "huge": (1280, 16),
    "giant": (1408, 16),
    "gigantic": (1664, 16),
}
_GIANT_OF_DINOV2 = (1536, 24)
_ARCHITECTURE = re.compile(
    rf"(?:vit|deit3?)_({'|'.join(_SIZES)})_patch\d+(?:_reg4)?(_dinov2|_clip|_clip_quickgelu)?(?:_\d+)?(?:\.\w+)?"
)
# Options that are read below, that show in the tensors, or that matter only to training or to a head.
_TIMM_OPTIONS = re.compile(
    "num_heads|global_pool|act_layer|img_size|patch_size|in_chans|embed_dim|depth|mlp_ratio|qkv_bias|proj_bias"
    r"|init_values|class_token|no_embed_class|reg_tokens|pre_norm|fc_norm|dynamic_img_size|num_classes|\w*drop_\w+"
)
_OPEN_CLIP_OPTIONS = re.compile(
    "head_width|pool_type|layers|width|mlp_ratio|patch_size|image_size|ls_init_value|no_ln_pre|patch_dropout"
    r"|output_tokens|timm_\w+"
)
# Where a checkpoint may keep the ViT, beside a text tower, a student or a head. The first that fits counts.
_PLACES = ("visual.trunk.", "visual.", "teacher.backbone.", "backbone.", "model.", "")
_UNUSED = re.compile(r"head\..*|decoder_.*|mask_token|proj")
_TO_TIMM = {
    # DINOv2, whose blocks may come in chunks
    r"^blocks\.\d+\.(?=\d)": "blocks.",
    r"^register_tokens$": "reg_token",
    r"\.w12\.": ".fc1.",
    r"\.w3\.": ".fc2.",
    # open_clip
    r"^conv1\.": "patch_embed.proj.",
    r"^class_embedding$": "cls_token",
    r"^positional_embedding$": "pos_embed",
    r"^ln_pre\.": "norm_pre.",
    r"^ln_post\.": "norm.",
    r"^transformer\.resblocks\.": "blocks.",
    r"\.ln_(?=\d)": ".norm",
    r"\.ls_(?=\d)": ".ls",
    r"\.in_proj_": ".qkv.",
    r"\.out_proj\.": ".proj.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
}
_CLIP = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}


class Translation(NamedTuple):
    """`inputs` may have the `mean` and the `std` of the pixels."""

    config: VitConfig
    tensors: dict[str, Tensor]
    inputs: Mapping[str, Any]


def from_timm(stated: Mapping[str, Any], published: Mapping[str, Tensor]) -> Translation:
    """`stated` is its config.json."""
    tensors = _in_timms_names(published)
    inputs = stated.get("pretrained_cfg", stated)
    options = {key: value for key, value in stated.items() if key in ("global_pool", "num_heads")}
    options |= stated.get("model_args") or {}
    _require_square(inputs.get("input_size", ())[1:])
    return Translation(_timm_config(stated["architecture"], options, tensors), tensors, inputs)


def from_open_clip(stated: Mapping[str, Any], published: Mapping[str, Tensor]) -> Translation:
    """`stated` is its open_clip_config.json. The projection that meets the text is left out."""
    tensors = _in_timms_names(published)
    vision = stated["model_cfg"]["vision_cfg"]
    _require_known([key for key, value in vision.items() if value], _OPEN_CLIP_OPTIONS)
    _require_square(vision.get("image_size"))
    if name := vision.get("timm_model_name"):
        options = (vision.get("timm_model_kwargs") or {}) | {"global_pool": vision.get("timm_pool", "avg")}
        config = _timm_config(name, options, tensors)
    else:
        pool = vision.get("pool_type", "tok")
        config = _config(
            tensors,
            heads=_width(tensors) // vision.get("head_width", 64),
            activation="quick_gelu" if stated["model_cfg"].get("quick_gelu") else "gelu",
            epsilon=1e-5,
            pool="token" if pool == "tok" else pool,
        )
    return Translation(config, tensors, _CLIP | stated.get("preprocess_cfg", {}))


def _timm_config(architecture: str, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> VitConfig:
    size, family = _size_and_family(architecture)
    _require_known(options, _TIMM_OPTIONS)
    width, heads = _GIANT_OF_DINOV2 if (size, family) == ("giant", "_dinov2") else _SIZES[size]
    if _width(tensors) != options.get("embed_dim", width) and "num_heads" not in options:
        raise ValueError(
            f"it is {_width(tensors)} wide, unlike {architecture}, so its number of heads is unknown; state "
            "that as num_heads in config.json, or give --heads to fedgen convert"
        )
    activation = "quick_gelu" if "quickgelu" in family else "gelu"
    if is_gated(tensors["blocks.0.mlp.fc1.weight"], tensors["blocks.0.mlp.fc2.weight"]):
        activation = "silu"
    return _config(
        tensors,
        heads=options.get("num_heads", heads),
        activation=options.get("act_layer") or activation,
        epsilon=1e-5 if "clip" in family else 1e-6,
        pool=options.get("global_pool") or ("avg" if "fc_norm.weight" in tensors else "token"),
    )


def _size_and_family(architecture: str) -> tuple[str, str]:
    if not (named := _ARCHITECTURE.fullmatch(architecture)):
        raise ValueError(f"of timm's models only plain ViTs are taken, and {architecture:.80} is none")
    return named[1], named[2] or ""


def _config(tensors: Mapping[str, Tensor], **stated: Any) -> VitConfig:
    width, channels, patch, _ = tensors["patch_embed.proj.weight"].shape
    if stated["heads"] and width % stated["heads"]:
        raise ValueError(f"its {width} features do not divide into {stated['heads']} heads")
    return VitConfig.model_validate({"patch_size": patch, "num_channels": channels, **stated})


def _width(tensors: Mapping[str, Tensor]) -> int:
    return len(tensors["patch_embed.proj.weight"])


def _in_timms_names(published: Mapping[str, Tensor]) -> dict[str, Tensor]:
    place = next(place for place in _PLACES if not place or any(key.startswith(place) for key in published))
    tensors = {}
    for key, tensor in published.items():
        name = key.removeprefix(place)
        if key.startswith(place) and not _UNUSED.fullmatch(name):
            for theirs, timms in _TO_TIMM.items():
                name = re.sub(theirs, timms, name)
            is_tokens = name in ("cls_token", "pos_embed")
            tensors[name] = tensor.reshape(1, -1, tensor.shape[-1]) if is_tokens else tensor
    return tensors


def _require_known(options: Collection[str], known: re.Pattern[str]) -> None:
    if unknown := [key for key in options if not known.fullmatch(key)]:
        raise ValueError(f"its config has {unknown[0]:.80}, which a plain ViT has not")


def _require_square(size: Any) -> None:
    if isinstance(size, list) and len(set(size)) > 1:
        raise ValueError("it was trained on images that are not square")
