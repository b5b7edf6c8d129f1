"""A classifier on disk: safetensors weights, with a card that says how to rebuild and feed it."""

from pathlib import Path
from typing import Literal

import safetensors
import safetensors.torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import nn

from fedgen import files
from fedgen.classifier.networks import cnn
from fedgen.errors import FedgenError

_KEY = "fedgen"


class Card(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    network: str
    classes: tuple[str, ...]
    size: tuple[int, int]
    channels: int


def save_classifier(path: Path, model: nn.Module, card: Card) -> None:
    weights = {name: value.detach().cpu().contiguous() for name, value in model.state_dict().items()}
    files.write_bytes(path, safetensors.torch.save(weights, {_KEY: card.model_dump_json()}))


def load_classifier(path: Path) -> tuple[nn.Module, Card]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            card = Card.model_validate_json((file.metadata() or {}).get(_KEY, ""))
        model = cnn(card.size, card.channels, len(card.classes))
        model.load_state_dict(safetensors.torch.load_file(path))
    except (OSError, RuntimeError, ValidationError, safetensors.SafetensorError) as error:
        raise FedgenError(
            f"{path} is damaged or comes from a newer fedgen; delete it and repeat the run to train it again."
        ) from error
    return model.eval(), card
