"""Per-record gradients of a convolution's weight, in the cheapest of several ways.

A record's K views count as further positions.
"""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from fedgen.privacy.clipping.per_record import Piece, Whole, gram_norms, masked, per_row

# Strips are built for so many values at a time, so that they are still in the cache when they are used.
_VALUES_AT_ONCE = 2**18
# Writing a gradient out and reading it back takes as long as this many multiplications for each weight.
_WRITING = 12
# An image's few channels are too short a run to copy strips along.
_FEW_CHANNELS = 4


def is_plain(layer: nn.Conv2d) -> bool:
    return layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def weight_piece(layer: nn.Conv2d, inputs: Tensor, grads: Tensor, records: int) -> Piece:
    """`inputs` is (B·K)×C×H×W and `grads` (B·K)×O×h×w."""
    piece = _Convolution(layer, inputs, grads, records)
    pixels = inputs[0, 0].numel()
    by_gram = (len(inputs) // records * pixels) ** 2 * (layer.in_channels + layer.out_channels + 2 * pixels)
    return piece if by_gram < _WRITING * layer.weight.numel() else piece.written_out().measured()


@dataclass(frozen=True)
class _Convolution:
    layer: nn.Conv2d
    inputs: Tensor
    grads: Tensor
    records: int

    def squared_norms(self) -> Tensor:
        """Two patches' product is a sum of their pixels' products, so no patch needs to be built."""
        pixels = self._by_position(self.inputs)
        grads = self._by_position(self.grads)
        layer = self.layer
        views = len(self.inputs) // self.records
        sides = self.inputs.shape[2:]
        axes = zip(sides, layer.kernel_size, layer.stride, layer.padding, layer.dilation, strict=True)
        down, across = (_pair_sums(*axis).to(pixels) for axis in axes)
        products = (pixels @ pixels.mT).view(self.records, views, *sides, views, *sides)
        products = products.permute(0, 1, 4, 2, 5, 3, 6).reshape(-1, len(down), len(across))
        height, width = self.grads.shape[2:]
        patches = (down.T @ (products @ across)).reshape(-1, views, views, height, height, width, width)
        grams = patches.permute(0, 1, 3, 5, 2, 4, 6).reshape(self.records, grads.shape[1], -1)
        return gram_norms(grams, grads @ grads.mT)

    def weighted_sum(self, factors: Tensor) -> Tensor:
        layer = self.layer
        (grads, inputs) = masked(factors, self.grads, self.inputs)
        grads = grads * per_row(factors, grads)
        return conv2d_weight(inputs, layer.weight.shape, grads, layer.stride, layer.padding, layer.dilation)

    def whole(self) -> Tensor:
        return self.written_out().whole()

    def written_out(self) -> Whole:
        layer = self.layer
        if layer.kernel_size == layer.stride == (1, 1) and layer.padding == (0, 0):
            rows = self._by_position(self.grads).mT @ self._by_position(self.inputs)
            return Whole.of(rows[..., None, None])
        if self.inputs.is_cuda or layer.stride != (1, 1):
            return self._by_groups()
        return self._by_patches() if layer.in_channels <= _FEW_CHANNELS else self._by_strips()

    def _by_position(self, values: Tensor) -> Tensor:
        """B×P×channels."""
        return values.permute(0, 2, 3, 1).reshape(self.records, -1, values.shape[1])

    def _by_groups(self) -> Whole:
        """One convolution's gradient, with a group for each record and its views as the batch."""
        layer = self.layer
        records = self.records
        inputs, grads = (
            values.unflatten(0, (records, -1)).transpose(0, 1).flatten(1, 2)
            for values in (self.inputs, self.grads)
        )
        shape = (records * layer.out_channels, *layer.weight.shape[1:])
        rows = conv2d_weight(inputs, shape, grads, layer.stride, layer.padding, layer.dilation, records)
        return Whole.of(rows.unflatten(0, (records, -1)))

    def _by_patches(self) -> Whole:
        layer = self.layer
        (down, across) = map(int, self.layer.padding)
        padded = functional.pad(self.inputs, (across, across, down, down)).unflatten(0, (self.records, -1))
        record, view, channel, row, column = padded.stride()
        # B×channels×kernel×K×positions, for a stride of 1
        patches = padded.as_strided(
            (self.records, *layer.weight.shape[1:], padded.shape[1], *self.grads.shape[2:]),
            (record, channel, layer.dilation[0] * row, layer.dilation[1] * column, view, row, column),
        )
        rows = patches.reshape(self.records, layer.weight[0].numel(), -1) @ self._by_position(self.grads)
        return Whole.of(rows.mT.unflatten(2, layer.weight.shape[1:]))

    def _by_strips(self) -> Whole:
        """Only one row of each patch is copied. The kernel's other rows see the same strips further down."""
        layer = self.layer
        (down, across) = map(int, self.layer.padding)
        outputs, channels, tall, wide = layer.weight.shape
        # B×rows×K×columns×channels
        inputs, grads = (
            values.unflatten(0, (self.records, -1)).permute(0, 3, 1, 4, 2)
            for values in (self.inputs, self.grads)
        )
        (_, height, views, width, _) = inputs.shape
        (_, high, _, long, _) = grads.shape
        at_once = max(torch.get_num_threads(), _VALUES_AT_ONCE // (inputs[0].numel() * wide))
        padded = inputs.new_zeros(
            min(at_once, self.records), height + 2 * down, views, width + 2 * across, channels
        )
        strips = padded.as_strided(
            (*padded.shape[:3], long, wide, channels),
            (*padded.stride()[:3], channels, layer.dilation[1] * channels, 1),
        )
        rows = inputs.new_empty(tall, self.records, outputs, wide * channels)
        parts = zip(inputs.split(at_once), grads.split(at_once), rows.split(at_once, 1), strict=True)
        for pixels, slopes, found in parts:
            padded[: len(pixels), down : down + height, :, across : across + width] = pixels
            copied = strips[: len(pixels)].flatten(4).flatten(1, 3)
            flat = slopes.flatten(1, 3).mT
            for row in range(tall):
                first = row * layer.dilation[0] * views * long
                torch.bmm(flat, copied[:, first : first + high * views * long], out=found[row])
        return Whole(
            rows.flatten(2),
            lambda flat: flat.unflatten(-1, (outputs, wide, channels)).movedim(0, -1).movedim(-3, -1),
        )


@lru_cache(maxsize=64)
def _pair_sums(side: int, kernel: int, stride: int, padding: int, dilation: int) -> Tensor:
    """Along one axis: 1 where a pair of pixels meets the same weight in a pair of patches."""
    starts = torch.arange(-padding, side + padding - dilation * (kernel - 1), stride)
    meets = torch.arange(side)[:, None] == starts + dilation * torch.arange(kernel).view(-1, 1, 1)
    return torch.einsum("tip,tjq->ijpq", *[meets.float()] * 2).reshape(side**2, -1)
