"""A pretrained vision backbone, as a frozen module from pixels to features."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen import pretrained
from fedgen.encoders.backbone import build_backbone
from fedgen.encoders.layers import centre, combined, folding, usual_layers
from fedgen.encoders.weights import Weights
from fedgen.errors import FedgenError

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
        # One image beside a second, and beside a third.
        trials = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))[
            torch.tensor([[0, 1], [0, 2]])
        ]
        try:
            self.backbone = build_backbone(weights, resolution).requires_grad_(False).eval()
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
                f"({pretrained.first_sentence(error)}); name a ViT of timm or open_clip, or a vision "
                "backbone that transformers runs by itself, such as facebook/dinov2-small."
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
        if self.weights.architecture.flips:
            pixels = pixels.flip(1)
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
            tokens = states if states.ndim == 3 else states.flatten(2).transpose(1, 2)
            pooled = tokens[:, 0] if self._has_class_token else tokens.mean(1)
        return [pooled.flatten(1).float(), *(centre(_states(output)[k], self._patches) for k in self.layers)]


def _states(output: Any) -> Sequence[Tensor]:
    """What goes into the first layer, and what comes out of each. A hierarchical model's are its stages."""
    return output.get("reshaped_hidden_states") or output.get("hidden_states") or ()


def _resizing(side: int, wanted: int) -> Tensor:
    """wanted×side: antialiased bicubic resizing of one axis, as a matrix, which ONNX can express."""
    identity = torch.eye(side)[None, None]
    return functional.interpolate(identity, (wanted, side), mode="bicubic", antialias=True)[0, 0]
