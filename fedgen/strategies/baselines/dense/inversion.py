"""Images from the teachers alone, by DENSE's three losses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.classifier.networks import Ensemble
from fedgen.config.baselines import DenseSettings
from fedgen.config.settings import Job

_NOISE = 100
_LONGEST_SIDE = 32
_SHIFT = 2


def new_generator(job: Job, width: int) -> nn.Module:
    """Noise N×100 to images N×C×H×W in [0, 1]."""
    start = [math.ceil(min(side, _LONGEST_SIDE) / 4) for side in job.size]

    def double(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [nn.Upsample(scale_factor=2), convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]

    return nn.Sequential(
        nn.Linear(_NOISE, 2 * width * math.prod(start)),
        nn.Unflatten(1, (2 * width, *start)),
        nn.BatchNorm2d(2 * width),
        *double(2 * width, 2 * width),
        *double(2 * width, width),
        nn.Conv2d(width, job.channels, 3, padding=1),
        nn.Sigmoid(),
        nn.Identity() if job.size == (4 * start[0], 4 * start[1]) else nn.Upsample(job.size, mode="bilinear"),
    ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


@dataclass(frozen=True)
class Losses:
    """`statistics` is zero for teachers without BatchNorm, which privacy forbids. `taught` are logits."""

    taught: Tensor
    recognition: Tensor
    statistics: Tensor
    boundary: Tensor

    def total(self, settings: DenseSettings) -> Tensor:
        return (
            self.recognition
            + settings.statistics_weight * self.statistics
            + settings.boundary_weight * self.boundary
        )


def losses(teachers: Ensemble, student: nn.Module, images: Tensor, labels: Tensor) -> Losses:
    gaps = [images.new_zeros(())]

    def measure(layer: Any, inputs: tuple[Tensor]) -> None:
        mean = inputs[0].mean((0, 2, 3))
        variance = inputs[0].square().mean((0, 2, 3)) - mean.square()
        gaps.append((mean - layer.running_mean).norm() + (variance - layer.running_var).norm())

    layers = [layer for layer in teachers.modules() if isinstance(layer, nn.BatchNorm2d)]
    hooks = [layer.register_forward_pre_hook(measure) for layer in layers]
    taught = teachers(images)
    for hook in hooks:
        hook.remove()
    answered = student(images)
    disagree = taught.argmax(1) != answered.argmax(1)
    return Losses(
        taught=taught.detach(),
        recognition=functional.cross_entropy(taught, labels),
        statistics=torch.stack(gaps).sum() / len(teachers),
        boundary=-(divergence(taught, answered) * disagree).mean(),
    )


def divergence(taught: Tensor, answered: Tensor) -> Tensor:
    """KL(teachers ‖ student) for each row of logits."""
    return functional.kl_div(
        answered.log_softmax(1), taught.log_softmax(1), reduction="none", log_target=True
    ).sum(1)


def invert(
    teachers: Ensemble, student: nn.Module, job: Job, settings: DenseSettings, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Without end, the images of each of the generator's steps, and the teachers' logits for them.

    After so many `settings.steps` it gets new noise and labels.
    """
    generator = new_generator(job, settings.width).to(device)
    noise = torch.zeros(settings.batch_size, _NOISE, device=device, requires_grad=True)
    parameters = [*generator.parameters(), noise]
    optimizer = torch.optim.Adam(parameters, settings.learning_rate, betas=(0.5, 0.999), fused=True)
    while True:
        noise.detach().copy_(torch.randn(noise.shape))
        optimizer.state.pop(noise, None)
        labels = torch.randint(len(job.classes), (settings.batch_size,)).to(device)
        for _ in range(settings.steps):
            images = _moved(generator(noise))
            found = losses(teachers, student, images, labels)
            optimizer.zero_grad()
            found.total(settings).backward(inputs=parameters)
            # One crafted teacher must not spoil the generator for good.
            if all(one.grad is not None and one.grad.isfinite().all() for one in parameters):
                optimizer.step()
            yield images.detach(), found.taught.nan_to_num(0, 0, 0)


def _moved(images: Tensor) -> Tensor:
    """Shifted and flipped, so that the generator cannot rely on single pixels."""
    (down, across) = torch.randint(2 * _SHIFT + 1, (2,)).tolist()
    (height, width) = images.shape[2:]
    images = functional.pad(images, (_SHIFT,) * 4)[..., down : down + height, across : across + width]
    flipped = torch.rand(len(images), 1, 1, 1).to(images.device) < 0.5
    return images.flip(3).where(flipped, images).contiguous()
