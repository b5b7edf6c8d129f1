"""Denoising networks. Each maps (inputs N×I×H×W, noise level N in [0, 1], labels N) to N×C×H×W."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.config.settings import DenoiserSettings

TIMESTEPS = 1000
_PIXELS_IN_CACHE = 2**15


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


def in_parts(network: nn.Module, inputs: Tensor, level: Tensor, labels: Tensor) -> Tensor:
    """Sampling on a CPU takes so few rows at a time that the activations stay in the cache."""
    if torch.is_grad_enabled() or inputs.is_cuda:
        return network(inputs, level, labels)
    size = max(1, _PIXELS_IN_CACHE // inputs[0, 0].numel())
    return torch.cat(list(map(network, inputs.split(size), level.split(size), labels.split(size))))


def _start_at_zero(layer: nn.Conv2d) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


def make_network(settings: DenoiserSettings, inputs: int, outputs: int, classes: int) -> nn.Module:
    return {"conv": ConvNet, "unet": UNet}[settings.kind](inputs, outputs, settings.channels, classes)
