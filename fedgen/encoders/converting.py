"""From a pickled checkpoint to an encoder's folder. Only a model's owner does this, and never a job."""

import argparse
import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedgen import files
from fedgen.encoders.model import Encoder
from fedgen.encoders.weights import CONFIG, WEIGHTS, descriptions_for, reading, weights_of
from fedgen.errors import FedgenError
from fedgen.progress import Progress, silent

# The keys under which training scripts keep a model's tensors. The first that a checkpoint has counts.
_WRAPPERS = ("teacher", "model", "state_dict", "model_state_dict")


def convert(
    checkpoint: Path,
    out: Path,
    architecture: str | None = None,
    heads: int | None = None,
    progress: Progress = silent,
) -> Encoder:
    """The JSON files beside the `checkpoint` describe it. Timm's name of its `architecture` overrules theirs.

    Nothing is written until the encoder is seen to work.
    """
    if not checkpoint.is_file():
        raise FedgenError(f"There is no file at {checkpoint}; give a model's .bin or .pth file.")
    if out.is_file() or any(out.glob("*")):
        raise FedgenError(f"{out} already exists, and nothing is overwritten; choose a new folder.")
    name = str(checkpoint)
    with reading(name):
        tensors = _tensors(checkpoint)
        described = descriptions_for(checkpoint.parent, tensors)
        if architecture:
            beside = described.get(CONFIG, {})
            kept = beside if "architecture" in beside else {}
            described = {CONFIG: kept | {"architecture": architecture.rpartition("/")[2]}}
    if not described:
        raise FedgenError(
            f"No {CONFIG} lies beside {checkpoint}; download that too, or give timm's name for the model, "
            "as in --architecture vit_large_patch16_224."
        )
    if heads:
        if "architecture" not in (config := described.get(CONFIG, {})):
            raise FedgenError(f"The files beside {checkpoint} state its heads; leave out --heads.")
        config["model_args"] = (config.get("model_args") or {}) | {"num_heads": heads}
    weights = weights_of(name, described, tensors, progress)
    encoder = Encoder(weights, weights.side)
    # Copies, as safetensors refuses tensors that share their memory.
    apart = {key: one.clone(memory_format=torch.contiguous_format) for key, one in weights.tensors.items()}
    for file, content in described.items():
        files.write_bytes(out / file, json.dumps(content, indent=2).encode())
    files.write_bytes(out / WEIGHTS, safetensors.torch.save(apart))
    return encoder


def _tensors(checkpoint: Path) -> dict[str, Tensor]:
    content = _content(checkpoint)
    while isinstance(content, Mapping) and (key := next(filter(content.__contains__, _WRAPPERS), None)):
        content = content[key]
    entries = content.items() if isinstance(content, Mapping) else ()
    tensors = {key.removeprefix("module."): one.detach() for key, one in entries if isinstance(one, Tensor)}
    if not tensors:
        places = ", ".join(_WRAPPERS)
        raise FedgenError(f"{checkpoint} has no tensors by name, at its top or under {places}; give another.")
    return tensors


def _content(checkpoint: Path) -> Any:
    if checkpoint.suffix == ".safetensors":
        return safetensors.torch.load_file(checkpoint)
    try:
        # MAE's script stores its arguments too, in a class that only holds values.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(checkpoint, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        cause = (
            f"holds {named[1]}, and opening that could run code" if named else "is no checkpoint of PyTorch"
        )
        raise FedgenError(f"{checkpoint} {cause}; get a file with the model's tensors alone.") from error
