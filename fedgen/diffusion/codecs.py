"""Images to latents and back. A codec needs no data, and treats each image on its own."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgen.config.settings import Job
from fedgen.diffusion.frequencies import dct_matrix

_PIXELS_AT_ONCE = 2**22


def opponent_colours(channels: int) -> Tensor:
    """Brightness, red against blue, and green against both: orthonormal, and hardly correlated in photos."""
    rows = [[1.0, 1, 1], [1, 0, -1], [-1, 2, -1]] if channels == 3 else [[1.0]]
    return torch.nn.functional.normalize(torch.tensor(rows))


def mix_channels(matrix: Tensor, planes: Tensor) -> Tensor:
    """Apply a C×C `matrix` to each pixel of N×C×H×W."""
    return (matrix @ planes.flatten(2)).view(planes.shape)


@dataclass(frozen=True, eq=False)
class Codec:
    """A linear map on pixels in [−1, 1], with one matrix (latent × image) for each axis."""

    colours: Tensor
    rows: Tensor
    columns: Tensor

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one latent: channels, height, width."""
        return len(self.colours), len(self.rows), len(self.columns)

    @property
    def _pixels(self) -> int:
        return self.rows.shape[1] * self.columns.shape[1]

    @property
    def _gain(self) -> float:
        """Keeps a flat image's value when the grid shrinks."""
        return math.sqrt(len(self.rows) * len(self.columns) / self._pixels)

    def encode(self, images: NDArray[np.uint8]) -> Tensor:
        """uint8 N×H×W×C to float32 N×C×h×w."""
        latents = torch.empty(len(images), *self.shape)
        size = max(1, _PIXELS_AT_ONCE // self._pixels)
        for start in range(0, len(images), size):
            pixels = torch.from_numpy(images[start : start + size].astype(np.float32)) / 127.5 - 1
            planes = (pixels @ self.colours.T).permute(0, 3, 1, 2)
            latents[start : start + size] = self.rows @ planes @ self.columns.T * self._gain
        return latents

    def decode(self, latents: Tensor) -> NDArray[np.uint8]:
        """float32 N×C×h×w to uint8 N×H×W×C."""
        parts = []
        for part in latents.cpu().split(max(1, _PIXELS_AT_ONCE // self._pixels)):
            planes = self.rows.T @ part @ self.columns / self._gain
            pixels = planes.permute(0, 2, 3, 1) @ self.colours
            parts.append(((pixels.nan_to_num() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8))
        return torch.cat(parts).numpy()


def make_codec(job: Job) -> Codec:
    """`pixels` changes nothing. `dct` keeps the frequencies that fit a grid of at most `codec.size`."""
    if job.codec.kind == "pixels":
        return Codec(torch.eye(job.channels), torch.eye(job.size[0]), torch.eye(job.size[1]))
    shrink = min(1.0, job.codec.size / max(job.size))
    rows, columns = (low_pass(side, max(4, round(side * shrink))) for side in job.size)
    return Codec(opponent_colours(job.channels), rows, columns)


def low_pass(side: int, kept: int) -> Tensor:
    """kept×side: resamples one axis by its lowest frequencies."""
    return torch.eye(side) if kept == side else dct_matrix(kept)[:side].T @ dct_matrix(side)[:kept]
