"""All that a report is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from numpy.typing import NDArray

from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet
from fedgen.privacy.accounting.events import Event
from fedgen.runs.changes import is_simulated
from fedgen.runs.result import Result
from fedgen.strategies.gallery import Gallery


@dataclass(frozen=True, eq=False)
class Contents:
    """`events` are those of the weakest guarantee that some site ran, and empty with privacy off.

    The counts map a site to a number for each class: `noised_counts` for the sites whose release was used,
    and `true_counts`, which is not private, for every site of a simulation. `drawn` counts the samples
    before filtering, and `skipped` the unreadable files. `real` is shown whenever it is given.
    `on_latents` says that the classifier learned from the samples' latents, and not from their pictures.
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
    on_latents: bool = False
    is_for_sites: bool = False

    def for_sites(self) -> "Contents":
        """What follows from the releases alone: no scores, times or absent sites."""
        clients = tuple(
            one.model_copy(update={"scores": None, "comparison": None}) for one in self.result.used
        )
        unscored: dict[str, object] = {
            "accuracy": None,
            "evaluation": None,
            "metrics": {},
            "curves": None,
            "pooled_scores": None,
            "leakage": None,
            "stages": {},
            "pictures": self.result.pictures
            and self.result.pictures.model_copy(update={"accuracy": None, "metrics": {}, "unprotected": 0}),
        }
        result = self.result.model_copy(update=unscored | {"seconds": 0, "clients": clients})
        return replace(self, result=result, true_counts=None, real=None, skipped=0, is_for_sites=True)

    @property
    def is_simulation(self) -> bool:
        return self.true_counts is not None or (self.is_for_sites and is_simulated(self.settings))

    @property
    def noised_unit(self) -> str:
        """Of the `noised_counts`. With privacy off they are of images, as `true_counts` always are."""
        return self.result.unit if self.events else "record"

    @property
    def classes(self) -> tuple[str, ...]:
        return self.settings.data.classes or ()
