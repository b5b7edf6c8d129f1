"""The sum over a batch of each record's clipped gradient."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedgen.errors import PrivacyError
from fedgen.privacy import mechanism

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
    from opacus.validators import ModuleValidator

    for name, layer in model.named_modules():
        # Opacus looks only at layers with trainable parameters, but the others mix records just as well.
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(layer, "track_running_stats", False):
            raise PrivacyError(f"Layer '{name}' uses statistics of the batch; use GroupNorm in its place.")
    if errors := ModuleValidator.validate(model, strict=False):
        raise PrivacyError(f"The model cannot be trained privately: {errors[0]}")
    if any(parameter.dtype not in (torch.float32, torch.float64) for parameter in trainable(model)):
        raise PrivacyError("Private training needs parameters in float32 or better.")


@contextmanager
def clipped_sums(model: nn.Module, losses: Losses, clip_norm: float) -> Iterator[GradientSum]:
    """Give a function from a batch to its sums, one for each trainable parameter."""
    from opacus import GradSampleModule  # takes seconds to import, which only training should pay

    refuse_unsafe(model)
    parameters = trainable(model)
    hooked = GradSampleModule(model, loss_reduction="sum")
    # Opacus silently gets a convolution's gradients wrong when its input has the channels last in
    # memory, as it does after diffusers' attention.
    guards = [
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    ]

    def part_sum(part: Tensor) -> list[Tensor]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            losses(part).sum().backward()
        per_record = [parameter.grad_sample for parameter in parameters]  # type: ignore[attr-defined]
        if any(not isinstance(block, Tensor) or len(block) != len(part) for block in per_record):
            raise PrivacyError("Every trainable layer must see one row for each record in the batch.")
        hooked.zero_grad(set_to_none=True)
        return [block.sum(0) for block in mechanism.clip(per_record, clip_norm)]

    try:
        size = max(1, min(_RECORDS_AT_ONCE, _VALUES_AT_ONCE // sum(p.numel() for p in parameters)))
        yield _in_parts(part_sum, parameters, size)
    finally:
        hooked.to_standard_module()
        for guard in guards:
            guard.remove()


@contextmanager
def plain_sums(model: nn.Module, losses: Losses) -> Iterator[GradientSum]:
    """The same without clipping, for when privacy is off."""
    parameters = trainable(model)
    yield _in_parts(
        lambda part: list(torch.autograd.grad(losses(part).sum(), parameters)), parameters, _RECORDS_AT_ONCE
    )


def _in_parts(part_sum: GradientSum, parameters: Sequence[Tensor], size: int) -> GradientSum:
    def batch_sum(batch: Tensor) -> list[Tensor]:
        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for start in range(0, len(batch), size):
            for total, block in zip(totals, part_sum(batch[start : start + size]), strict=True):
                total += block
        return totals

    return batch_sum
