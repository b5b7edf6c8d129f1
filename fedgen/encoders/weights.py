"""What a pretrained encoder is made of, read from a model hub or a folder. None of it is code."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from torch import Tensor

from fedgen import pretrained
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress, silent

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
_CONFIG = "config.json"
_PREPROCESSOR = "preprocessor_config.json"
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_ON_THE_HUB = re.compile(r"\w[\w.-]*/[\w.-]+(@.+)?")

PerChannel = Annotated[
    tuple[float, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, int | float) else value),
    Field(min_length=1, max_length=3),
]


class Architecture(BaseModel):
    """The model's `config` for transformers, and how it normalises pixels that lie in [0, 1]."""

    model_config = ConfigDict(frozen=True)

    config: dict[str, Any]
    mean: PerChannel
    std: PerChannel


@dataclass(frozen=True, eq=False)
class Weights:
    """The `tensors` keep the names of their file, which transformers translates to those of its version.

    `name` is for people, and `side` is that of the images that the model was trained on.
    """

    name: str
    architecture: Architecture
    tensors: Mapping[str, Tensor]
    side: int = 224

    @cached_property
    def digest(self) -> str:
        """Of all that decides the features, however the files are named, divided or formatted."""
        digest = hashlib.sha256(json.dumps(self.architecture.model_dump(), sort_keys=True).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return f"sha256:{digest.hexdigest()}"


def shared_name(name: str, architecture: Architecture) -> str:
    """What files that are meant for others call a model. A folder's name tells of its owner's machine."""
    if _ON_THE_HUB.fullmatch(name) and not os.path.isdir(name):  # noqa: PTH112 (pathlib's raises if too long)
        return name
    return f"a local {architecture.config.get('model_type')} model"


def read_weights(name: str, progress: Progress = silent) -> Weights:
    """`name` is a folder in the format of transformers, or else a model on the Hugging Face hub."""
    folder = pretrained.model_folder(name, "encoder", (_CONFIG, _PREPROCESSOR, *_WEIGHTS))
    if not (paths := [path for pattern in _WEIGHTS for path in folder.glob(pattern)]):
        raise FedgenError(
            f"The encoder {name} has no model.safetensors; name one with weights in that format."
        )
    try:
        config = _json(folder / _CONFIG)
        inputs = {}
        if (folder / _PREPROCESSOR).exists():
            inputs = _json(folder / _PREPROCESSOR)
        tensors = {key: one for path in paths for key, one in safetensors.torch.load_file(path).items()}
        config.pop("transformers_version", None)
        architecture = Architecture(config=config, **_normalisation(name, inputs, progress))
        side = _side(inputs.get("crop_size") or inputs.get("size") or config.get("image_size") or 224)
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise FedgenError(
            f"The encoder {name} is damaged or incomplete ({pretrained.first_sentence(error)}); "
            "get a sound copy."
        ) from error
    return Weights(name, architecture, tensors, side)


def _json(path: Path) -> dict[str, Any]:
    """Without private keys, by which a file could make transformers fetch and run code."""
    return dict(
        json.loads(
            path.read_bytes(), object_hook=lambda keys: {k: v for k, v in keys.items() if k[:1] != "_"}
        )
    )


def _normalisation(name: str, inputs: Mapping[str, Any], progress: Progress) -> dict[str, Any]:
    if not inputs.get("do_normalize", True):
        inputs = {**inputs, "image_mean": 0, "image_std": 1}
    elif not inputs.keys() >= _IMAGENET.keys():
        progress(
            Notice(
                f"The encoder {name} has no {_PREPROCESSOR} that says how to normalise images, so "
                "ImageNet's means and deviations are used."
            )
        )
    white = round(255 * (inputs.get("rescale_factor", 1 / 255) if inputs.get("do_rescale", True) else 1), 6)
    mean, std = (
        torch.tensor(inputs.get(key, usual), dtype=torch.float64) for key, usual in _IMAGENET.items()
    )
    return {"mean": (mean / white).tolist(), "std": (std / white).tolist()}


def _side(size: int | list[int] | dict[str, int]) -> int:
    if isinstance(size, dict):
        return int(size.get("height") or size["shortest_edge"])
    return int(size[0] if isinstance(size, list) else size)
