"""The picture score: a fresh CNN learns from some pictures alone, and is scored on real images."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen import metrics
from fedgen.classifier.networks import Centre
from fedgen.classifier.training import probabilities
from fedgen.codecs.base import as_input
from fedgen.data.images import ImageSet, resized, within
from fedgen.devices import seeded
from fedgen.privacy.checkpoint import Checkpoint
from fedgen.progress import Progress, silent
from fedgen.public.training import Fitter

SIDE = 32
_BATCH = 128
_EPOCHS = 10
_MOST_STEPS = 750
_FEWEST_STEPS = 30
_LEARNING_RATE = 0.01
_SHIFT = 2
_LABEL_SMOOTHING = 0.1


def picture_score(
    pictures: ImageSet,
    test: ImageSet,
    seed: int,
    device: torch.device,
    progress: Progress = silent,
    examples: int | None = None,
) -> dict[str, Any]:
    """The `metrics.score` at a side of at most 32 pixels. The `test` images choose nothing.

    The training is as long as for so many `examples`, by default the pictures' own number.
    """
    size = within(pictures.size, SIDE)
    images = resized(pictures.images, size)
    labels = torch.tensor(pictures.labels, device=device)
    with seeded(seed):
        network = _network(pictures.channels, len(pictures.classes)).to(device)

    def loss(chance: torch.Generator) -> Tensor:
        rows = torch.randint(len(labels), (_BATCH,), generator=chance)
        down, across = torch.randint(2 * _SHIFT + 1, (2,), generator=chance).tolist()
        padded = functional.pad(as_input(images[rows.numpy()], device), (_SHIFT,) * 4, mode="replicate")
        shifted = padded[:, :, down : down + size[0], across : across + size[1]]
        return functional.cross_entropy(network(shifted), labels[rows], label_smoothing=_LABEL_SMOOTHING)

    steps = min(_MOST_STEPS, max(_FEWEST_STEPS, math.ceil(_EPOCHS * (examples or len(labels)) / _BATCH)))
    filters = [weight for weight in network.parameters() if weight.ndim == 4]
    Fitter(Checkpoint(), seed, progress).fit(
        "picture score's CNN", network, loss, steps, _LEARNING_RATE, filters
    )
    return metrics.score(test, probabilities(network, resized(test.images, size), device, silent))


def _network(channels: int, classes: int) -> nn.Module:
    def layers(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    network = nn.Sequential(
        Centre(),
        *layers(channels, 32, 4, 2),
        *layers(32, 64, 3, 2),
        *layers(64, 64, 3, 1),
        *layers(64, 128, 3, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(128, classes),
    )
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
