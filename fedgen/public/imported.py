"""A diffusers autoencoder or U-Net from a folder or a hub: safetensors weights, and no code of theirs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedgen import pretrained
from fedgen.diffusion.denoisers import Prediction
from fedgen.errors import FedgenError
from fedgen.public.architectures import Autoencoder, TinyAutoencoder, UNet, VariationalAutoencoder

_WEIGHTS = "diffusion_pytorch_model.safetensors"
_SCHEDULE = "scheduler_config.json"
_AUTOENCODERS: dict[str, Any] = {"AutoencoderTiny": TinyAutoencoder, "AutoencoderKL": VariationalAutoencoder}


@dataclass(frozen=True, eq=False)
class ImportedAutoencoder:
    architecture: Autoencoder
    model: Any


@dataclass(frozen=True, eq=False)
class ImportedDenoiser:
    architecture: UNet
    model: Any
    prediction: Prediction
    signal: Tensor


def import_autoencoder(name: str) -> ImportedAutoencoder:
    model = _model(name, _folder(name, "vae"), "vae", tuple(_AUTOENCODERS))
    return ImportedAutoencoder(_AUTOENCODERS[type(model).__name__].of(model, name), model)


def import_denoiser(name: str) -> ImportedDenoiser:
    from diffusers import DDPMScheduler

    folder = _folder(name, "unet")
    model = _model(name, folder, "unet", ("UNet2DModel",))
    places = (folder / _SCHEDULE, folder / "scheduler" / _SCHEDULE)
    if (path := next(filter(Path.is_file, places), None)) is None:
        raise FedgenError(
            f"{name} has no {_SCHEDULE}, so its noise levels are unknown; save its scheduler too."
        )
    with _reading(name):
        stated = json.loads(path.read_bytes())
        if "beta_schedule" not in stated:
            raise ValueError("its scheduler has no beta_schedule")
        scheduler = DDPMScheduler.from_config(stated)
        if (prediction := scheduler.config.prediction_type) not in ("epsilon", "v_prediction"):
            raise ValueError(f"it predicts {prediction}")
    return ImportedDenoiser(UNet.of(model, name), model, prediction, scheduler.alphas_cumprod.float())


def _folder(name: str, part: str) -> Path:
    wanted = [
        "config.json",
        _WEIGHTS,
        f"{part}/config.json",
        f"{part}/{_WEIGHTS}",
        _SCHEDULE,
        f"scheduler/{_SCHEDULE}",
    ]
    return pretrained.model_folder(name, "model", wanted)


def _model(name: str, folder: Path, part: str, kinds: tuple[str, ...]) -> Any:
    import diffusers

    if (found := next((one for one in (folder / part, folder) if (one / _WEIGHTS).is_file()), None)) is None:
        raise FedgenError(f"{name} has no {_WEIGHTS}; name a diffusers model with weights in that format.")
    with _reading(name):
        if (kind := json.loads((found / "config.json").read_bytes()).get("_class_name")) not in kinds:
            raise ValueError(f"it is a {kind}, not a {' or '.join(kinds)}")
        safe = {"use_safetensors": True, "local_files_only": True, "low_cpu_mem_usage": False}
        model, loaded = getattr(diffusers, kind).from_pretrained(found, output_loading_info=True, **safe)
        if loaded["missing_keys"]:
            raise ValueError(f"its weights lack {min(loaded['missing_keys'])}")
    return model.to(torch.float32)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    from diffusers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # diffusers raises many kinds
        raise FedgenError(
            f"{name} cannot be used ({pretrained.first_sentence(error)}); name another model."
        ) from error
    finally:
        logging.set_verbosity(level)
