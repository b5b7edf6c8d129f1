"""The README's picture: a panel for each run, with samples drawn at random from its `synthetic.npz`.

python experiments/picture.py docs/samples.png RUN [RUN ...]
"""

import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedgen.data.images import fit, to_picture

ROWS, SIDE, GAP = 4, 32, 8


def panel(run: Path) -> NDArray[np.uint8]:
    """A column for each class."""
    with np.load(run / "synthetic.npz") as stored:
        images, labels = stored["images"], stored["labels"]
    chance = np.random.default_rng(0)
    columns = []
    for label in np.unique(labels):
        chosen = images[chance.choice(np.flatnonzero(labels == label), ROWS, replace=False)]
        columns.append(np.vstack([fit(to_picture(image), (SIDE, SIDE), 3) for image in chosen]))
    return np.hstack(columns)


if __name__ == "__main__":
    gap = np.full((ROWS * SIDE, GAP, 3), 255, np.uint8)
    parts = [part for run in sys.argv[2:] for part in (gap, panel(Path(run)))]
    Image.fromarray(np.hstack(parts[1:])).save(sys.argv[1], optimize=True)
