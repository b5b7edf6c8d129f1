"""From the data settings to training and test images that share one class list, size and channel count."""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedgen.config.data import DataSettings
from fedgen.data import idx, npz
from fedgen.data.classes import relabel
from fedgen.data.convert import convert
from fedgen.data.facts import Facts, settle
from fedgen.data.images import ImageSet
from fedgen.data.named import NAMED, read_named
from fedgen.data.partition import hold_out
from fedgen.data.splits import Splits, reading
from fedgen.errors import FedgenError
from fedgen.progress import Progress, silent


@dataclass(frozen=True)
class Data:
    """`assumed_public` names the facts that were inferred from the user's files, outside any guarantee.

    `evaluation` says whether `test` is a real test split or was held out of the training data.
    """

    train: ImageSet
    test: ImageSet | None
    assumed_public: tuple[str, ...]
    evaluation: Literal["test", "validation"]


def load(settings: DataSettings, seed: int, progress: Progress = silent) -> Data:
    """Read and convert what `settings` names. `seed` only chooses the validation images."""
    splits = _read(settings.source, progress)
    if not splits.train:
        raise FedgenError(f"{settings.source} holds no training images; set data.source to data that does.")
    facts = settle(settings, splits.train)
    assumed_public = () if settings.source in NAMED else facts.inferred
    train = _conform(splits.train, facts, settings.source, "training", progress)
    if settings.validation:
        kept, held_out = hold_out(len(train), settings.validation, seed)
        return Data(train.subset(kept), train.subset(held_out), assumed_public, "validation")
    found = _read_test(settings.test, progress) if settings.test else splits.test
    test = _conform(found, facts, settings.test or settings.source, "test", progress) if found else None
    return Data(train, test, assumed_public, "test")


def _conform(images: ImageSet, facts: Facts, source: str, split: str, progress: Progress) -> ImageSet:
    labelled = relabel(images, facts.classes, f"The {split} data in {source}")
    return convert(labelled, facts.size, facts.channels, progress, f"Converting {split} images")


def _read_test(source: str, progress: Progress) -> ImageSet:
    """The test split of `source`, or all of it if it has none."""
    splits = _read(source, progress)
    images = splits.test or splits.train
    if not images:
        raise FedgenError(f"{source} holds no images; set data.test to data that does.")
    return images


def _read(source: str, progress: Progress) -> Splits:
    if source in NAMED:
        return read_named(source, progress)
    path = _existing(source)
    if path.is_dir():
        return idx.read_folder(path)
    if path.suffix.lower() == ".npz":
        return npz.read_splits(path)
    raise FedgenError(f"{path} is not an .npz file; give one, or the folder that holds a set of IDX files.")


def _existing(source: str) -> Path:
    try:
        path = Path(source).expanduser()
    except RuntimeError:
        path = Path(source)
    with reading(path):
        if path.exists():
            return path
    if path.suffix or path.name != source:
        raise FedgenError(f"{source} does not exist; check the path.")
    if nearest := difflib.get_close_matches(source.lower(), NAMED, n=1):
        raise FedgenError(f"There is no data set or path named {source!r}; did you mean {nearest[0]!r}?")
    raise FedgenError(
        f"There is no data set or path named {source!r}; give a path or one of {', '.join(NAMED)}."
    )
