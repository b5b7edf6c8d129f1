"""Make a fifth of a data set's training images public, and take their labels away.

python experiments/public_split.py runs/data/blood-cells.zip runs/data/blood --without 2

blood-public.npz gets the fifth, and blood-private.npz the rest with the test images. blood-lacking.npz is the
public fifth without so many classes, which are drawn at random.
"""

from pathlib import Path

import numpy as np
import typer

from fedgen.config.data import DataSettings
from fedgen.data import sources

PUBLIC = 0.2


def main(source: str, prefix: Path, without: int = 0) -> None:
    splits = sources.inspect(DataSettings(source=source)).splits
    train = splits["train"]
    test = splits["test"]
    random = np.random.default_rng(0)
    public, private = np.split(random.permutation(len(train)), [round(PUBLIC * len(train))])
    prefix.parent.mkdir(parents=True, exist_ok=True)
    np.savez(f"{prefix}-public.npz", images=train.images[public])
    np.savez(
        f"{prefix}-private.npz",
        train_images=train.images[private],
        train_labels=train.labels[private],
        test_images=test.images[:],
        test_labels=test.labels,
        classes=train.classes,
    )
    if without:
        lacking = random.choice(len(train.classes), without, replace=False)
        kept = public[~np.isin(train.labels[public], lacking)]
        np.savez(f"{prefix}-lacking.npz", images=train.images[kept])
        print("Lacking:", ", ".join(train.classes[label] for label in lacking))


if __name__ == "__main__":
    typer.run(main)
