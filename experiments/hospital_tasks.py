"""Write the data of the hospital suites, and one site's share of each for the site that trains alone.

python experiments/hospital_tasks.py runs/data [brain-mri.zip]
"""

import sys
from pathlib import Path

import numpy as np

from fedgen.config.data import DataSettings
from fedgen.data import sources
from fedgen.data.images import ImageSet

T_SHIRT, SHIRT = 0, 6
COMMON, RARE = 950, 50
GROUP = 5


def write(path: Path, train: ImageSet, test: ImageSet, **more: np.ndarray) -> None:
    arrays = {"train_images": train.images, "train_labels": train.labels, "classes": np.array(train.classes)}
    np.savez(path, **arrays, test_images=test.images, test_labels=test.labels, **more)


def shirts(images: ImageSet, counts: tuple[int, int], sites: int) -> ImageSet:
    """So many of each class for each of the `sites`, one site's after another's."""
    both = [np.flatnonzero(images.labels == label) for label in (T_SHIRT, SHIRT)]
    chosen = np.hstack(
        [one[: sites * count].reshape(sites, -1) for one, count in zip(both, counts, strict=True)]
    )
    part = images.subset(chosen.ravel())
    return ImageSet(part.images, (part.labels == SHIRT).astype(np.int64), ("T-shirt", "Shirt"))


def main(folder: Path, brain: str | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance = np.random.default_rng(0)
    train, test = sources.inspect(DataSettings(source="fashion-mnist")).splits.values()

    rare, scored = shirts(train, (COMMON, RARE), 3), shirts(test, (1000, 1000), 1)
    write(folder / "shirts.npz", rare, scored)
    write(folder / "shirts-one-site.npz", rare.subset(np.arange(COMMON + RARE)), scored)
    # Training images that no site has, to choose settings on.
    write(
        folder / "shirts-validation.npz",
        rare,
        shirts(train.subset(np.arange(len(train))[::-1]), (1000, 1000), 1),
    )

    people = np.lexsort((chance.random(len(train)), train.labels)).argsort() // GROUP
    write(folder / "fashion-groups.npz", train, test, train_person=people)
    tenth = np.flatnonzero(people % 10 == 0)
    write(folder / "fashion-groups-one-site.npz", train.subset(tenth), test, train_person=people[tenth])

    if brain:
        train, test = sources.inspect(DataSettings(source=brain, size=(128, 128), channels=1)).splits.values()
        write(folder / "brain.npz", train, test)
        write(folder / "brain-one-site.npz", train.subset(chance.permutation(len(train))[::3]), test)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:3])
