"""A pretrained vision backbone of transformers, as a frozen module from pixels to features."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen import pretrained
from fedgen.devices import seeded
from fedgen.encoders.weights import Weights
from fedgen.errors import FedgenError

# Keys of a config, at any depth, for which transformers would fetch another model or import another package.
_REACHES_OUT = re.compile(
    r'"(_\w*|\w*backbone\w*|\w+_implementation\w*|quantization_config)": (?!null|false)|"timm_'
)
_BRIGHTNESS = (0.299, 0.587, 0.114)


class Encoder(nn.Module):
    """Maps pixels (N×C×H×W in [0, 1], grey or colour) to `width` features.

    The whole image is stretched to a square of this `resolution`, with no crop. A model with more than the
    `most` features has them summed in groups, with alternating signs, which keeps distances on average.
    """

    mean: Tensor
    std: Tensor
    folding: Tensor

    def __init__(self, weights: Weights, resolution: int, most: int | None = None) -> None:
        super().__init__()
        self.weights = weights
        self.resolution = resolution
        for name in ("mean", "std"):
            values = torch.tensor(getattr(weights.architecture, name))
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)
        try:
            self.backbone = _backbone(weights, resolution).requires_grad_(False).eval()
            takes = inspect.signature(self.backbone.forward).parameters
            self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
            self._is_grey = getattr(self.backbone.config, "num_channels", 3) == 1
            self._has_class_token = any("cls_token" in name for name, _ in self.backbone.named_parameters())
            found = self._trial(0)
            beside_another = self._trial(1)
            if len(found) != 2 or not found[0].allclose(beside_another[0], 0, 0, equal_nan=True):
                raise ValueError("an image's features depend on the rest of its batch")
        except Exception as error:  # transformers raises many kinds
            raise FedgenError(
                f"{weights.name} does not work as an image encoder at {resolution} pixels "
                f"({pretrained.first_sentence(error)}); name a vision backbone that transformers runs by "
                "itself, such as facebook/dinov2-small."
            ) from error
        if not found.isfinite().all():
            raise FedgenError(
                f"The encoder {weights.name} gives values that are not finite; get a sound copy."
            )
        self.width = min(most or found.shape[1], found.shape[1])
        outputs = torch.arange(found.shape[1])
        signs = 1.0 - 2 * (outputs // self.width % 2)
        self.register_buffer("folding", functional.one_hot(outputs % self.width) * signs[:, None], False)

    def train(self, mode: bool = True) -> Self:
        """It stays in eval mode: batch statistics would let one record change another's features."""
        return super().train(False)

    def forward(self, pixels: Tensor, precision: torch.dtype = torch.float32) -> Tensor:
        return self._summary(pixels, precision) @ self.folding

    def _trial(self, brightness: float) -> Tensor:
        """The summaries of a grey image and of one with this `brightness`."""
        with seeded(0):  # A masked autoencoder shuffles its patches.
            pixels = torch.tensor([0.5, brightness]).view(2, 1, 1, 1).expand(2, 3, 8, 8)
            return self._summary(pixels, torch.float32)

    def _summary(self, pixels: Tensor, precision: torch.dtype) -> Tensor:
        """The model's own summary (N×D): its pooled output, its class token, or its mean over positions."""
        rows, columns = (_resizing(int(side), self.resolution).to(pixels) for side in pixels.shape[2:])
        if self._is_grey and pixels.shape[1] == 3:
            pixels = (pixels * pixels.new_tensor(_BRIGHTNESS).view(3, 1, 1)).sum(1, keepdim=True)
        pixels = ((rows @ pixels @ columns.T).clamp(0, 1) - self.mean) / self.std
        pixels = pixels[:, :1] if self._is_grey else pixels.expand(-1, 3, -1, -1)
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=precision == torch.bfloat16):
            output = self.backbone(pixel_values=pixels, return_dict=True, **self._options)
        if (pooled := output.get("pooler_output")) is None:
            states = output.last_hidden_state
            tokens = states if states.ndim == 3 else states.flatten(2).mT
            pooled = tokens[:, 0] if self._has_class_token else tokens.mean(1)
        return pooled.flatten(1).float()


def _resizing(side: int, wanted: int) -> Tensor:
    """wanted×side: antialiased bicubic resizing of one axis, as a matrix, which ONNX can express."""
    identity = torch.eye(side)[None, None]
    return functional.interpolate(identity, (wanted, side), mode="bicubic", antialias=True)[0, 0]


def _backbone(weights: Weights, resolution: int) -> Any:
    """The architecture can come from anyone's file, so it must be one that transformers has in itself."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    stated = weights.architecture.config
    if found := _REACHES_OUT.search(json.dumps(stated)):
        raise ValueError(f"its config names {found[1] or 'timm'}, which would load something else")
    if (kind := stated.get("model_type")) not in CONFIG_MAPPING:
        raise ValueError(f"transformers knows no model_type {kind}")
    if _is_open_ended(CONFIG_MAPPING[kind]):
        raise ValueError(f"a {kind} model wraps another, which would load something else")
    # A masked autoencoder would hide most of each image, even in eval mode.
    config = CONFIG_MAPPING[kind].from_dict(stated | ({"mask_ratio": 0.0} if "mask_ratio" in stated else {}))
    model_class = MODEL_MAPPING[type(config)]
    with _quiet(), seeded(0):
        with torch.device("meta"):
            empty = model_class(config)
        if "pixel_values" not in inspect.signature(getattr(empty, "vision_model", empty).forward).parameters:
            raise ValueError(f"a {kind} model does not take images")
        if empty.num_parameters() > 2 * sum(one.numel() for one in weights.tensors.values()):
            raise ValueError("its weights do not fill its architecture")
        model, loaded = model_class.from_pretrained(
            None,
            config=config,
            state_dict=dict(weights.tensors),
            dtype=torch.float32,
            # In bfloat16 on a CPU it is a tenth faster than the fused kernel, but its memory is quadratic.
            attn_implementation="eager" if resolution <= 224 else None,
            output_loading_info=True,
        )
    missing = sorted(loaded["missing_keys"])
    if untrained := [key for key in missing if not key.startswith("pooler.")]:
        raise ValueError(f"its weights lack {untrained[0]}")
    if missing:  # A classifier's checkpoint has no pooler, and a random one would blur the class token.
        model.pooler = None
    return getattr(model, "vision_model", model)


def _is_open_ended(config: Any) -> bool:
    """Whether a part of this config class may be any model. Such parts default to one from timm or a hub."""
    return config.__name__.startswith(("Auto", "PreTrained", "Timm")) or any(
        map(_is_open_ended, config.sub_configs.values())
    )


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    level = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
