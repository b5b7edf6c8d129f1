"""The sum over a batch of each record's clipped gradient."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedgen.errors import PrivacyError
from fedgen.privacy import mechanism
from fedgen.privacy.clipping import microbatches
from fedgen.privacy.clipping.ghost import ghost_pieces
from fedgen.privacy.clipping.layers import has_rule
from fedgen.privacy.clipping.opacus_hooks import opacus_pieces
from fedgen.privacy.clipping.per_record import Piece, Whole

# Gives the losses (B) of the records with these indices (B). Each may depend on its own record alone.
# Where a person's n records are clipped as one, the indices are B×n.
Losses = Callable[[Tensor], Tensor]
GradientSum = Callable[[Tensor], list[Tensor]]
Divide = Callable[[Tensor], Iterator[microbatches.Part]]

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
        if getattr(layer, "max_norm", None) is not None:
            raise PrivacyError(f"Layer '{name}' rescales the rows that a batch uses; leave out its max_norm.")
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
    divide: Divide | None = None,
) -> Iterator[GradientSum]:
    """Give a function from a batch to its sums, one for each trainable parameter.

    With several `views`, the model sees that many rows for each record, one record's after another. The set
    `apart` is clipped by itself, and the other parameters keep the part `shared` of `clip_norm`².
    Unless there is another way to `divide` it, a batch is taken in even parts.
    """
    refuse_unsafe(model)
    parameters = trainable(model)
    layers = trained_layers(model)
    source = ghost_pieces(layers) if all(map(has_rule, layers)) else opacus_pieces(model)
    rows = 1
    with source as differentiate, _counting_outputs(layers) as outputs, _full_precision():

        def part_sum(part: Tensor, counted: Tensor) -> list[Tensor]:
            nonlocal rows
            outputs.clear()
            pieces = differentiate(lambda: losses(part), views * part[0].numel())
            seen = views * part.numel()
            # The first part has one record, and shows how many fit.
            held = sum(outputs) + sum(one.slabs.numel() for one in pieces.values() if isinstance(one, Whole))
            rows = microbatches.fitting_rows(held / seen, max(0, *outputs) / seen, not parameters[0].is_cuda)
            sums: dict[Tensor, Tensor] = {}
            for is_apart, share in ((False, shared), (True, 1 - shared)):
                group = {weight: piece for weight, piece in pieces.items() if (weight in apart) == is_apart}
                sums |= _clipped(group, clip_norm * math.sqrt(share), counted)
            return [sums[p] if p in sums else torch.zeros_like(p) for p in parameters]

        yield _summed(
            part_sum, parameters, divide or (lambda b: microbatches.even_parts(b, lambda: rows, views))
        )


def _clipped(pieces: dict[Tensor, Piece], clip_norm: float, counted: Tensor) -> dict[Tensor, Tensor]:
    if not pieces:
        return {}
    # Biases and the like are so many and so small that handling each by itself would take longer.
    small = {p: one for p, one in pieces.items() if isinstance(one, Whole) and p.numel() <= _SMALL}
    large = {parameter: piece for parameter, piece in pieces.items() if parameter not in small}
    rows = [piece.whole().reshape(-1, p.numel()) for p, piece in small.items()]
    joined = [Whole.of(torch.cat(rows, dim=1))] if small else []
    squares = torch.stack([piece.squared_norms().double() for piece in (*large.values(), *joined)])
    factors = mechanism.clip_factors(squares.sum(0).sqrt(), clip_norm)
    factors = (factors * counted.to(factors)).to(next(iter(pieces)).dtype)
    blocks = joined[0].weighted_sum(factors).split([p.numel() for p in small]) if small else ()
    sums = {parameter: block.view(parameter.shape) for parameter, block in zip(small, blocks, strict=True)}
    return sums | {parameter: piece.weighted_sum(factors) for parameter, piece in large.items()}


@contextmanager
def _full_precision() -> Iterator[None]:
    """A sum in TF32 or bfloat16, which a GPU or the caller may choose, could pass the measured norm."""
    root: Any = torch.backends
    cudnn = root.cudnn
    mkldnn = root.mkldnn
    leaves = root.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    with ExitStack() as restore:
        # Parents go first: a setting that only follows its parent would stop doing so if it were restored.
        for backend in (root, cudnn, *leaves):
            if backend.fp32_precision != "ieee":
                restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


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

    def part_sum(part: Tensor, _: Tensor) -> list[Tensor]:
        return list(torch.autograd.grad(losses(part).sum(), parameters, materialize_grads=True))

    yield _summed(
        part_sum,
        parameters,
        lambda batch: microbatches.even_parts(batch, lambda: microbatches.ROWS_AT_ONCE, views),
    )


def _summed(
    part_sum: Callable[[Tensor, Tensor], list[Tensor]],
    parameters: Sequence[Tensor],
    divide: Divide,
) -> GradientSum:
    def batch_sum(batch: Tensor) -> list[Tensor]:
        totals: list[Tensor] = []
        for part, counted in divide(batch):
            blocks = part_sum(part, counted)
            totals = [a + b for a, b in zip(totals, blocks, strict=True)] if totals else blocks
        return totals or [torch.zeros_like(parameter) for parameter in parameters]

    return batch_sum
