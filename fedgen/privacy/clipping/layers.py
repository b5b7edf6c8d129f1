"""From a layer's input and its output's gradient to its parameters' gradients, record by record.

Both tensors have K rows for each of the B records, one record's after another. diffusers' attention is
made of these layers, and needs no rule of its own.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.privacy.clipping import convolutions
from fedgen.privacy.clipping.per_record import Outer, Piece, Whole, prefers_gram

# Each parameter's name, and how to get its piece if it is trained.
Pieces = Iterator[tuple[str, Callable[[], Piece]]]


def _linear(layer: nn.Linear, inputs: Tensor, grads: Tensor, records: int) -> Pieces:
    outer = Outer(
        inputs.reshape(records, -1, layer.in_features), grads.reshape(records, -1, layer.out_features)
    )
    by_gram = prefers_gram(outer.inputs.shape[1], layer.weight.numel())
    yield "weight", lambda: outer if by_gram else Whole.of(outer.whole())
    yield "bias", lambda: Whole.of(outer.grads.sum(1) if outer.grads.shape[1] > 1 else outer.grads[:, 0])


def _convolution(layer: nn.Conv2d, inputs: Tensor, grads: Tensor, records: int) -> Pieces:
    yield "weight", lambda: convolutions.weight_piece(layer, inputs, grads, records)
    yield "bias", lambda: _by_channel(grads, records)


def _group_norm(layer: nn.GroupNorm, inputs: Tensor, grads: Tensor, records: int) -> Pieces:
    def normalised() -> Tensor:
        return torch.group_norm(inputs, layer.num_groups, eps=layer.eps)

    yield "weight", lambda: _by_channel(normalised().mul_(grads), records)
    yield "bias", lambda: _by_channel(grads, records)


def _layer_norm(layer: nn.LayerNorm, inputs: Tensor, grads: Tensor, records: int) -> Pieces:
    shape = layer.normalized_shape

    def summed(values: Tensor) -> Piece:
        return Whole.of(values.reshape(records, -1, *shape).sum(1))

    yield "weight", lambda: summed(functional.layer_norm(inputs, shape, eps=layer.eps) * grads)
    yield "bias", lambda: summed(grads)


def _embedding(layer: nn.Embedding, inputs: Tensor, grads: Tensor, records: int) -> Pieces:
    chosen = functional.one_hot(inputs.reshape(records, -1).long(), layer.num_embeddings).to(grads.dtype)
    if layer.padding_idx is not None:
        chosen[:, :, layer.padding_idx] = 0
    outer = Outer(grads.reshape(records, -1, layer.embedding_dim), chosen)
    yield (
        "weight",
        lambda: outer if prefers_gram(chosen.shape[1], layer.weight.numel()) else Whole.of(outer.whole()),
    )


def _by_channel(values: Tensor, records: int) -> Piece:
    sums = values.sum(tuple(range(2, values.ndim))) if values.ndim > 2 else values
    return Whole.of(sums if len(sums) == records else sums.unflatten(0, (records, -1)).sum(1))


# By exact type, as a subclass may compute something else.
RULES: dict[type, Callable[[Any, Tensor, Tensor, int], Pieces]] = {
    nn.Linear: _linear,
    nn.Conv2d: _convolution,
    nn.GroupNorm: _group_norm,
    nn.LayerNorm: _layer_norm,
    nn.Embedding: _embedding,
}


def has_rule(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d) and not convolutions.is_plain(layer):
        return False
    if isinstance(layer, nn.Embedding) and (layer.scale_grad_by_freq or layer.max_norm is not None):
        return False
    own = {name for name, _ in layer.named_parameters(recurse=False)}
    return type(layer) in RULES and own <= {"weight", "bias"}
