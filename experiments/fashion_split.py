"""Divide Fashion-MNIST's training images into a public and a private part.

python experiments/fashion_split.py runs/data

fashion-public.npz gets the last 10,000, none of which is in the demo. fashion-private.npz gets the other
50,000, and the test images.
"""

import sys
from pathlib import Path

import numpy as np

from fedgen.config.data import DataSettings
from fedgen.data import sources

PUBLIC = 10_000


def main(folder: Path) -> None:
    train, test = sources.inspect(DataSettings(source="fashion-mnist")).splits.values()
    folder.mkdir(parents=True, exist_ok=True)
    images, labels, classes = train.images, train.labels, train.classes
    np.savez(folder / "fashion-public.npz", images=images[-PUBLIC:], labels=labels[-PUBLIC:], classes=classes)
    np.savez(
        folder / "fashion-private.npz",
        train_images=images[:-PUBLIC],
        train_labels=labels[:-PUBLIC],
        test_images=test.images,
        test_labels=test.labels,
        classes=classes,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
