"""Model splitting and dropout: each record trains a secret part of the hidden channels.

Layers come in pairs. A channel that a record does not have gets no gradient in the first layer, and is zero
at the input of the second. So whatever lies between them, the record's gradient is exactly zero in the
first's rows and the second's columns for that channel, and two records without a common channel touch
disjoint parts of these weights. All other parameters are shared.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from fedgen.errors import PrivacyError
from fedgen.privacy.clipping.gradients import Losses
from fedgen.privacy.plan import Split
from fedgen.privacy.randomness import SecretStream

Layer = nn.Conv2d | nn.Linear


def pairs(model: nn.Module, split: Split) -> list[tuple[Layer, Layer]]:
    """The two convolutions of each of diffusers' blocks or else, from the end, successive layers.

    Fixed submodels take only the last of those. Each would learn a code of its own in the layers between
    two pairs, and the whole network would mix those codes up.
    """
    owners = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def fits(layer: nn.Module) -> bool:
        plain = type(layer) in (nn.Conv2d, nn.Linear) and getattr(layer, "groups", 1) == 1
        return plain and all(owners[one] == 1 and one.requires_grad for one in layer.parameters())

    layers: list = [getattr(b, n) for b in model.modules() for n in ("conv1", "conv2") if hasattr(b, "conv2")]
    chain = [layer for layer in model.modules() if isinstance(layer, Layer)]
    layers = layers or (chain if split.dropout else chain[-2:])
    found = zip(layers[-2::-2], layers[::-2], strict=False)
    return [(a, b) for a, b in found if fits(a) and fits(b) and b.weight.shape[1] % len(a.weight) == 0]


def split_parameters(model: nn.Module, split: Split) -> set[Tensor]:
    return {one for first, second in pairs(model, split) for one in (*first.parameters(), second.weight)}


def draw_masks(split: Split, widths: list[int], records: int, stream: SecretStream) -> list[Tensor]:
    """For each pair, the channels (records×width) that each record has."""
    if split.dropout:
        return [stream.uniform(records, width) < 0.5 for width in widths]
    chosen = (stream.uniform(records, 1) * split.parts).long()
    return [torch.arange(width) % split.parts == chosen for width in widths]


@contextmanager
def in_submodels(model: nn.Module, losses: Losses, split: Split, stream: SecretStream) -> Iterator[Losses]:
    """The same losses, each through a submodel that is drawn anew. All views of a record share theirs."""
    if not (found := pairs(model, split)):
        raise PrivacyError("The network has no hidden layer to split; leave out submodels and dropout.")
    masks: list[Tensor] = []

    def fitted(index: int, layer: nn.Module, values: Tensor) -> Tensor:
        mask = masks[index].to(values.device)
        axis = 1 if isinstance(layer, nn.Conv2d) else values.ndim - 1
        mask = mask.repeat_interleave(len(values) // len(mask), 0)
        mask = mask.repeat_interleave(values.shape[axis] // mask.shape[1], 1)
        return mask.view(*mask.shape, *[1] * (values.ndim - 2)).movedim(1, axis)

    def stop_gradient(index: int, layer: nn.Module, _: object, output: Tensor) -> Tensor:
        return torch.where(fitted(index, layer, output), output, output.detach())

    def drop(index: int, layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return torch.where(fitted(index, layer, inputs[0]), inputs[0] * split.parts, 0)

    def drawn(batch: Tensor) -> Tensor:
        masks[:] = draw_masks(split, [len(first.weight) for first, _ in found], len(batch), stream)
        return losses(batch)

    with ExitStack() as hooks:
        for index, (first, second) in enumerate(found):
            hooks.enter_context(first.register_forward_hook(partial(stop_gradient, index)))
            hooks.enter_context(second.register_forward_pre_hook(partial(drop, index)))
        yield drawn
