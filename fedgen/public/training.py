"""Ordinary, resumable training on public data."""

import math
from collections.abc import Callable, Collection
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
from fedgen.public.muon import Muon

_WARM_UP = 0.05

# The loss of a batch that it draws with this generator.
Loss = Callable[[torch.Generator], Tensor]
# By their prefix in a checkpoint.
Optimizers = dict[str, torch.optim.Optimizer]


@dataclass(frozen=True)
class Fitter:
    checkpoint: Checkpoint
    seed: int
    progress: Progress

    def fit(
        self,
        name: str,
        model: nn.Module,
        loss: Loss,
        steps: int,
        learning_rate: float,
        hidden: Collection[Tensor] = (),
    ) -> None:
        """Muon trains the `hidden` matrices, and Adam the rest.

        Each step has a seed of its own, so a training that was cut off goes on as it would have.
        """
        rest = [weight for weight in model.requires_grad_(True).parameters() if weight not in set(hidden)]
        optimizers: Optimizers = {"": torch.optim.Adam(rest, betas=(0.9, 0.99), fused=True)}
        if hidden:
            optimizers["muon."] = Muon(hidden)
        start = 0
        if saved := self.checkpoint.get(name):
            model.load_state_dict(unprefixed("model.", saved))
            for prefix, optimizer in optimizers.items():
                _restore(optimizer, unprefixed(prefix, saved))
            start = int(saved["steps"])
        for step in range(start, steps):
            done = (step + 0.5) / steps
            rate = learning_rate * min(done / _WARM_UP, math.cos(done * math.pi / 2) ** 2)
            model.zero_grad()
            loss(torch.Generator().manual_seed(self.seed + step)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimizer in optimizers.values():
                optimizer.param_groups[0]["lr"] = rate
                optimizer.step()
            self.checkpoint.offer(
                name, partial(_snapshot, step + 1, model, optimizers), now=step + 1 == steps
            )
            self.progress(Step(f"Training the {name}", step + 1, steps))
        model.requires_grad_(False).zero_grad()


def _snapshot(steps: int, model: nn.Module, optimizers: Optimizers) -> Part:
    snapshot = {"steps": torch.tensor(steps)} | prefixed("model.", model.state_dict())
    for prefix, optimizer in optimizers.items():
        snapshot |= prefixed(prefix, optimizer_state(optimizer))
    return snapshot


def _restore(optimizer: torch.optim.Optimizer, saved: Part) -> None:
    restore_optimizer(optimizer, saved)
    for weight, moments in optimizer.state.items():
        # The fused step takes them to lie in memory as their weight does.
        moments |= {k: torch.empty_like(weight).copy_(v) for k, v in moments.items() if k != "step"}
