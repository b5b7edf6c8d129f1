"""A run's synthetic.npz: the filtered samples, as pictures and as latents."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from fedgen import files
from fedgen.classifier.choice import reads_latents
from fedgen.codecs.base import Codec
from fedgen.contact_sheet import contact_sheet
from fedgen.data.readers.npz import read_npz, write_npz
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress
from fedgen.runs.folder import RunFolder
from fedgen.strategies.base import Latents, Synthesis
from fedgen.strategies.gallery import write_gallery


def samples_of(
    run: RunFolder, synthesise: Callable[[], Synthesis], codec: Codec | None, progress: Progress
) -> Synthesis:
    """The stored samples, or else new ones, which are then stored."""
    if run.synthetic.exists():
        synthesis = read_synthetic(run.synthetic, codec)
        if _is_capped(run, synthesis) and not (run.classifier.exists() or reads_latents(run.settings, codec)):
            synthesis = synthesise()
    else:
        synthesis = synthesise()
        run.update(drawn=synthesis.drawn or len(synthesis.labels))
        if synthesis.gallery:
            write_gallery(run.gallery, synthesis.gallery)
        write_synthetic(run.synthetic, synthesis, codec)
    if not run.settings.has_pictures:
        progress(
            Notice(
                f"With codec.pictures=0 there are no pictures and no Fourier Magnitude Filtering, "
                f"and {run.synthetic.name} holds only latents."
            )
        )
        return synthesis
    if _is_capped(run, synthesis):
        progress(
            Notice(
                f"{run.synthetic.name} has the pictures of {len(synthesis.images):,} of its "
                f"{len(synthesis.labels):,} samples, as sampling.pictures caps them. "
                "The classifier is trained on all of them."
            )
        )
    if not run.picture.exists():
        with files.atomic(run.picture) as file:
            contact_sheet(synthesis.images).save(file, "PNG")
    return synthesis


def _is_capped(run: RunFolder, synthesis: Synthesis) -> bool:
    """Whether some pictures were not stored. A decoder draws no others."""
    return len(synthesis.images) < len(synthesis.labels) and not run.settings.has_decoder


def write_synthetic(path: Path, synthesis: Synthesis, codec: Codec | None) -> None:
    """The first `latents` are those of the `images`. There may be more, so they have `latent_labels`."""
    beside = {}
    if (latents := synthesis.latents) and codec:
        beside = {
            "latents": latents.values.numpy(),
            "latent_labels": latents.labels,
            "codec": codec.fingerprint,
        } | ({} if latents.sites is None else {"latent_sites": latents.sites})
    write_npz(path, synthesis.images, beside=beside)


def read_synthetic(path: Path, codec: Codec | None) -> Synthesis:
    images = read_npz(path)
    with np.load(path) as stored:
        if codec is None or "latents" not in stored:
            return Synthesis(images)
        if stored["codec"] != codec.fingerprint:
            raise FedgenError(f"{path} holds the latents of another codec; delete it, and it is drawn again.")
        values = torch.from_numpy(stored["latents"])
        sites = stored.get("latent_sites")
        return Synthesis(images, latents=Latents(values, stored["latent_labels"], sites=sites))
