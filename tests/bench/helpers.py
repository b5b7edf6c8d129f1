"""Suite files, a tiny encoder, and the CSV files that a bench writes."""

import csv
import json

import yaml

from fedgen.devices import seeded
from tests.helpers import QUICK

TINY = QUICK | {
    "partition.clients": 2,
    "denoiser.kind": "none",
    "prior.components": 1,
    "privacy.epsilon": "inf",
    "sampling.count": 150,
    "classifier.kind": "linear",
    "classifier.epochs": 1,
}


def write_suite(folder, name="suite", **parts):
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(parts, sort_keys=False))
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_encoder(folder):
    """A randomly initialised classifier in the format of a hub's models."""
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with seeded(0):
        model = ViTForImageClassification(
            ViTConfig(image_size=16, patch_size=4, initializer_range=0.3, **sizes)
        )
    model.save_pretrained(folder)
    inputs = {"size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(inputs))
    return folder
