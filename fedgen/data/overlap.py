"""Keeping what is scored apart from what was trained on."""

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import DataSettings
from fedgen.data.images import ImageSet
from fedgen.formatting import counted
from fedgen.progress import Notice, Progress


def unseen(train: ImageSet, test: ImageSet, settings: DataSettings, progress: Progress) -> NDArray[np.bool_]:
    """Which `test` images are neither copies of training images nor of a person among those.

    No mechanism reads a test image, so equal labels and resized pixels are enough to make it a copy. The
    people of both sets must have been numbered by one request.
    """
    copied = np.zeros(len(test), np.bool_)
    if settings.copies == "drop":
        trained = set(zip(train.marks, train.labels.tolist(), strict=True))
        copied[:] = [pair in trained for pair in zip(test.marks, test.labels.tolist(), strict=True)]
    if copied.any():
        share = f"{copied.sum():,} of the {counted(len(test), 'image')} for scoring"
        progress(Notice(f"Warning: leaving out {share}, as they are exact copies of training images."))
    if train.people is None or test.people is None:
        return ~copied
    known = np.isin(test.people, train.people[train.people >= 0]) & ~copied
    if known.any():
        share = f"{known.sum():,} of the {counted(len(test), 'image')} for scoring"
        people = counted(len(np.unique(test.people[known])), "person", "people")
        progress(Notice(f"Warning: leaving out {share}, as they show {people} from the training images."))
    return ~(copied | known)
