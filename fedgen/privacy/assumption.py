"""What a guarantee with shared noise assumes, as ledgers, releases, classifiers and results state it."""

from collections.abc import Iterable

from pydantic import Field

from fedgen.config.base import SiteName
from fedgen.formatting import at_most, counted, listing
from fedgen.privacy.accounting.events import Frozen

# The name of the shared sums: in a plan, and among a release's tensors.
SHARED = "shared"


class Assumption(Frozen):
    """At least so many of the `sites` are `honest`. If all others collude, the `colluding_epsilon` remains.

    `roster` is their fingerprint.
    """

    roster: str = Field(pattern=r"^[0-9a-f]{64}$")
    sites: tuple[SiteName, ...]
    honest: int = Field(ge=1)
    colluding_epsilon: float = Field(ge=0)

    @property
    def sentence(self) -> str:
        sites = len(self.sites)
        return (
            f"The noise is shared among {listing(self.sites, 4)}, so the guarantee holds only if "
            f"{self.honest:,} of the roster's {counted(sites, 'site')} "
            f"{'keeps its key' if self.honest == 1 else 'keep their keys'} and noise secret; if all other "
            f"sites collude, ε={at_most(self.colluding_epsilon)} remains"
        )


def for_each_roster(assumptions: Iterable[Assumption | None]) -> tuple[Assumption, ...]:
    """That of its site with the weakest guarantee."""
    ordered = sorted(filter(None, assumptions), key=lambda one: one.colluding_epsilon)
    return tuple({one.roster: one for one in ordered}.values())


def weakest_of(assumptions: Iterable[Assumption | None]) -> Assumption | None:
    return max(filter(None, assumptions), key=lambda one: one.colluding_epsilon, default=None)
