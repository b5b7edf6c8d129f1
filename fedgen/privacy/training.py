"""Training a network by the plan's DP-SGD. All here is post-processing of the noised gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedgen.privacy import sgd
from fedgen.privacy.budget import Budget
from fedgen.privacy.checkpoint import Checkpoint, Part, optimizer_state, restore_optimizer
from fedgen.privacy.clipping.gradients import Losses, trainable
from fedgen.privacy.plan import Training

_WARM_UP = 0.05
# With fewer records in a batch than this many noise multipliers, steps shrink in proportion.
_CLEAR_SIGNAL = 30.0


@dataclass(frozen=True)
class Optimiser:
    """Adam, or else plain SGD, on a rate that rises and then falls over the whole job.

    The default `clip_norm` is below nearly every record's gradient norm, so that clipping normalises and
    needs no tuning. `span` is the part of the job that this round is.
    """

    learning_rate: float
    ema: float = 0.0
    clip_norm: float = 1e-3
    adam: bool = True
    span: tuple[float, float] = (0.0, 1.0)


def train(
    network: nn.Module,
    losses: Losses,
    records: int | Tensor,
    noised_count: float,
    settings: Optimiser,
    budget: Budget,
    checkpoint: Checkpoint,
    on_step: Callable[[float], None],
    views: int = 1,
    untrusted: int | None = None,
    name: str | None = None,
) -> None:
    """Leave in `network` the last weights or, with `settings.ema`, their moving average.

    The network sees so many `views` of each record, and a record's loss covers them all. `untrusted` and
    `name` are as for `sgd.noised_gradients`.
    """
    planned = budget.plan.trainings[name] if name else budget.plan.training or Training("", 1, 1)
    part = "training" if planned is budget.plan.training else f"training {name}"
    noise = planned.noise_multiplier
    batch = planned.sample_rate * noised_count
    peak = settings.learning_rate * min(1.0, max(0.0, batch) / (_CLEAR_SIGNAL * noise) if noise else 1.0)
    parameters: list[Tensor] = list(trainable(network))
    optimizer = (
        torch.optim.Adam(parameters, betas=(0.9, 0.99), eps=1e-12)
        if settings.adam
        else torch.optim.SGD(parameters)
    )
    averages = [parameter.detach().clone() for parameter in parameters]
    if saved := checkpoint.get(part):
        _restore(saved, parameters, averages, optimizer)

    network.train()
    first, last = settings.span
    for place in sgd.noised_gradients(
        network,
        losses,
        records,
        budget,
        clip_norm=settings.clip_norm,
        noised_count=noised_count,
        views=views,
        untrusted=untrusted,
        start=saved,
        name=name,
    ):
        step = int(place["steps"]) - 1
        done = first + (last - first) * (step + 0.5) / planned.steps
        optimizer.param_groups[0]["lr"] = peak * min(done / _WARM_UP, math.cos(done * math.pi / 2))
        optimizer.step()
        # The average forgets faster at first, or a short run would keep its initial weights.
        decay = min(settings.ema, (1 + step) / (10 + step))
        for average, parameter in zip(averages, parameters, strict=True):
            average.lerp_(parameter.detach(), 1 - decay)
        snapshot = partial(_snapshot, place, parameters, averages, optimizer)
        checkpoint.offer(part, snapshot, now=step + 1 == planned.steps)
        on_step((step + 1) / planned.steps)

    for average, parameter in zip(averages, parameters, strict=True):
        parameter.detach().copy_(average)
    network.zero_grad()
    network.eval()


def _snapshot(
    place: sgd.Place, parameters: list[Tensor], averages: list[Tensor], optimizer: torch.optim.Optimizer
) -> Part:
    part = place | optimizer_state(optimizer)
    for index, (parameter, average) in enumerate(zip(parameters, averages, strict=True)):
        part |= {f"weight.{index}": parameter, f"average.{index}": average}
    return part


def _restore(
    part: Part, parameters: list[Tensor], averages: list[Tensor], optimizer: torch.optim.Optimizer
) -> None:
    for index, (parameter, average) in enumerate(zip(parameters, averages, strict=True)):
        parameter.detach().copy_(part[f"weight.{index}"])
        average.copy_(part[f"average.{index}"])
    restore_optimizer(optimizer, part)
