"""All that a report is made from."""

from collections.abc import Mapping
from dataclasses import dataclass

from numpy.typing import NDArray

from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet
from fedgen.privacy.accounting.events import Event
from fedgen.runs.result import Result
from fedgen.strategies.gallery import Gallery


@dataclass(frozen=True, eq=False)
class Contents:
    """`events` are those of the weakest guarantee, and empty with privacy off.

    The counts map a site to a number for each class: `noised_counts` for the sites whose release was used,
    and `true_counts`, which is not private, for every site of a simulation. `drawn` counts the samples
    before filtering, and `skipped` the unreadable files. `real` is shown whenever it is given.
    """

    result: Result
    settings: Settings
    events: tuple[Event, ...]
    noised_counts: Mapping[str, NDArray]
    true_counts: Mapping[str, NDArray] | None
    gallery: Gallery | None
    drawn: int
    real: ImageSet | None
    skipped: int

    @property
    def classes(self) -> tuple[str, ...]:
        return self.settings.data.classes or ()
