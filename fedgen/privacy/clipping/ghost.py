"""Per-record gradients from one backward pass that computes no weight's gradient.

It keeps each layer's input and its output's gradient. From those come each record's norm and then the
clipped sum (the book-keeping of Bu, Wang, Zha and Karypis, arXiv 2210.00038).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fedgen.errors import PrivacyError
from fedgen.privacy.clipping.layers import RULES
from fedgen.privacy.clipping.per_record import Piece, Whole

# From a function that gives some records' losses, and the rows for each record, to
# a piece for each parameter that they reach.
Differentiate = Callable[[Callable[[], Tensor], int], dict[Tensor, Piece]]


@contextmanager
def ghost_pieces(layers: Sequence[nn.Module]) -> Iterator[Differentiate]:
    calls: list[tuple[int, GradientEdge]] = []
    pieces: dict[Tensor, Piece] = {}
    views = 1

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if output.requires_grad:
            # Changing a view in place would cut its edge out of the graph.
            output = output.clone() if output._is_view() else output
            output.register_hook(partial(take, layer, inputs[0].detach()))
            calls.append((len(inputs[0]), get_gradient_edge(output)))
        return output

    def take(layer: nn.Module, inputs: Tensor, grad: Tensor | None) -> None:
        """During the backward pass, while the gradient is still in the cache."""
        for name, make in (
            RULES[type(layer)](layer, inputs, grad, len(inputs) // views) if grad is not None else ()
        ):
            parameter = getattr(layer, name)
            if parameter is not None and parameter.requires_grad:
                # The uses of a tied weight add up before their norm is taken.
                earlier = pieces.get(parameter)
                pieces[parameter] = make() if earlier is None else Whole.of(earlier.whole() + make().whole())

    def differentiate(losses: Callable[[], Tensor], rows_each: int) -> dict[Tensor, Piece]:
        nonlocal pieces, views
        calls.clear()
        pieces = {}
        views = rows_each
        found = losses()
        if any(rows != views * len(found) for rows, _ in calls):
            raise PrivacyError(
                "Every trainable layer must see one row for each view of each record in the batch."
            )
        torch.autograd.grad(found.sum(), [edge for _, edge in calls], allow_unused=True)
        calls.clear()
        return pieces

    hooks = [layer.register_forward_hook(keep, prepend=True) for layer in layers]
    try:
        yield differentiate
    finally:
        for hook in hooks:
            hook.remove()
