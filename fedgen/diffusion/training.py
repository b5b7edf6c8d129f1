"""Training a denoising network by DP-SGD."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fedgen.config.settings import DenoiserSettings
from fedgen.privacy import sgd
from fedgen.privacy.checkpoint import Checkpoint, Part, prefixed, unprefixed
from fedgen.privacy.gradients import Losses
from fedgen.privacy.ledger import Ledger

# Below nearly every record's gradient norm, so that clipping normalises and needs no tuning.
_CLIP_NORM = 1e-3
_WARM_UP = 0.05
# With fewer records in a batch than this many noise multipliers, steps shrink in proportion.
_CLEAR_SIGNAL = 30.0


def train_denoiser(
    network: nn.Module,
    losses: Losses,
    records: int,
    noised_count: float,
    settings: DenoiserSettings,
    ledger: Ledger,
    checkpoint: Checkpoint,
    on_step: Callable[[float], None],
) -> None:
    """Leave in `network` the last weights or, with `settings.ema`, their moving average."""
    noise = ledger.plan.training.noise_multiplier if ledger.plan.training else 0.0
    batch = settings.sample_rate * noised_count
    peak = settings.learning_rate * min(1.0, batch / (_CLEAR_SIGNAL * noise) if noise else 1.0)
    parameters: list[Tensor] = list(network.parameters())
    optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.99), eps=1e-12)
    averages = [parameter.detach().clone() for parameter in parameters]

    start = _restore(saved, parameters, averages, optimizer) if (saved := checkpoint.get("training")) else 0

    network.train()
    for step in sgd.noised_gradients(
        network, losses, records, ledger, clip_norm=_CLIP_NORM, noised_count=noised_count, start=start
    ):
        done = (step + 0.5) / settings.steps
        optimizer.param_groups[0]["lr"] = peak * min(done / _WARM_UP, math.cos(done * math.pi / 2))
        optimizer.step()
        # The average forgets faster at first, or a short run would keep its initial weights.
        decay = min(settings.ema, (1 + step) / (10 + step))
        for average, parameter in zip(averages, parameters, strict=True):
            average.lerp_(parameter.detach(), 1 - decay)
        checkpoint.offer("training", partial(_snapshot, step + 1, parameters, averages, optimizer))
        on_step((step + 1) / settings.steps)

    for average, parameter in zip(averages, parameters, strict=True):
        parameter.detach().copy_(average)
    network.zero_grad()
    network.eval()


def _snapshot(
    steps: int, parameters: list[Tensor], averages: list[Tensor], optimizer: torch.optim.Adam
) -> Part:
    part = {"steps": torch.tensor(steps)}
    for index, (parameter, average) in enumerate(zip(parameters, averages, strict=True)):
        part |= {f"weight.{index}": parameter, f"average.{index}": average}
        part |= prefixed(f"adam.{index}.", optimizer.state[parameter])
    return part


def _restore(
    part: Part, parameters: list[Tensor], averages: list[Tensor], optimizer: torch.optim.Adam
) -> int:
    for index, (parameter, average) in enumerate(zip(parameters, averages, strict=True)):
        parameter.detach().copy_(part[f"weight.{index}"])
        average.copy_(part[f"average.{index}"])
    state = {index: unprefixed(f"adam.{index}.", part) for index in range(len(parameters))}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(part["steps"])
