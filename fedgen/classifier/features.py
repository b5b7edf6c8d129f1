"""The default classifier's first layer, which learns nothing: an image's envelopes and a thumbnail."""

import math

import torch
from torch import Tensor, nn

from fedgen.codecs.envelopes import CELLS, Envelopes
from fedgen.codecs.planes import low_pass, mix_channels, opponent_colours

# The thumbnail's pixels along each side of a cell.
_DETAIL = 2
_ENVELOPE_WEIGHT = 1.5


class Features(nn.Module):
    """Images (N×C×H×W in [−2, 2]) to N×`size`."""

    colours: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(self, size: tuple[int, int], channels: int) -> None:
        super().__init__()
        self.envelopes = Envelopes((channels, *size))
        self.size = (self.envelopes.bands + channels * _DETAIL**2) * CELLS**2
        self.register_buffer("colours", opponent_colours(channels), persistent=False)
        for name, side in zip(("rows", "columns"), size, strict=True):
            kept = _DETAIL * CELLS
            self.register_buffer(name, low_pass(side, kept) * math.sqrt(kept / side), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        planes = mix_channels(self.colours, images)
        envelopes = self.envelopes(planes / 2)
        thumbnail = self.rows @ planes @ self.columns.T
        return torch.cat([_ENVELOPE_WEIGHT * envelopes.flatten(1), thumbnail.flatten(1)], dim=1)
