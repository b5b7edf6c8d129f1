"""What a pretrained encoder is made of, read from a model hub or a folder. None of it is code."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from torch import Tensor

from fedgen import pretrained
from fedgen.config.migrations import former_preprocessing
from fedgen.encoders import foreign, preprocessing
from fedgen.encoders.vit import patches_along
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress, silent

WEIGHTS = "model.safetensors"
_WEIGHTS = (WEIGHTS, "model-*-of-*.safetensors")
_OPEN_CLIPS_WEIGHTS = "open_clip_model.safetensors"
CONFIG = "config.json"
_PREPROCESSOR = "preprocessor_config.json"
_PROCESSOR = "processor_config.json"
_OF_OPEN_CLIP = "open_clip_config.json"
_DESCRIPTIONS = (CONFIG, _PREPROCESSOR, _PROCESSOR, _OF_OPEN_CLIP)
# How the names of the image half's tensors begin, in a model of transformers for images and text.
IN_TOWER = re.compile(r"(\w+\.)?vision_model\.")
_ON_THE_HUB = re.compile(r"\w[\w.-]*/[\w.-]+(@.+)?")

# The contents of a model's JSON files, by their names.
Described = Mapping[str, dict[str, Any]]
PerChannel = Annotated[
    tuple[float, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, int | float) else value),
    Field(min_length=1, max_length=3),
]


class Architecture(BaseModel):
    """The `config` for transformers or for `Vit`, and how the model normalises pixels that lie in [0, 1].

    One that `flips` then takes them as blue, green and red.
    """

    model_config = ConfigDict(frozen=True)

    config: dict[str, Any]
    mean: PerChannel
    std: PerChannel
    flips: bool = False


@dataclass(frozen=True, eq=False)
class Weights:
    """The `tensors` have timm's names, or those of their file, which transformers translates to its own.

    `name` is for people, and `side` is that of the images that the model was trained on.
    """

    name: str
    architecture: Architecture
    tensors: Mapping[str, Tensor]
    side: int = 224

    @cached_property
    def digest(self) -> str:
        """Of all that decides the features, however the files are named, divided or formatted."""
        stated = self.architecture.model_dump(exclude_defaults=True)
        digest = hashlib.sha256(json.dumps(stated, sort_keys=True).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return f"sha256:{digest.hexdigest()}"


def shared_name(name: str, architecture: Architecture) -> str:
    """What files that are meant for others call a model. A folder's name tells of its owner's machine."""
    if _ON_THE_HUB.fullmatch(name) and not os.path.isdir(name):  # noqa: PTH112 (pathlib's raises if too long)
        return name
    return f"a local {architecture.config.get('model_type')} model"


def read_weights(name: str, progress: Progress = silent, digest: str | None = None) -> Weights:
    """`name` is a folder, or else a model on the Hugging Face hub.

    Where today's reading of its files has not the `digest`, that of an earlier release is tried.
    """
    if os.path.isfile(name):  # noqa: PTH113 (pathlib's raises if too long)
        raise FedgenError(
            f"{name} is a file; name a model's folder, or make one with `fedgen convert FILE FOLDER`."
        )
    folder = pretrained.model_folder(name, "encoder", (*_DESCRIPTIONS, *_WEIGHTS))
    paths = [path for pattern in _WEIGHTS for path in folder.glob(pattern)]
    if not paths and (folder / _OF_OPEN_CLIP).exists():
        folder = pretrained.model_folder(name, "encoder", (*_DESCRIPTIONS, _OPEN_CLIPS_WEIGHTS))
        paths = list(folder.glob(_OPEN_CLIPS_WEIGHTS))
    if not paths:
        raise FedgenError(
            f"The encoder {name} has no {WEIGHTS}; name one with weights in that format, or run "
            "`fedgen convert FILE FOLDER` once on a copy of its .bin or .pth file."
        )
    with reading(name):
        tensors = {key: one for path in paths for key, one in safetensors.torch.load_file(path).items()}
        described = descriptions_for(folder, tensors)
    weights = weights_of(name, described, tensors, progress)
    if digest not in (None, weights.digest) and "model_type" in described.get(CONFIG, {}):
        inputs = former_preprocessing(described.get(_PREPROCESSOR, {}))
        with reading(name):
            architecture = Architecture(config=described[CONFIG], **preprocessing.normalisation(inputs))
        if (former := Weights(name, architecture, tensors, weights.side)).digest == digest:
            return former
    return weights


def weights_of(name: str, described: Described, tensors: Mapping[str, Tensor], progress: Progress) -> Weights:
    """Without the tensors of a text tower."""
    is_open_clips = _OF_OPEN_CLIP in described
    with reading(name):
        config = described[_OF_OPEN_CLIP if is_open_clips else CONFIG]
        is_timms = "architecture" in config and config.get("model_type") in (None, "timm_wrapper")
        if is_open_clips or is_timms:
            translate = foreign.from_open_clip if is_open_clips else foreign.from_timm
            try:
                vit, tensors, stated = translate(config, tensors)
                side = vit.patch_size * patches_along(tensors)
            except ValueError as error:
                raise FedgenError(f"The encoder {name} cannot be used: {_cause(error)}.") from error
            config = vit.model_dump()
            inputs = {f"image_{key}": stated[key] for key in ("mean", "std") if key in stated}
        else:
            inputs = described.get(_PROCESSOR, {}).get("image_processor") or described.get(_PREPROCESSOR, {})
            inputs = preprocessing.with_unstated(inputs)
            side = preprocessing.side(inputs, config)
            if "vision_config" in config:
                tensors = {key: one for key, one in tensors.items() if IN_TOWER.match(key)} or tensors
        architecture = Architecture(config=config, **preprocessing.normalisation(inputs))
    if not preprocessing.states_normalisation(inputs):
        progress(
            Notice(
                f"The encoder {name} does not say how to normalise images, so ImageNet's means and "
                "deviations are used."
            )
        )
    return Weights(name, architecture, tensors, side)


def descriptions_for(folder: Path, tensors: Mapping[str, Tensor]) -> Described:
    """A folder may have one model in the forms of several libraries. These files go with the `tensors`."""
    present = {file for file in _DESCRIPTIONS if (folder / file).exists()}
    if _OF_OPEN_CLIP in present and (CONFIG not in present or any(key[:7] == "visual." for key in tensors)):
        return {_OF_OPEN_CLIP: _json(folder / _OF_OPEN_CLIP)}
    if CONFIG not in present:
        return {}
    described = {file: _json(folder / file) for file in present - {_OF_OPEN_CLIP}}
    described[CONFIG].pop("transformers_version", None)
    return described


def _json(path: Path) -> dict[str, Any]:
    """Without private keys, by which a file could make transformers fetch and run code."""
    return dict(
        json.loads(
            path.read_bytes(), object_hook=lambda keys: {k: v for k, v in keys.items() if k[:1] != "_"}
        )
    )


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except FedgenError:
        raise
    except Exception as error:  # any value of a file may have any type
        raise FedgenError(
            f"The encoder {name} is damaged or incomplete ({_cause(error)}); get a sound copy."
        ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"its {first['loc'][0]} cannot be {first['input']!s:.80}"
    return f"it has no {error.args[0]}" if isinstance(error, KeyError) else pretrained.first_sentence(error)
