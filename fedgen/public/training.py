"""Ordinary, resumable training on public data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedgen.privacy.checkpoint import (
    Checkpoint,
    Part,
    optimizer_state,
    prefixed,
    restore_optimizer,
    unprefixed,
)
from fedgen.progress import Progress, Step

_WARM_UP = 0.05

# The loss of a batch that it draws with this generator.
Loss = Callable[[torch.Generator], Tensor]


@dataclass(frozen=True)
class Fitter:
    checkpoint: Checkpoint
    seed: int
    progress: Progress

    def fit(self, name: str, model: nn.Module, loss: Loss, steps: int, learning_rate: float) -> None:
        """Each step has a seed of its own, so a training that was cut off goes on as it would have."""
        optimizer = torch.optim.Adam(model.requires_grad_(True).parameters(), betas=(0.9, 0.99), fused=True)
        start = 0
        if saved := self.checkpoint.get(name):
            model.load_state_dict(unprefixed("model.", saved))
            restore_optimizer(optimizer, saved)
            for weight, moments in optimizer.state.items():
                # The fused step takes them to lie in memory as their weight does.
                moments |= {k: torch.empty_like(weight).copy_(v) for k, v in moments.items() if k != "step"}
            start = int(saved["steps"])
        for step in range(start, steps):
            done = (step + 0.5) / steps
            optimizer.param_groups[0]["lr"] = learning_rate * min(
                done / _WARM_UP, math.cos(done * math.pi / 2) ** 2
            )
            optimizer.zero_grad()
            loss(torch.Generator().manual_seed(self.seed + step)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            self.checkpoint.offer(name, partial(_snapshot, step + 1, model, optimizer), now=step + 1 == steps)
            self.progress(Step(f"Training the {name}", step + 1, steps))
        model.requires_grad_(False).zero_grad()


def _snapshot(steps: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> Part:
    weights = prefixed("model.", model.state_dict())
    return {"steps": torch.tensor(steps)} | weights | optimizer_state(optimizer)
