"""Images from the teachers alone, by DENSE's three losses."""

import math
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
    """`statistics` is zero for teachers without BatchNorm, which privacy forbids."""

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
) -> Tensor:
    """The best batch that a new generator and its noise reach in `settings.steps`."""
    generator = new_generator(job, settings.width).to(device)
    noise = torch.randn(settings.batch_size, _NOISE).to(device).requires_grad_()
    labels = torch.randint(len(job.classes), (settings.batch_size,)).to(device)
    parameters = [*generator.parameters(), noise]
    optimizer = torch.optim.Adam(parameters, settings.learning_rate, betas=(0.5, 0.999), fused=True)
    best, lowest = torch.zeros(settings.batch_size, job.channels, *job.size, device=device), math.inf
    for _ in range(settings.steps):
        images = generator(noise).contiguous()
        loss = losses(teachers, student, images, labels).total(settings)
        if loss.item() < lowest:
            best, lowest = images.detach(), loss.item()
        optimizer.zero_grad()
        loss.backward(inputs=parameters)
        optimizer.step()
    return best
