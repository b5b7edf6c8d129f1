"""What a decoder is told of the picture to draw: the leading principal components of an image's features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

COMPONENTS = 64


class Components(nn.Module):
    """Of features of any length. They are half-way to white, and vary by about 1 over the public images."""

    centre: Tensor
    axes: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("axes", torch.zeros(features, COMPONENTS))

    def forward(self, features: Tensor) -> Tensor:
        return (functional.normalize(features) - self.centre) @ self.axes

    def fit(self, features: Tensor) -> None:
        """With fewer features than components, the others stay zero."""
        rows = functional.normalize(features).double()
        variances, directions = torch.linalg.eigh(rows.T.cov())
        spreads = variances.flip(0)[:COMPONENTS].clamp(min=1e-8).sqrt()
        scales = (spreads * spreads.mean()).sqrt()
        self.axes[:, : len(spreads)] = directions.flip(1)[:, :COMPONENTS] / scales
        self.centre.copy_(rows.mean(0))
