"""Classifier networks. Each maps float images N×C×H×W in [0, 1] to logits N×classes."""

import math

from torch import Tensor, nn

_WORKING_SIDE = 32


class Centre(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return (images - 0.5) * 4


def cnn(size: tuple[int, int], channels: int, classes: int) -> nn.Module:
    """Three convolutions. It has no BatchNorm, whose statistics of synthetic images do not fit real ones."""
    shrink = [math.ceil(side / _WORKING_SIDE) for side in size]
    height, width = (math.ceil(side / factor / 4) for side, factor in zip(size, shrink, strict=True))
    return nn.Sequential(
        nn.AvgPool2d((shrink[0], shrink[1]), ceil_mode=True) if max(shrink) > 1 else nn.Identity(),
        Centre(),
        nn.Conv2d(channels, 32, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * height * width, 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )
