"""The unit of privacy in a simulation, whose user holds all the data and may see whether it names people."""

import math

import numpy as np

from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.federation.stops import HOW_TO_NAME_PEOPLE
from fedgen.formatting import counted
from fedgen.progress import Notice, Progress

# One identifier for all, or a column of yes and no, gives fewer.
_FEWEST_PEOPLE = 3


def simulated_unit(train: ImageSet, settings: Settings, progress: Progress) -> str:
    """`record` or `group`."""
    privacy = settings.privacy
    if train.people is None:
        if privacy.unit == "group":
            raise FedgenError(f"privacy.unit=group needs to know whose each image is; {HOW_TO_NAME_PEOPLE}.")
        return "record"
    people = np.unique(train.people)
    whose = f"The {counted(len(train), 'training image')} are of {counted(len(people), 'person', 'people')}"
    if settings.data.finds_people and len(people) < _FEWEST_PEOPLE:
        raise FedgenError(
            f"{whose}, which is too few to learn from; set data.group to where the people are named, or give "
            "data.group=none if the images are unrelated."
        )
    if privacy.unit == "record":
        if math.isfinite(privacy.epsilon) and len(people) < len(train):
            progress(
                Notice("Warning: this job protects each image, not each person; privacy.unit=auto would.")
            )
        return "record"
    if settings.data.finds_people:
        progress(Notice(f"{whose}, who are the unit of privacy and stay together in every division."))
    if nameless := np.count_nonzero(people < 0):
        progress(
            Notice(f"Warning: each file without an identifier counts as a person; there are {nameless:,}.")
        )
    return "group"
