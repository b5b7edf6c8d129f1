"""Synthetic samples, and the forms in which others can load them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast, get_args

import numpy as np
from numpy.typing import NDArray

from fedgen import files
from fedgen.api import out_files
from fedgen.data.images import ImageSet
from fedgen.data.readers.npz import write_arrays, write_npz
from fedgen.errors import FedgenError

Format = Literal["folder", "npz", "dpimagebench"]


def format_for(out: Path, asked: str | None) -> Format:
    """Refuse an output that could not be written. By default, the name's ending says which format it has."""
    is_arrays = out.suffix.lower() == ".npz"
    if asked not in (None, *get_args(Format)):
        raise FedgenError(f"There is no format {asked!r}; use {', '.join(get_args(Format))}.")
    if asked and is_arrays == (asked == "folder"):
        raise FedgenError(
            f"The format {asked} needs a name that {'lacks' if is_arrays else 'has'} the ending .npz."
        )
    out_files.require_free(out, "synthetic" if is_arrays else "folder")
    return cast(Format, asked) or ("npz" if is_arrays else "folder")


@dataclass(frozen=True, eq=False, repr=False)
class Samples:
    """`images` are uint8 N×H×W×C, and empty if the run has no pictures. Some strategies have no `latents`.

    `card` is their data card, in Markdown.
    """

    images: NDArray[np.uint8]
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    latents: NDArray[np.float16] | None
    card: str = ""

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Samples({len(self):,} in {len(self.classes):,} classes)"

    def save(self, out: str | os.PathLike[str], format: Format | None = None) -> None:
        """As `fedgen sample` does: a new folder of PNGs by class, an .npz file, or that of DPImageBench."""
        if not len(self.images):
            raise FedgenError("These samples have no pictures; save their latents with NumPy.")
        path = files.user_path(out)
        images = ImageSet(self.images, self.labels, self.classes)
        match format_for(path, format):
            case "folder":
                out_files.write_class_folders(path, images, {"README.md": self.card})
            case "npz":
                latents = {} if self.latents is None else {"latents": self.latents}
                write_npz(path, images, "synthetic", latents | {"card": self.card})
            case _:
                pixels = self.images.transpose(0, 3, 1, 2) / np.float32(255)
                write_arrays(path, {"x": np.ascontiguousarray(pixels), "y": self.labels}, "synthetic")
