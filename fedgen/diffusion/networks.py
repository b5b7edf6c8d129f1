"""Denoising networks. Each maps inputs, noise levels (N, in [0, 1]) and labels (N) to N latents."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.diffusion import own

TIMESTEPS = 1000
# The hidden layers of an `Mlp`. Under DP-SGD every further weight brings its noise along.
_NARROW = (64,)
_WIDE = (256, 256)


class Mlp(nn.Module):
    """Linear layers alone, so each record's gradient norm costs next to nothing."""

    def __init__(self, values: int, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.first = nn.Linear(values + 1, widths[0])
        self.label = nn.Embedding(classes, widths[0])
        self.middle = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.last = nn.Linear(widths[-1], values)
        nn.init.zeros_(self.label.weight)
        _start_at_zero(self.last)

    def forward(self, inputs: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        joined = torch.cat([inputs.flatten(1), 4 * level[:, None] - 2], dim=1)
        features = functional.silu(self.first(joined) + self.label(labels))
        for layer in self.middle:
            features = features + functional.silu(layer(features))
        return self.last(features).view(inputs.shape)


class ConvNet(nn.Module):
    """A few full-resolution convolutions: small enough for DP-SGD to train in a few hundred steps."""

    def __init__(self, inputs: int, outputs: int, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(inputs + 1, widths[0], 3, padding=1)
        self.label = nn.Embedding(classes, widths[0])
        self.middle = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in pairwise(widths))
        self.last = nn.Conv2d(widths[-1], outputs, 3, padding=1)
        nn.init.zeros_(self.label.weight)
        _start_at_zero(self.last)
        # CPUs convolve fastest with the channels last in memory.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, inputs: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        plane = (2 * level - 1).view(-1, 1, 1, 1).expand(-1, 1, *inputs.shape[2:])
        features = self.first(torch.cat([inputs, plane], dim=1)) + self.label(labels)[:, :, None, None]
        features = functional.silu(features)
        for layer in self.middle:
            update = functional.silu(layer(features))
            features = features + update if update.shape == features.shape else update
        return self.last(features)


class UNet(nn.Module):
    """diffusers' `UNet2DModel`, with a level for each width and attention in the middle."""

    def __init__(self, inputs: int, outputs: int, widths: tuple[int, ...], classes: int) -> None:
        from diffusers import UNet2DModel  # takes seconds to import

        super().__init__()
        self.stride = 2 ** (len(widths) - 1)
        self.unet = UNet2DModel(
            in_channels=inputs,
            out_channels=outputs,
            block_out_channels=widths,
            down_block_types=("DownBlock2D",) * len(widths),
            up_block_types=("UpBlock2D",) * len(widths),
            layers_per_block=2,
            norm_num_groups=8,
            num_class_embeds=classes,
        )
        _start_at_zero(self.unet.conv_out)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, inputs: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        return through_unet(self.unet, self.stride, inputs, level * TIMESTEPS, labels)


def through_unet(
    unet: nn.Module, stride: int, inputs: Tensor, timesteps: Tensor, labels: Tensor | None
) -> Tensor:
    """Apply a `UNet2DModel` that shrinks by `stride` to inputs of any size."""
    height, width = inputs.shape[2:]
    # The deepest level keeps two pixels a side: on one, GroupNorm would fail for a batch of one
    # record, and so reveal a batch's size.
    down, across = (max(-side % stride, 2 * stride - side) for side in (height, width))
    padded = functional.pad(inputs, (0, across, 0, down))
    return unet(padded, timesteps, class_labels=labels).sample[:, :, :height, :width]


def _start_at_zero(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


def make_network(
    kind: str, widths: tuple[int, ...], shape: tuple[int, ...], classes: int, wide: bool
) -> nn.Module:
    """An untrained network for latents of this `shape`. An `mlp` takes no `widths`, but can be `wide`."""
    if kind == "mlp":
        return Mlp(math.prod(shape), _WIDE if wide else _NARROW, classes)
    if kind in ("conv", "unet"):
        return (UNet if kind == "unet" else ConvNet)(shape[0], shape[0], widths, classes)
    return own.build(kind, shape, classes)
