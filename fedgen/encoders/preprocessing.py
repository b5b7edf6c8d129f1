"""How the image processor of a model of transformers turns pixels into the model's input."""

from collections.abc import Mapping
from typing import Any

import torch

IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
# What these processors do where their file is silent, by the start of their class's name.
_UNSTATED: dict[str, dict[str, Any]] = {
    "MobileViT": {"do_normalize": False, "do_flip_channel_order": True},
    "EfficientNet": {"do_center_crop": False, "include_top": True},
}


def with_unstated(inputs: Mapping[str, Any]) -> dict[str, Any]:
    kind = str(inputs.get("image_processor_type") or inputs.get("feature_extractor_type"))
    unstated = next((values for name, values in _UNSTATED.items() if kind.startswith(name)), {})
    return unstated | dict(inputs)


def states_normalisation(inputs: Mapping[str, Any]) -> bool:
    return not inputs.get("do_normalize", True) or inputs.keys() >= IMAGENET.keys()


def normalisation(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """All of the processor's steps as one `mean` and `std` of pixels in [0, 1], and whether it `flips`."""
    mean, std = (torch.tensor(inputs.get(key, usual), dtype=torch.float64) for key, usual in IMAGENET.items())
    again = std if inputs.get("include_top") else 1
    if not inputs.get("do_normalize", True):
        mean, std = torch.tensor([0, 1], dtype=torch.float64)
    rescales = inputs.get("do_rescale", True)
    white = round(255 * (inputs.get("rescale_factor", 1 / 255) if rescales else 1), 6)
    offset = 1 if rescales and inputs.get("rescale_offset") else 0
    return {
        "mean": ((mean + offset) / white).tolist(),
        "std": (std * again / white).tolist(),
        "flips": bool(inputs.get("do_flip_channel_order")),
    }


def side(inputs: Mapping[str, Any], config: Mapping[str, Any]) -> int:
    """That of the images that the model was trained on."""
    cropped = inputs.get("do_center_crop", True) and inputs.get("crop_size")
    size = cropped or inputs.get("size") or (config.get("vision_config") or config).get("image_size") or 224
    if isinstance(size, dict):
        return int(size.get("height") or size["shortest_edge"])
    return int(size[0] if isinstance(size, list) else size)
