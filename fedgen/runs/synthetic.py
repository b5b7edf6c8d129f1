"""A run's synthetic.npz: the filtered samples, as pictures and as latents."""

from pathlib import Path

import numpy as np
import torch

from fedgen.codecs.base import Codec
from fedgen.data.npz import read_npz, write_npz
from fedgen.errors import FedgenError
from fedgen.strategies.base import Latents, Synthesis


def write_synthetic(path: Path, synthesis: Synthesis, codec: Codec | None) -> None:
    """The first `latents` are those of the `images`. There may be more, so they have `latent_labels`."""
    beside = {}
    if (latents := synthesis.latents) and codec:
        beside = {
            "latents": latents.values.numpy(),
            "latent_labels": latents.labels,
            "codec": codec.fingerprint,
        }
    write_npz(path, synthesis.images, beside=beside)


def read_synthetic(path: Path, codec: Codec | None) -> Synthesis:
    images = read_npz(path)
    with np.load(path) as stored:
        if codec is None or "latents" not in stored:
            return Synthesis(images)
        if stored["codec"] != codec.fingerprint:
            raise FedgenError(f"{path} holds the latents of another codec; delete it, and it is drawn again.")
        return Synthesis(
            images, latents=Latents(torch.from_numpy(stored["latents"]), stored["latent_labels"])
        )
