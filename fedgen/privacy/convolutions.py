"""Per-record gradients of a convolution's weight. A record's K views count as further positions."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from fedgen.privacy.pieces import Piece, Whole, gram_norms, masked, per_row, prefers_gram

# Patches are built for so many values at a time, so that they are still in the cache when they are used.
_VALUES_AT_ONCE = 2**18


def is_plain(layer: nn.Conv2d) -> bool:
    return layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def weight_piece(layer: nn.Conv2d, inputs: Tensor, grads: Tensor, records: int) -> Piece:
    """`inputs` is (B·K)×C×H×W and `grads` (B·K)×O×h×w."""
    piece = _Convolution(layer, inputs, grads, records)
    positions = grads.numel() // (records * layer.out_channels)
    return piece if prefers_gram(positions, layer.weight.numel()) else piece.written_out()


@dataclass(frozen=True)
class _Convolution:
    layer: nn.Conv2d
    inputs: Tensor
    grads: Tensor
    records: int

    def squared_norms(self) -> Tensor:
        grams = torch.cat([patches @ patches.mT for patches in map(self._flat, self._patches())])
        grads = self._grads()
        return gram_norms(grams, grads @ grads.mT)

    def weighted_sum(self, factors: Tensor) -> Tensor:
        layer, grads = self.layer, masked(self.grads, factors) * per_row(factors, self.grads)
        inputs = masked(self.inputs, factors)
        return conv2d_weight(inputs, layer.weight.shape, grads, layer.stride, layer.padding, layer.dilation)

    def whole(self) -> Tensor:
        return self.written_out().whole()

    def written_out(self) -> Whole:
        outputs, channels, height, width = self.layer.weight.shape
        rows = self.grads.new_empty(self.records, outputs, height * width * channels)
        grads, done = self._grads().mT, 0
        for patches in map(self._flat, self._patches()):
            part = slice(done, done := done + len(patches))
            torch.bmm(grads[part], patches, out=rows[part])
        return Whole(
            rows.flatten(1),
            lambda flat: flat.unflatten(-1, (outputs, height, width, channels)).movedim(-1, -3),
        )

    def _grads(self) -> Tensor:
        """B×P×O."""
        return self.grads.permute(0, 2, 3, 1).reshape(self.records, -1, self.layer.out_channels)

    def _patches(self) -> tuple[Tensor, ...]:
        """Views, each of some records: b×K×h×w×kernel height×kernel width×C."""
        layer = self.layer
        down, across = map(int, layer.padding)
        padded = functional.pad(
            self.inputs.permute(0, 2, 3, 1), (0, 0, across, across, down, down)
        ).contiguous()
        views, (_, height, width, channels) = len(padded) // self.records, padded.shape
        row, image = width * channels, height * width * channels
        patches = padded.as_strided(
            (self.records, views, *self.grads.shape[2:], *layer.kernel_size, channels),
            (
                *(views * image, image, layer.stride[0] * row, layer.stride[1] * channels),
                *(layer.dilation[0] * row, layer.dilation[1] * channels, 1),
            ),
        )
        at_once = _VALUES_AT_ONCE // patches[0].numel() * (64 if patches.is_cuda else 1)
        return patches.split(max(at_once, torch.get_num_threads()))

    @staticmethod
    def _flat(patches: Tensor) -> Tensor:
        """b×P×d. The copy runs along the rows of the image where there are too few channels to run along."""
        if patches.shape[-1] >= 8:
            return patches.flatten(4).flatten(1, 3)
        return patches.permute(0, 4, 5, 6, 1, 2, 3).flatten(4).flatten(1, 3).mT
