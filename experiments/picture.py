"""The docs' pictures: a panel for each run or data source, with images drawn at random from it.

python experiments/picture.py docs/samples.png RUN [RUN ...]
python experiments/picture.py docs/decoded.png runs/data/blood-private.npz RUN [RUN ...]
"""

from pathlib import Path

import numpy as np
import typer
from numpy.typing import NDArray
from PIL import Image

from fedgen.config.data import DataSettings
from fedgen.data import sources
from fedgen.data.images import fit, to_picture
from fedgen.data.readers.npz import read_npz

GAP = 8


def panel(path: Path, rows: int, side: int) -> NDArray[np.uint8]:
    """A column for each class."""
    is_run = path.is_dir()
    data = (
        read_npz(path / "synthetic.npz")
        if is_run
        else sources.read_for_training(DataSettings(source=str(path)))
    )
    chance = np.random.default_rng(0)
    columns = []
    for label in np.unique(data.labels):
        chosen = data.images[chance.choice(np.flatnonzero(data.labels == label), rows, replace=False)]
        columns.append(np.vstack([fit(to_picture(image), (side, side), 3) for image in chosen]))
    return np.hstack(columns)


def main(out: Path, paths: list[Path], rows: int = 4, side: int = 32) -> None:
    gap = np.full((rows * side, GAP, 3), 255, np.uint8)
    parts = [part for path in paths for part in (gap, panel(path, rows, side))]
    Image.fromarray(np.hstack(parts[1:])).save(out, optimize=True)


if __name__ == "__main__":
    typer.run(main)
