"""Per-record gradients for a model with a layer that `layers` has no rule for."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from fedgen.errors import PrivacyError
from fedgen.privacy.clipping.ghost import Differentiate
from fedgen.privacy.clipping.per_record import Piece, Whole


@contextmanager
def opacus_pieces(model: nn.Module) -> Iterator[Differentiate]:
    from opacus import GradSampleModule  # takes seconds to import
    from opacus.validators import ModuleValidator

    if errors := ModuleValidator.validate(model, strict=False):
        raise PrivacyError(f"The model cannot be trained privately: {errors[0]}")
    hooked = GradSampleModule(model, loss_reduction="sum")
    # Opacus silently gets a convolution's gradients wrong when its input has the channels last in
    # memory, as it does after diffusers' attention.
    guards = [
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    ]

    def differentiate(losses: Callable[[], Tensor], views: int) -> dict[Tensor, Piece]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            found = losses()
            found.sum().backward()
        pieces: dict[Tensor, Piece] = {}
        for parameter in model.parameters():
            if (rows := getattr(parameter, "grad_sample", None)) is None:
                continue
            if not isinstance(rows, Tensor) or len(rows) != views * len(found):
                raise PrivacyError(
                    "Every trainable layer must see one row for each view of each record in the batch."
                )
            pieces[parameter] = Whole.of(rows if views == 1 else rows.unflatten(0, (-1, views)).sum(1))
        hooked.zero_grad(set_to_none=True)
        return pieces

    try:
        yield differentiate
    finally:
        hooked.to_standard_module()
        for guard in guards:
            guard.remove()
