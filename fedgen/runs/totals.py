"""Adding up a roster's masked sums. Only the total of all its sites means anything."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fedgen.config.roster import Roster
from fedgen.diffusion.prior.total import Total
from fedgen.errors import FedgenError
from fedgen.formatting import listing
from fedgen.privacy import sharing
from fedgen.privacy.assumption import SHARED
from fedgen.release import Release
from fedgen.runs.rosters import OTHERWISE, lacking
from fedgen.strategies import strategy_named
from fedgen.strategies.base import count_noise
from fedgen.strategies.weighting import plan_of


def with_totals(releases: Mapping[str, Release]) -> dict[str, Release]:
    """The checked `releases`, by site. A roster that is not whole, or whose sum is unusable, is an error."""
    groups: dict[Roster, list[Release]] = {}
    for release in releases.values():
        if roster := release.metadata.job.roster:
            groups.setdefault(roster, []).append(release)
    for roster, members in groups.items():
        if apart := [
            site for site in roster.sites if site in releases and releases[site].metadata.job.roster != roster
        ]:
            raise FedgenError(
                f"The release of {listing(apart)} has local noise or another roster, so the shared sum of "
                f"{members[0].metadata.site!r} cannot be read. A masked one would be a second charge there. "
                f"{OTHERWISE}"
            )
    totals = {roster: _total(roster, members) for roster, members in groups.items()}
    return {
        site: replace(release, total=totals[roster]) if (roster := release.metadata.job.roster) else release
        for site, release in releases.items()
    }


def _total(roster: Roster, members: Sequence[Release]) -> Total:
    first = members[0].metadata
    names = [release.metadata.site for release in members]
    if others := [one.metadata.site for one in members if one.metadata.run != first.run]:
        raise FedgenError(
            f"The sums of {listing(others)} are masked for another run than those of {first.site!r}, so they "
            "cannot be added up; give the releases of one run."
        )
    if len(names) < len(roster.sites):
        raise FedgenError(lacking(roster, names, first.job.privacy.epsilon))
    strategy = strategy_named(first.job.strategy)
    layout = strategy.shared(first.job)
    noise = sharing.Noise.of(strategy.plan(first.job), roster.honest)
    plans = [plan_of(release) for release in members]
    variance = sum(map(noise.variance_at, plans))
    total = Total(
        sharing.unmasked((release.tensor(SHARED) for release in members), layout, noise),
        {name: (variance / block.share) ** 0.5 for name, block in layout.items()},
        torch.stack([release.tensor("counts") for release in members]).double(),
        torch.tensor([count_noise(plan) for plan in plans], dtype=torch.float64),
    )
    if not total.is_within_bounds:
        raise FedgenError(
            f"The shared sum of {listing(names)} is unusable, as no images could have given it. One of "
            "these sites masked its sums with another key or federation, or runs other code, and nothing "
            f"shows which. {OTHERWISE}"
        )
    return total
