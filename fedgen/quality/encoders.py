"""Pretrained image encoders from a model hub or a folder: safetensors weights, and no code of theirs."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedgen import hub
from fedgen.devices import seeded
from fedgen.errors import FedgenError
from fedgen.progress import Progress, Step, silent

_BATCH = 16
_FILES = ("config.json", "preprocessor_config.json", "model*.safetensors", "model.safetensors.index.json")
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True, eq=False)
class Encoder:
    """`mean` and `std` are 3×1×1. `fingerprint` changes with the weights and with the input `size`."""

    name: str
    model: nn.Module
    size: int
    mean: torch.Tensor
    std: torch.Tensor
    fingerprint: str

    @torch.inference_mode()
    def features(self, images: NDArray[np.uint8], progress: Progress = silent) -> NDArray[np.float32]:
        """uint8 N×H×W×C to N×D. The whole image is resized, with no crop, and grey becomes RGB."""
        parts = []
        for start in range(0, len(images), _BATCH):
            pixels = torch.tensor(images[start : start + _BATCH], device=self.mean.device).permute(0, 3, 1, 2)
            pixels = nn.functional.interpolate(pixels / 255, self.size, mode="bicubic", antialias=True)
            output = self.model(pixel_values=(pixels.clamp(0, 1) - self.mean) / self.std)
            pooled = getattr(output, "pooler_output", None)
            pooled = output.last_hidden_state[:, 0] if pooled is None else pooled
            parts.append(pooled.flatten(1).cpu().numpy().copy())
            progress(Step("Encoding images", start + len(pixels), len(images)))
        return np.concatenate(parts)


def load_encoder(name: str, *, size: int | None = None, device: torch.device | str = "cpu") -> Encoder:
    """`name` is a folder in the format of `transformers`, or else a model on the Hugging Face hub."""
    if not find_spec("transformers"):
        raise FedgenError("Sample quality needs transformers; run: pip install 'transformers>=5,<6'")
    folder = hub.model_folder(name, "encoder", _FILES)
    if not any(folder.glob("model*.safetensors")):
        raise FedgenError(
            f"The encoder {name} has no model.safetensors; name one with weights in that format."
        )
    try:
        model = _model(folder)
        stated = folder / "preprocessor_config.json"
        inputs: dict[str, Any] = _IMAGENET | (json.loads(stated.read_bytes()) if stated.exists() else {})
        mean, std = (torch.tensor(inputs[key], device=device).expand(3).view(3, 1, 1) for key in _IMAGENET)
        side = size or _side(inputs.get("crop_size") or inputs.get("size") or 224)
        encoder = Encoder(name, model.to(device).eval(), side, mean, std, _fingerprint(folder, side))
        encoder.features(np.zeros((1, 8, 8, 3), np.uint8))
    except Exception as error:  # transformers raises many kinds
        raise FedgenError(
            f"{name} does not work as an image encoder ({hub.first_sentence(error)}); "
            "name one that transformers runs by itself, such as facebook/dinov2-small."
        ) from error
    return encoder


def _model(folder: Path) -> nn.Module:
    from transformers import AutoConfig, AutoModel

    safe: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    with _quiet(), seeded(0):
        config = AutoConfig.from_pretrained(folder, **safe)
        if config.model_type == "timm_wrapper":
            raise ValueError("it needs timm")
        model, loaded = AutoModel.from_pretrained(
            folder, config=config, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **safe
        )
    missing = sorted(loaded["missing_keys"])
    if untrained := [key for key in missing if not key.startswith("pooler.")]:
        raise ValueError(f"its weights lack {untrained[0]}")
    if missing:  # A classifier's checkpoint has no pooler, and a random one would blur the class token.
        model.pooler = None
    return getattr(model, "vision_model", model)


def _side(size: int | dict[str, int]) -> int:
    return size if isinstance(size, int) else size.get("height") or size["shortest_edge"]


def _fingerprint(folder: Path, side: int) -> str:
    digest = hashlib.sha256(str(side).encode())
    for path in sorted(path for pattern in _FILES for path in folder.glob(pattern)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
