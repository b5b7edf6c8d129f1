"""The records that an audit plants, and what each mechanism's output says about them.

Each canary has a direction of its own, in which it is far longer than the clip norm. A score is the log of
the likelihood ratio that the canary was there, if the mechanism is what the plan says.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.privacy import sgd, submodels
from fedgen.privacy.budget import Budget
from fedgen.privacy.clipping.gradients import trainable
from fedgen.privacy.plan import Training

CANARIES = 10_240
RECORDS_OF_A_PERSON = 4
LENGTH = 40_000.0
# Like real ones, it is well above 1, so that noise which ignored it would be too little.
_CLIP_NORM = 20.0
_WIDTH = 64
# Canaries in each part of a statistic, which has two columns for each.
_PART = 32


def through_counts(name: str, planted: Tensor, budget: Budget) -> Tensor:
    """Each of the `planted` canaries is a class of its own."""
    classes = budget.records(name, torch.zeros(len(planted), 0)).split_by(planted, CANARIES, 1.0)
    return evidence(torch.tensor([one.count(1.0) for one in classes]), classes[0].noise_multiplier())[None]


def through_moments(name: str, planted: Tensor, budget: Budget) -> Tensor:
    """Half of the entry's budget goes to sums, and half to second moments, on their diagonal and off it."""
    copies = 1 if budget.people is None else RECORDS_OF_A_PERSON
    # A person's records lie in different parts, and only the bound on their total holds them back.
    part = planted // _PART * copies + torch.arange(len(planted)) % copies
    rows = LENGTH * functional.one_hot(planted % _PART, _PART).repeat(1, 2)
    longer = _CLIP_NORM * copies
    parts = budget.records(name, rows).split_by(part, CANARIES // _PART * copies, 1.0)

    def joined(found: list[Tensor]) -> Tensor:
        return torch.stack(found).unflatten(0, (-1, copies)).sum(1).flatten() / math.sqrt(copies)

    sums = joined([one.sum(longer, 0.5, _CLIP_NORM).view(2, -1).sum(0) for one in parts]) / _CLIP_NORM
    moments = [one.second_moment(longer, 0.5, _CLIP_NORM**2) / _CLIP_NORM**2 for one in parts]
    diagonal = joined([one.diag().view(2, -1).sum(0) for one in moments])
    beside = joined([2 * one.diag(_PART) for one in moments])
    noise = parts[0].noise_multiplier(0.5)
    apart = [evidence(found, math.sqrt(2) * noise) for found in (diagonal, beside)]
    return torch.stack([evidence(sums / math.sqrt(2), noise), *apart])


class Probe(nn.Module):
    """A network in which canary i's gradient is its i-th weight. Each layer is clipped in another way.

    The last two are a pair, which splitting and dropout divide.
    """

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(32, _WIDTH)
        self.norm = nn.GroupNorm(1, 8 * _WIDTH)
        self.on_large_map = nn.Conv2d(_WIDTH // 4, 32, 2, bias=False)
        self.on_small_map = nn.Conv2d(_WIDTH // 4, 32, 2, bias=False)
        self.linear = nn.Linear(_WIDTH, 56, bias=False)
        self.norm.weight.requires_grad_(False)

    def forward(self, canaries: Tensor) -> Tensor:
        row = canaries // _WIDTH
        column = canaries % _WIDTH
        pixels = functional.one_hot(column, _WIDTH).float()
        patch = pixels.view(len(pixels), -1, 2, 2)
        own = pixels[:, None]
        # Each has a value for every row of its weights.
        outputs = (
            (self.embedding(row % 32)[:, None] * own).sum(2).expand(-1, 32),
            (self.norm(torch.zeros(len(pixels), 8 * _WIDTH)).unflatten(1, (8, -1)) * own).sum(2),
            self.on_large_map(functional.pad(patch, (0, 3, 0, 3)))[:, :, 0, 0],
            self.on_small_map(patch).flatten(1),
            self.linear(pixels),
        )
        return LENGTH * torch.cat(outputs, dim=1).gather(1, row[:, None])[:, 0]


def through_training(
    planted: Tensor,
    budget: Budget,
    training: Training,
    views: int,
    untrusted: bool,
    on_step: Callable[[float], None],
) -> Tensor:
    """Every step's noised gradient is read, which is more than a release shows."""
    probe = Probe()
    scores = torch.zeros(CANARIES, dtype=torch.float64)
    rate = torch.tensor(training.sample_rate)
    size = torch.ones(CANARIES)
    if split := training.split:
        apart = submodels.split_parameters(probe, split)
        shares = [
            torch.full((p.numel(),), 1 - split.shared if p in apart else split.shared)
            for p in trainable(probe)
        ]
        size = torch.cat(shares).sqrt()

    def losses(batch: Tensor) -> Tensor:
        return probe(planted[batch].repeat_interleave(views)).view(-1, views).mean(1)

    steps = sgd.noised_gradients(
        probe,
        losses,
        len(planted),
        budget,
        clip_norm=_CLIP_NORM,
        noised_count=0,
        views=views,
        untrusted=8 * _WIDTH if untrusted else None,
        name=training.name,
    )
    for step, _ in enumerate(steps, 1):
        found = torch.cat([one.grad.flatten() for one in probe.parameters() if one.grad is not None])
        present = evidence(found.double() / (_CLIP_NORM * size), training.noise_multiplier / size)
        scores += torch.logaddexp(present + rate.log(), (-rate).log1p())
        on_step(step / training.steps)
    return scores


def evidence(found: Tensor, noise: float | Tensor) -> Tensor:
    """For a value that is 1 with the canary and 0 without, plus noise of this spread."""
    return (found - 0.5) / noise**2
