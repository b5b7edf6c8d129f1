"""Write the data of suites/people.yaml: 6,000 people, each with 1, 5 or 20 images of one class.

python experiments/people.py runs/data

A person is one of Fashion-MNIST's images, seen again with a small shift, another brightness and sensor noise.
So their images are far more alike than two people's, as a patient's are.
"""

import sys
from pathlib import Path

import numpy as np

from fedgen.config.data import DataSettings
from fedgen.data import sources

PEOPLE = 6000


def seen_again(images: np.ndarray, chance: np.random.Generator) -> np.ndarray:
    shifts = chance.integers(-1, 2, (len(images), 2))
    moved = np.stack([np.roll(image, shift, (0, 1)) for image, shift in zip(images, shifts, strict=True)])
    gains = chance.uniform(0.85, 1.15, (len(images), 1, 1, 1))
    return (moved * gains + chance.normal(0, 3, moved.shape)).clip(0, 255).astype(np.uint8)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance = np.random.default_rng(0)
    train, test = sources.inspect(DataSettings(source="fashion-mnist")).splits.values()
    scored = seen_again(test.images[:], chance)
    for each in (1, 5, 20):
        people = np.arange(PEOPLE).repeat(each)
        np.savez(
            folder / f"people-{each}.npz",
            train_images=seen_again(train.images[:PEOPLE][people], chance),
            train_labels=train.labels[people],
            train_person=people,
            test_images=scored,
            test_labels=test.labels,
            classes=np.array(train.classes),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
