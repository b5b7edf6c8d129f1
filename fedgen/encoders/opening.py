"""From `codec.model` as its user gives it to an encoder that is loaded, and is the one that the job names."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fedgen import pretrained
from fedgen.config.baselines import ON_FEATURES
from fedgen.config.codec import DEFAULT_ENCODER, ITS_RESOLUTION, CodecMethod
from fedgen.config.loading import any_job, changed, given_values
from fedgen.config.settings import Settings
from fedgen.data.images import EncoderFeatures, ImageSet
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.encoders.features import features
from fedgen.encoders.model import Encoder
from fedgen.encoders.weights import read_weights
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress, silent

# That of the default encoder, wherever its copy lies.
_DEFAULT_WEIGHTS = "sha256:a106207fac50d93c7e51bd955a47fed458dd22c2c95552e243b646c16743c60a"


def open_encoder(codec: CodecMethod, model: str, progress: Progress = silent) -> Encoder:
    if model == DEFAULT_ENCODER and codec.weights not in (None, _DEFAULT_WEIGHTS):
        raise FedgenError(f"The job's encoder is not {model}; {_how_to_name(codec)}.")
    weights = read_weights(model, progress, codec.weights)
    if codec.weights not in (None, weights.digest):
        raise FedgenError(
            f"The encoder {model} has the hash {weights.digest}, but the job's has {codec.weights}; "
            f"{_how_to_name(codec)}, with its files unchanged."
        )
    usual = ITS_RESOLUTION if weights.digest == _DEFAULT_WEIGHTS else weights.side
    return Encoder(weights, codec.resolution or usual, codec.features, codec.layers)


def _how_to_name(codec: CodecMethod) -> str:
    if codec.weights == _DEFAULT_WEIGHTS:
        return f"give it as codec.model={DEFAULT_ENCODER}"
    return "ask the coordinator which model it is, and give it as codec.model=FOLDER_OR_HUB_NAME"


def with_encoder(settings: Settings, progress: Progress = silent) -> tuple[Settings, Encoder | None]:
    """With the encoder's hash, resolution, number of features and layers filled in."""
    if not settings.codec.is_encoder:
        return settings, None
    any_job(settings)  # refuses settings that cannot go with an encoder, before it is fetched
    encoder = open_encoder(settings.codec, settings.codec.model, progress)
    facts = _facts(encoder) | {"model": pretrained.unambiguous(settings.codec.model)}
    return changed(settings, {f"codec.{name}": fact for name, fact in facts.items()}), encoder


def owners_model(codec: CodecMethod, overrides: Iterable[str]) -> str:
    """A site uses only the encoder that its owner names, even where the job's is the default one."""
    if not (model := given_values(None, overrides).get("codec.model")):
        raise FedgenError(
            "This federation uses a pretrained encoder, which only a site's owner can supply; "
            f"{_how_to_name(codec)}."
        )
    return str(model)


def with_features(data: ImageSet, encoder: Encoder, device: str, progress: Progress | None) -> ImageSet:
    """Without `progress`, for a dry run, the images are only marked as encoded."""
    keep_freed_memory()
    values = np.zeros((0, encoder.width), np.float16)
    if progress:
        values = features(encoder, data.images, choose_device(device), progress, "Encoding training images")
    return replace(data, features=EncoderFeatures(values, CodecMethod(**_facts(encoder)).encoding))


def _facts(encoder: Encoder) -> dict[str, Any]:
    return {
        "weights": encoder.weights.digest,
        "resolution": encoder.resolution,
        "features": encoder.width,
        "layers": encoder.layers,
    }


def suggest_encoder(settings: Settings, size: tuple[int, int], progress: Progress) -> None:
    codec = settings.codec
    if codec.kind == "dct" and settings.strategy in ON_FEATURES and min(size) >= 2 * codec.size:
        progress(
            Notice(
                f"These {size[0]}×{size[1]} images are modelled at {codec.size} pixels; codec.kind=encoder "
                "would use their detail through a public pretrained model, and is usually far more accurate."
            )
        )
