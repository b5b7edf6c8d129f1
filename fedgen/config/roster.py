"""The sites that share their noise, and how many of them are trusted to add their share."""

import hashlib
import json
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedgen.config.base import Section, SiteName
from fedgen.config.data import MAX_SITES
from fedgen.errors import FedgenError
from fedgen.formatting import counted

# A compressed point of P-256, in hexadecimal: a sign, and then x.
PublicKey = Annotated[str, Field(pattern=r"^0[23][0-9a-f]{64}$")]
_SIGN = 2


class Roster(Section):
    """The guarantee holds if at least so many of the `sites` are `honest`.

    The `version` rises with every change to the shared sums, so that sites which differ refuse before they
    pay.
    """

    version: Literal[1] = 1
    sites: dict[SiteName, PublicKey] = Field(min_length=2, max_length=MAX_SITES)
    honest: int = Field(strict=True, ge=1)

    @model_validator(mode="after")
    def _counts_each_site_once(self) -> Self:
        if self.honest > len(self.sites):
            raise ValueError("a roster cannot trust more sites than it has")
        # Keys that differ only in their sign give the same secrets.
        if len({key[_SIGN:] for key in self.sites.values()}) < len(self.sites):
            raise ValueError("a roster cannot have one key twice")
        if len({name.lower() for name in self.sites}) < len(self.sites):
            raise ValueError("a roster cannot have names that differ only in case")
        return self

    @field_validator("sites")
    @classmethod
    def _in_order(cls, sites: dict[str, str]) -> dict[str, str]:
        return dict(sorted(sites.items()))

    @property
    def fingerprint(self) -> str:
        """What the owners compare, and give to `fedgen client --roster`."""
        terms = ["fedgen roster 1", list(self.sites.items()), self.honest]
        return hashlib.sha256(json.dumps(terms).encode()).hexdigest()

    def __hash__(self) -> int:
        return hash((next(iter(self.sites.items())), self.honest))


def honest_among(sites: int, stated: int | None) -> int:
    """By default all but one, since each site knows its own noise, and the coordinator is often a site."""
    if sites < 2:
        raise FedgenError(f"Noise is shared among two sites or more, and there is {counted(sites, 'site')}.")
    if stated and stated > sites:
        raise FedgenError(f"privacy.honest is {stated:,}, and there are only {sites:,} sites; lower it.")
    return stated or sites - 1
