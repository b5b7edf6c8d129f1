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

# Brightness, red against blue, and green against both: orthonormal, and nearly uncorrelated in photos.
_OPPONENT_COLOURS = torch.nn.functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [-1, 2, -1]]))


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
    rows, columns = (_low_pass(side, max(4, round(side * shrink))) for side in job.size)
    return Codec(_OPPONENT_COLOURS if job.channels == 3 else torch.eye(1), rows, columns)


def _low_pass(side: int, kept: int) -> Tensor:
    return torch.eye(side) if kept == side else dct_matrix(kept).T @ dct_matrix(side)[:kept]
