"""The records that an audit plants, and what each mechanism's output says about them.

Each canary has a direction of its own, in which it is far longer than the clip norm. A score is the log of
the likelihood ratio that the canary was there, if the mechanism is what the plan says.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.privacy import sgd
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.plan import Training

CANARIES = 10_240
_LENGTH = 1000.0
_CLIP_NORM = 0.5
_WIDTH = 64
# Canaries in each part of a statistic, which has that many columns.
_PART = 32


def through_counts(name: str, planted: Tensor, ledger: Ledger) -> Tensor:
    """Each of the `planted` canaries is a class of its own."""
    classes = ledger.records(name, torch.zeros(len(planted), 0)).split_by(planted, CANARIES, 1.0)
    return _evidence(torch.tensor([one.count(1.0) for one in classes]), classes[0].noise_multiplier())


def through_moments(name: str, planted: Tensor, ledger: Ledger) -> Tensor:
    """Half of the entry's budget goes to sums, and half to second moments."""
    rows = _LENGTH * functional.one_hot(planted % _PART, _PART)
    parts = ledger.records(name, rows).split_by(planted // _PART, CANARIES // _PART, 1.0)
    sums = torch.cat([part.sum(_CLIP_NORM, 0.5) for part in parts]) / _CLIP_NORM
    squares = torch.cat([part.second_moment(_CLIP_NORM, 0.5).diag() for part in parts]) / _CLIP_NORM**2
    noise = parts[0].noise_multiplier(0.5)
    return _evidence(sums, noise) + _evidence(squares, noise)


class Probe(nn.Module):
    """A network in which canary i's gradient is one weight: of an embedding, a convolution or a linear layer.

    The last two are a pair, which splitting and dropout divide.
    """

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_WIDTH // 2, _WIDTH)
        self.convolution = nn.Conv2d(_WIDTH // 4, _WIDTH, 2, bias=False)
        self.linear = nn.Linear(_WIDTH, _WIDTH, bias=False)

    def forward(self, canaries: Tensor) -> Tensor:
        row, column = canaries // _WIDTH, canaries % _WIDTH
        pixels = functional.one_hot(column, _WIDTH).float()
        outputs = (
            self.embedding(row % (_WIDTH // 2)).gather(1, column[:, None]),
            self.convolution(pixels.view(len(pixels), -1, 2, 2)).flatten(1),
            self.linear(pixels),
        )
        return (
            _LENGTH * torch.cat(outputs, dim=1).gather(1, (row - _WIDTH // 2 + 1).clamp(min=0)[:, None])[:, 0]
        )


def through_training(
    planted: Tensor, ledger: Ledger, training: Training, views: int, on_step: Callable[[float], None]
) -> Tensor:
    """Every step's noised gradient is read, which is more than a release shows."""
    probe, scores = Probe(), torch.zeros(CANARIES, dtype=torch.float64)
    rate, size = torch.tensor(training.sample_rate), torch.ones(CANARIES)
    if split := training.split:
        size *= math.sqrt(1 - split.shared)
        size[: probe.embedding.weight.numel()] = math.sqrt(split.shared)

    def losses(batch: Tensor) -> Tensor:
        return probe(planted[batch].repeat_interleave(views)).view(-1, views).mean(1)

    steps = sgd.noised_gradients(
        probe, losses, len(planted), ledger, clip_norm=_CLIP_NORM, noised_count=0, views=views
    )
    for step, _ in enumerate(steps, 1):
        found = torch.cat([one.grad.flatten() for one in probe.parameters() if one.grad is not None])
        present = _evidence(found.double() / (_CLIP_NORM * size), training.noise_multiplier / size)
        scores += torch.logaddexp(present + rate.log(), (-rate).log1p())
        on_step(step / training.steps)
    return scores


def _evidence(found: Tensor, noise: float | Tensor) -> Tensor:
    """For a value that is 1 with the canary and 0 without, plus noise of this spread."""
    return (found - 0.5) / noise**2
