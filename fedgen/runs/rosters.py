"""What the coordinator is told of a roster that lacks an upload."""

from collections.abc import Collection

from fedgen.config.roster import Roster
from fedgen.formatting import listing

OTHERWISE = (
    "To go on without the sum, `fedgen aggregate RUN_OR_FILES sampling.unmask=false --out NEW` trains on "
    "the smaller part that each site noised by itself, at no charge. Or start a new job, which every site "
    "pays for again: `fedgen provision` takes --revoke for a site that is gone and then --roster, and the "
    "server a new --out."
)


def lacking(roster: Roster, uploaded: Collection[str], epsilon: float) -> str:
    """For a roster whose sites have been asked."""
    absent = [name for name in roster.sites if name not in uploaded]
    paid = [name for name in roster.sites if name in uploaded]
    spent = f"The job's ε={epsilon:g} is spent at {listing(paid)}, and may be at the others. " if paid else ""
    return (
        f"The roster's shared sum lacks the upload of {listing(absent)}, and cannot be read without it. "
        f"{spent}If the missing uploads can still come, repeating the same commands costs nothing more. "
        f"{OTHERWISE}"
    )
