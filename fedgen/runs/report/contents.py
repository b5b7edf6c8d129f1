"""All that a report is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath

from numpy.typing import NDArray

from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet
from fedgen.privacy.accounting.events import Event
from fedgen.runs.changes import is_simulated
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
    is_for_sites: bool = False

    def for_sites(self) -> "Contents":
        """What follows from the releases alone: no scores, times, paths or absent sites."""
        used = (one for one in self.result.clients if one.status == "ok")
        clients = tuple(one.model_copy(update={"scores": None, "comparison": None}) for one in used)
        unscored: dict[str, object] = {
            "accuracy": None,
            "evaluation": None,
            "metrics": {},
            "leakage": None,
            "stages": {},
        }
        if encoder := self.result.encoder:
            encoder = encoder.model_copy(update={"name": PurePath(encoder.name).name})
            unscored |= {"encoder": encoder, "variant": self.result.variant | {"encoder": encoder.name}}
        result = self.result.model_copy(update=unscored | {"seconds": 0, "clients": clients})
        return replace(self, result=result, true_counts=None, real=None, skipped=0, is_for_sites=True)

    @property
    def is_simulation(self) -> bool:
        return self.true_counts is not None or (self.is_for_sites and is_simulated(self.settings))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.settings.data.classes or ()
