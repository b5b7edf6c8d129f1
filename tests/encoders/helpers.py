"""Tiny encoders with random weights, in the format of a hub's models."""

import json
import zlib
from copy import deepcopy

import numpy as np
import torch

from fedgen.devices import seeded
from fedgen.encoders.features import features
from fedgen.encoders.model import Encoder
from fedgen.encoders.weights import read_weights
from fedgen.progress import silent

MEAN, STD = [0.3, 0.5, 0.6], [0.2, 0.25, 0.4]
_TRANSFORMER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VIT = _TRANSFORMER | {"image_size": 16, "patch_size": 4, "initializer_range": 0.3}
_TWO_TOWERS = {"vision_config": _VIT, "text_config": _TRANSFORMER | {"vocab_size": 8}}
_GROUPS = {"depths": [1], "num_group_tokens": [2], "num_output_groups": [2]}
MODELS = {
    "ViTForImageClassification": _VIT,
    "Dinov2Model": _VIT,
    "ViTMAEModel": _VIT,
    "IJepaForImageClassification": _VIT,
    "PixtralVisionModel": _VIT,
    "ResNetForImageClassification": {"embedding_size": 8, "hidden_sizes": [8, 24], "depths": [1, 1]},
    "PoolFormerModel": {"hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1]},
    "SwinModel": {
        "embed_dim": 8,
        "depths": [1, 1, 1],
        "num_heads": [1, 1, 1],
        "window_size": 2,
        "patch_size": 1,
    }
    | {"image_size": 16},
    "Dinov2WithRegistersModel": _VIT | {"num_register_tokens": 8},
    "CLIPModel": _TWO_TOWERS,
    "SiglipModel": _TWO_TOWERS,
    "BlipModel": _TWO_TOWERS,
    "GroupViTModel": _TWO_TOWERS | {"vision_config": _VIT | _GROUPS, "projection_intermediate_dim": 8},
    "BertModel": _TRANSFORMER | {"vocab_size": 8},
}


def write_encoder(folder, kind="ViTForImageClassification", seed=0, **changes):
    import transformers

    model_class = getattr(transformers, kind)
    with seeded(seed):
        model_class(model_class.config_class(**deepcopy(MODELS[kind]) | changes)).save_pretrained(folder)
    channels = changes.get("num_channels", 3)
    inputs = {"size": {"height": 16, "width": 16}, "image_mean": MEAN[:channels], "image_std": STD[:channels]}
    (folder / "preprocessor_config.json").write_text(json.dumps(inputs))
    return folder


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def load_encoder(folder, resolution=16, most=None, layers=()):
    return Encoder(read_weights(str(folder)), resolution, most, layers)


def encode(encoder, images, progress=silent, precision=torch.float32):
    return features(encoder, images, torch.device("cpu"), progress, precision=precision)


def on_encoder(folder):
    return {"codec.kind": "encoder", "codec.model": str(folder)}


def drawn(name, shape):
    """Values that follow from the name. NumPy promises never to change this generator's stream."""
    values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.4, shape)
    # Small embeddings, so that the first layer norm's epsilon shows in the features.
    is_embedding = any(word in name for word in ("embed", "_token", "conv1"))
    return torch.tensor(values / (100 if is_embedding else 1), dtype=torch.float32)


def reference_pixels(side):
    return drawn("pixels", (2, 3, side, side)).add(0.5).clamp(0, 1)
