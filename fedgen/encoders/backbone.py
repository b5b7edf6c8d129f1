"""The network that a model's files describe. They can come from anyone, so only known ones are built."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedgen.devices import seeded
from fedgen.encoders.vit import MODEL_TYPE, Vit, VitConfig
from fedgen.encoders.weights import IN_TOWER, Weights

# Keys of a config, at any depth, for which transformers would fetch another model or import another package.
_REACHES_OUT = re.compile(
    r'"(_\w*|\w*backbone\w*|\w+_implementation\w*|quantization_config)": (?!null|false)|"timm_'
)


def build_backbone(weights: Weights, resolution: int) -> Any:
    """Of a model for images and text, only the image half. What cannot be built raises any kind of error."""
    stated = weights.architecture.config
    if stated.get("model_type") == MODEL_TYPE:
        return Vit(VitConfig.model_validate(stated), weights.tensors, resolution)
    with _quiet(), seeded(0):
        empty = _empty(stated)
        tensors = weights.tensors
        if hasattr(empty, "vision_model") and any(map(IN_TOWER.match, tensors)):
            empty = empty.vision_model
            tensors = {
                key[found.end() :]: one for key, one in tensors.items() if (found := IN_TOWER.match(key))
            }
        if sum(one.numel() for one in empty.parameters()) > 2 * sum(one.numel() for one in tensors.values()):
            raise ValueError("its weights do not fill its architecture")
        model, missing = _filled(empty, tensors)
    if untrained := [key for key in missing if not key.startswith("pooler.")]:
        raise ValueError(f"its weights lack {min(untrained)}")
    if missing:  # A classifier's checkpoint has no pooler, and a random one would blur the class token.
        model.pooler = None
    if stated["model_type"] == "dinov2_with_registers":
        _fix_positions(model.embeddings, resolution)
    return getattr(model, "vision_model", model)


def _fix_positions(embeddings: Any, resolution: int) -> None:
    """Resize them once, as ONNX cannot express the antialiasing that the model would repeat at each call."""
    shape = (1, 1 + (resolution // embeddings.config.patch_size) ** 2, embeddings.config.hidden_size)
    resized = embeddings.interpolate_pos_encoding(torch.zeros(shape), resolution, resolution)
    embeddings.position_embeddings = nn.Parameter(resized)
    embeddings.interpolate_pos_encoding = partial(_positions, embeddings)


def _positions(embeddings: Any, *_: Any) -> Tensor:
    return embeddings.position_embeddings


def _empty(stated: dict[str, Any]) -> Any:
    """A model that transformers has in itself, without memory."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    if found := _REACHES_OUT.search(json.dumps(stated)):
        raise ValueError(f"its config names {found[1] or 'timm'}, which would load something else")
    if (kind := stated.get("model_type")) not in CONFIG_MAPPING:
        raise ValueError(f"transformers knows no model_type {kind}")
    if _is_open_ended(CONFIG_MAPPING[kind]):
        raise ValueError(f"a {kind} model wraps another, which would load something else")
    config = CONFIG_MAPPING[kind].from_dict(stated)
    # A masked autoencoder would hide most of each image, even in eval mode.
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0
    with torch.device("meta"):
        empty = MODEL_MAPPING[type(config)](config)
    if "pixel_values" not in inspect.signature(getattr(empty, "vision_model", empty).forward).parameters:
        raise ValueError(f"a {kind} model does not take images")
    return empty


def _filled(empty: Any, tensors: Mapping[str, Tensor]) -> tuple[Any, list[str]]:
    """A model like `empty` with these tensors, and the names of those that it lacks."""
    if not hasattr(empty, "from_pretrained"):  # Some image halves are plain modules.
        model = type(empty)(empty.config)
        return model, model.load_state_dict(tensors, strict=False).missing_keys
    model, loaded = empty.from_pretrained(
        None,
        config=empty.config,
        state_dict=dict(tensors),
        dtype=torch.float32,
        output_loading_info=True,
    )
    return model, list(loaded["missing_keys"])


def _is_open_ended(config: Any) -> bool:
    """Whether a part of this config class may be any model. Such parts default to one from timm or a hub."""
    return config.__name__.startswith(("Auto", "PreTrained", "Timm")) or any(
        map(_is_open_ended, config.sub_configs.values())
    )


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    level = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
