"""The sum over a batch of each record's clipped gradient."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedgen.errors import PrivacyError
from fedgen.privacy import mechanism
from fedgen.privacy.by_opacus import by_opacus
from fedgen.privacy.layers import has_rule
from fedgen.privacy.one_pass import one_pass

# Gives the losses (B) of the records with these indices (B). Each may depend on its own record alone.
Losses = Callable[[Tensor], Tensor]
GradientSum = Callable[[Tensor], list[Tensor]]

# Per-record gradients and activations are held for so many values at a time, whatever the size of the batch.
_VALUES_AT_ONCE = 2**26
_ROWS_AT_ONCE = 64


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def refuse_unsafe(model: nn.Module) -> None:
    """Refuse layers through which one record reaches another's gradient, or a stored statistic."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(layer, "track_running_stats", False):
            raise PrivacyError(f"Layer '{name}' uses statistics of the batch; use GroupNorm in its place.")
    if any(parameter.dtype not in (torch.float32, torch.float64) for parameter in trainable(model)):
        raise PrivacyError("Private training needs parameters in float32 or better.")


@contextmanager
def clipped_sums(model: nn.Module, losses: Losses, clip_norm: float, views: int = 1) -> Iterator[GradientSum]:
    """Give a function from a batch to its sums, one for each trainable parameter.

    With several `views`, the model sees that many rows for each record, one record's after another.
    """
    refuse_unsafe(model)
    parameters = trainable(model)
    layers = [one for one in model.modules() if any(p.requires_grad for p in one.parameters(recurse=False))]
    source = one_pass(layers, views) if all(map(has_rule, layers)) else by_opacus(model, views)
    size, weights = 1, sum(parameter.numel() for parameter in parameters)
    with source as differentiate, _counting_outputs(layers) as outputs, _full_precision():

        def part_sum(part: Tensor) -> list[Tensor]:
            nonlocal size
            outputs.clear()
            pieces = differentiate(lambda: losses(part))
            # The first part has one record, and shows how many fit. That follows from shapes alone.
            fitting = _VALUES_AT_ONCE // (weights + sum(outputs) // len(part))
            size = max(1, min(fitting, _ROWS_AT_ONCE // views))
            squares = torch.stack([piece.squared_norms().double() for piece in pieces.values()])
            factors = mechanism.clip_factors(squares.sum(0).sqrt(), clip_norm)
            return [
                pieces[p].weighted_sum(factors) if p in pieces else torch.zeros_like(p) for p in parameters
            ]

        yield _in_parts(part_sum, parameters, lambda: size)


@contextmanager
def _full_precision() -> Iterator[None]:
    """A GPU would by default sum with ten bits of precision, and so could pass the norm that was measured."""
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
    before = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = False
        yield
    finally:
        for backend, allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = allowed


@contextmanager
def _counting_outputs(layers: Sequence[nn.Module]) -> Iterator[list[int]]:
    counts: list[int] = []

    def count(_: nn.Module, inputs: object, output: object) -> None:
        counts.append(output.numel() if isinstance(output, Tensor) else 0)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(count))
        yield counts


@contextmanager
def plain_sums(model: nn.Module, losses: Losses) -> Iterator[GradientSum]:
    """The same without clipping, for when privacy is off."""
    parameters = trainable(model)

    def part_sum(part: Tensor) -> list[Tensor]:
        return list(torch.autograd.grad(losses(part).sum(), parameters, materialize_grads=True))

    yield _in_parts(part_sum, parameters, lambda: 2 * _ROWS_AT_ONCE)


def _in_parts(part_sum: GradientSum, parameters: Sequence[Tensor], size: Callable[[], int]) -> GradientSum:
    def batch_sum(batch: Tensor) -> list[Tensor]:
        totals = [torch.zeros_like(parameter) for parameter in parameters]
        while len(batch):
            # Parts of equal size, so that the last is not tiny.
            part, batch = batch.tensor_split([math.ceil(len(batch) / math.ceil(len(batch) / size()))])
            for total, block in zip(totals, part_sum(part), strict=True):
                total += block
        return totals

    return batch_sum
