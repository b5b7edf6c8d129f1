"""The sum over a batch of each record's clipped gradient."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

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

# Per-record gradients are built for so many values at a time, whatever the size of the batch.
_VALUES_AT_ONCE = 2**26
_RECORDS_AT_ONCE = 64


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
    with source as differentiate:

        def part_sum(part: Tensor) -> list[Tensor]:
            pieces = differentiate(lambda: losses(part))
            squares = torch.stack([piece.squared_norms().double() for piece in pieces.values()])
            factors = mechanism.clip_factors(squares.sum(0).sqrt(), clip_norm)
            return [
                pieces[p].weighted_sum(factors) if p in pieces else torch.zeros_like(p) for p in parameters
            ]

        rows = min(_RECORDS_AT_ONCE, _VALUES_AT_ONCE // sum(p.numel() for p in parameters))
        yield _in_parts(part_sum, parameters, max(1, rows // views))


@contextmanager
def plain_sums(model: nn.Module, losses: Losses) -> Iterator[GradientSum]:
    """The same without clipping, for when privacy is off."""
    parameters = trainable(model)
    yield _in_parts(
        lambda part: list(torch.autograd.grad(losses(part).sum(), parameters)),
        parameters,
        2 * _RECORDS_AT_ONCE,
    )


def _in_parts(part_sum: GradientSum, parameters: Sequence[Tensor], size: int) -> GradientSum:
    def batch_sum(batch: Tensor) -> list[Tensor]:
        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for part in batch.tensor_split(math.ceil(len(batch) / size)) if len(batch) else ():
            for total, block in zip(totals, part_sum(part), strict=True):
                total += block
        return totals

    return batch_sum
