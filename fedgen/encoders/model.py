"""A pretrained vision backbone of transformers, as a frozen module from pixels to features."""

import inspect
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen import pretrained
from fedgen.devices import seeded
from fedgen.encoders.layers import centre, combined, folding, usual_layers
from fedgen.encoders.weights import Weights
from fedgen.errors import FedgenError

# Keys of a config, at any depth, for which transformers would fetch another model or import another package.
_REACHES_OUT = re.compile(
    r'"(_\w*|\w*backbone\w*|\w+_implementation\w*|quantization_config)": (?!null|false)|"timm_'
)
_BRIGHTNESS = (0.299, 0.587, 0.114)


class Encoder(nn.Module):
    """Maps pixels (N×C×H×W in [0, 1], grey or colour) to `width` features.

    The whole image is stretched to a square of this `resolution`, with no crop. The features are the model's
    own summary, plus the centres of these `layers`, or with None of the usual ones. A model with more than
    the `most` features has them summed in groups.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, weights: Weights, resolution: int, most: int | None = None, layers: Sequence[int] | None = ()
    ) -> None:
        super().__init__()
        self.weights = weights
        self.resolution = resolution
        for name in ("mean", "std"):
            values = torch.tensor(getattr(weights.architecture, name))
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)
        # A grey image beside a black one, and beside a white one.
        trials = torch.tensor([[0.5, 0], [0.5, 1]]).view(2, 2, 1, 1, 1).expand(2, 2, 3, 8, 8)
        try:
            self.backbone = _backbone(weights, resolution).requires_grad_(False).eval()
            self._takes = set(inspect.signature(self.backbone.forward).parameters)
            self._is_grey = getattr(self.backbone.config, "num_channels", 3) == 1
            self._has_class_token = any("cls_token" in name for name, _ in self.backbone.named_parameters())
            patch = getattr(self.backbone.config, "patch_size", None)
            self._patches = resolution // patch if isinstance(patch, int) else resolution
            outputs = [self._output(pixels, torch.float32, with_layers=layers != ()) for pixels in trials]
            depth = len(_states(outputs[0])[1:])
            self.layers = usual_layers(depth) if layers is None else tuple(layers)
            if max(self.layers, default=0) > depth:
                raise FedgenError(
                    f"The encoder {weights.name} has {depth} layers; give none above that in codec.layers."
                )
            parts, beside_another = map(self._parts, outputs)
            found = torch.cat(parts, 1)
            if len(found) != 2 or not found[0].allclose(torch.cat(beside_another, 1)[0], 0, 0, True):
                raise ValueError("an image's features depend on the rest of its batch")
        except FedgenError:
            raise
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
        self.width = min(most or parts[0].shape[1], parts[0].shape[1])
        for at, part in enumerate(parts):
            self.register_buffer(f"folding_{at}", folding(part.shape[1], self.width), persistent=False)

    def train(self, mode: bool = True) -> Self:
        """It stays in eval mode: batch statistics would let one record change another's features."""
        return super().train(False)

    def forward(self, pixels: Tensor, precision: torch.dtype = torch.float32) -> Tensor:
        parts = self._parts(self._output(pixels, precision, with_layers=bool(self.layers)))
        summary, *centres = (part @ self.get_buffer(f"folding_{at}") for at, part in enumerate(parts))
        return combined(summary, centres)

    def _output(self, pixels: Tensor, precision: torch.dtype, *, with_layers: bool) -> Any:
        rows, columns = (_resizing(int(side), self.resolution).to(pixels) for side in pixels.shape[2:])
        if self._is_grey and pixels.shape[1] == 3:
            pixels = (pixels * pixels.new_tensor(_BRIGHTNESS).view(3, 1, 1)).sum(1, keepdim=True)
        pixels = ((rows @ pixels @ columns.T).clamp(0, 1) - self.mean) / self.std
        pixels = pixels[:, :1] if self._is_grey else pixels.expand(-1, 3, -1, -1)
        options: dict[str, Any] = {"return_dict": True, "output_hidden_states": with_layers}
        if "interpolate_pos_encoding" in self._takes:
            options["interpolate_pos_encoding"] = True
        if self.backbone.config.model_type == "vit_mae":  # It sorts its patches by this, or else at random.
            options["noise"] = torch.arange(self._patches**2).to(pixels).expand(pixels.shape[0], -1)
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=precision == torch.bfloat16):
            return self.backbone(pixel_values=pixels, **options)

    def _parts(self, output: Any) -> list[Tensor]:
        """The model's own summary, and then the centre of each of the `layers`. Each is N×D, with its own D.

        The summary is the pooled output, the class token, or the mean over positions.
        """
        if (pooled := output.get("pooler_output")) is None:
            states = output.last_hidden_state
            tokens = states if states.ndim == 3 else states.flatten(2).mT
            pooled = tokens[:, 0] if self._has_class_token else tokens.mean(1)
        return [pooled.flatten(1).float(), *(centre(_states(output)[k], self._patches) for k in self.layers)]


def _states(output: Any) -> Sequence[Tensor]:
    """What goes into the first layer, and what comes out of each. A hierarchical model's are its stages."""
    return output.get("reshaped_hidden_states") or output.get("hidden_states") or ()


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
    config = CONFIG_MAPPING[kind].from_dict(stated)
    if hasattr(
        config, "mask_ratio"
    ):  # A masked autoencoder would hide most of each image, even in eval mode.
        config.mask_ratio = 0.0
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
