"""The sum over a batch of each record's clipped gradient."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedgen.errors import PrivacyError
from fedgen.privacy import mechanism
from fedgen.privacy.by_opacus import by_opacus
from fedgen.privacy.layers import has_rule
from fedgen.privacy.one_pass import one_pass
from fedgen.privacy.pieces import Piece, Whole

# Gives the losses (B) of the records with these indices (B). Each may depend on its own record alone.
Losses = Callable[[Tensor], Tensor]
GradientSum = Callable[[Tensor], list[Tensor]]

# Per-record gradients and activations are held for so many values at a time, whatever the size of the batch.
_VALUES_AT_ONCE = 2**26
_ROWS_AT_ONCE = 128
# On a CPU, the largest activation of a part should fit the cache.
_VALUES_IN_CACHE = 2**21
_SMALL = 512


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def trained_layers(model: nn.Module) -> list[nn.Module]:
    return [one for one in model.modules() if any(p.requires_grad for p in one.parameters(recurse=False))]


def refuse_unsafe(model: nn.Module) -> None:
    """Refuse layers through which one record reaches another's gradient, or a stored statistic."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(layer, "track_running_stats", False):
            raise PrivacyError(f"Layer '{name}' uses statistics of the batch; use GroupNorm in its place.")
    if any(parameter.dtype not in (torch.float32, torch.float64) for parameter in trainable(model)):
        raise PrivacyError("Private training needs parameters in float32 or better.")


@contextmanager
def clipped_sums(
    model: nn.Module,
    losses: Losses,
    clip_norm: float,
    views: int = 1,
    apart: Collection[Tensor] = frozenset(),
    shared: float = 1.0,
) -> Iterator[GradientSum]:
    """Give a function from a batch to its sums, one for each trainable parameter.

    With several `views`, the model sees that many rows for each record, one record's after another. The set
    `apart` is clipped by itself, and the other parameters keep the part `shared` of `clip_norm`².
    """
    refuse_unsafe(model)
    parameters = trainable(model)
    layers = trained_layers(model)
    source = one_pass(layers, views) if all(map(has_rule, layers)) else by_opacus(model, views)
    size = 1
    with source as differentiate, _counting_outputs(layers) as outputs, _full_precision():

        def part_sum(part: Tensor) -> list[Tensor]:
            nonlocal size
            outputs.clear()
            pieces = differentiate(lambda: losses(part))
            # The first part has one record, and shows how many fit. That follows from shapes alone.
            written = sum(piece.slabs.numel() for piece in pieces.values() if isinstance(piece, Whole))
            fitting = _VALUES_AT_ONCE * len(part) // max(1, written + sum(outputs))
            if not parameters[0].is_cuda:
                fitting = min(
                    fitting, _ROWS_AT_ONCE // views, _VALUES_IN_CACHE * len(part) // max(1, *outputs)
                )
            size = max(1, fitting)
            sums = _clipped({p: one for p, one in pieces.items() if p not in apart}, clip_norm * shared**0.5)
            sums |= _clipped(
                {p: one for p, one in pieces.items() if p in apart}, clip_norm * (1 - shared) ** 0.5
            )
            return [sums[p] if p in sums else torch.zeros_like(p) for p in parameters]

        yield _in_parts(part_sum, parameters, lambda: size)


def _clipped(pieces: dict[Tensor, Piece], clip_norm: float) -> dict[Tensor, Tensor]:
    if not pieces:
        return {}
    # Biases and the like are so many and so small that handling each by itself would take longer.
    small = {p: one for p, one in pieces.items() if isinstance(one, Whole) and p.numel() <= _SMALL}
    large = {parameter: piece for parameter, piece in pieces.items() if parameter not in small}
    rows = [piece.whole().reshape(-1, p.numel()) for p, piece in small.items()]
    joined = [Whole.of(torch.cat(rows, dim=1))] if small else []
    squares = torch.stack([piece.squared_norms().double() for piece in (*large.values(), *joined)])
    factors = mechanism.clip_factors(squares.sum(0).sqrt(), clip_norm)
    blocks = joined[0].weighted_sum(factors).split([p.numel() for p in small]) if small else ()
    sums = {parameter: block.view(parameter.shape) for parameter, block in zip(small, blocks, strict=True)}
    return sums | {parameter: piece.weighted_sum(factors) for parameter, piece in large.items()}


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
def plain_sums(model: nn.Module, losses: Losses, views: int = 1) -> Iterator[GradientSum]:
    """The same without clipping, for when privacy is off."""
    parameters = trainable(model)

    def part_sum(part: Tensor) -> list[Tensor]:
        return list(torch.autograd.grad(losses(part).sum(), parameters, materialize_grads=True))

    yield _in_parts(part_sum, parameters, lambda: max(1, _ROWS_AT_ONCE // views))


def _in_parts(part_sum: GradientSum, parameters: Sequence[Tensor], size: Callable[[], int]) -> GradientSum:
    def batch_sum(batch: Tensor) -> list[Tensor]:
        totals: list[Tensor] = []
        while len(batch):
            # Parts of equal size, so that the last is not tiny.
            part, batch = batch.tensor_split([math.ceil(len(batch) / math.ceil(len(batch) / size()))])
            blocks = part_sum(part)
            totals = [a + b for a, b in zip(totals, blocks, strict=True)] if totals else blocks
        return totals or [torch.zeros_like(parameter) for parameter in parameters]

    return batch_sum
