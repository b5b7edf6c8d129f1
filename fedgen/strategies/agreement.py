"""Whether a site's classes contradict the others', judged by their means in the job's latents.

Two sites are compared on the classes that both model, each centred on its own mean of those. That takes out a
site's style and its mix of cases. They contradict each other if some classes are exchanged, or if all differ
in the opposite way, and only where the noise cannot explain that.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import scipy
from numpy.typing import NDArray

from fedgen.codecs.descriptions import Descriptions
from fedgen.config.settings import Job
from fedgen.diffusion.prior.released import SiteMoments
from fedgen.release import Release
from fedgen.strategies import strategy_named
from fedgen.strategies.base import present
from fedgen.strategies.weighting import plan_of

# In standard deviations of the noise. A federation makes some hundred comparisons.
_EVIDENCE = 4.5
# Cosines: up to which classes differ in the opposite way, from which they match, and a negative's.
_OPPOSITE, _ALIKE, _NEGATIVE = -0.25, 0.4, -0.6
_BORNE_OUT = 0.6
# Classes that are alike still differ by their sampling error, and not equally in all directions.
_BEYOND_SAMPLING = 2.0
_MOST_PEERS, _MOST_CLASSES = 24, 200
_EXAMPLES = 3


@dataclass(frozen=True)
class Judgement:
    """`agreement` is the median cosine with the other sites, if enough of them could be compared.

    A site that contradicts a majority has a `cause`.
    """

    agreement: float | None = None
    cause: str | None = None


@dataclass(frozen=True, eq=False)
class _Means:
    """Of a site's modelled `labels`, with each one's variance per entry from `noise` and from `sampling`.

    The last so many entries are `signed`: they change their sign in a negative image, and the others do not.
    """

    labels: NDArray[np.int64]
    values: NDArray[np.float64]
    noise: NDArray[np.float64]
    sampling: NDArray[np.float64]
    signed: int

    @classmethod
    def of(cls, release: Release) -> "_Means":
        counts = release.tensor("counts")
        labels = np.array(present(counts, plan_of(release)), np.int64)
        site = SiteMoments(release.tensors, counts)
        _, offsets, noises = site.means()
        scatter = next(filter(None, map(site.scatter, ("joint", *labels.tolist()))), None)
        variance = 1.0
        if scatter:
            size = len(scatter.matrix)
            variance = min(
                1.0, max(0.0, float(scatter.matrix.trace())) / size + 3 * scatter.noise / math.sqrt(size)
            )
        sampling = max(variance, 1e-6) / counts.numpy()[labels]
        return cls(
            labels,
            offsets.numpy()[labels],
            noises.numpy()[labels] ** 2,
            sampling,
            _signed(release.metadata.job),
        )

    def at(self, places: NDArray[np.integer]) -> "_Means":
        return _Means(
            self.labels[places], self.values[places], self.noise[places], self.sampling[places], self.signed
        )

    @property
    def signed_part(self) -> "_Means":
        return replace(self, values=self.values[:, -self.signed :])

    @property
    def centred(self) -> NDArray[np.float64]:
        return self.values - self.values.mean(0)

    @property
    def power(self) -> float:
        """Of the differences between its classes, beyond their errors; 0 where those could be all."""
        freedom = self.values.shape[1] * (1 - 1 / len(self.labels))
        power = float(np.square(self.centred).sum() - freedom * (self.noise + self.sampling).sum())
        return power if power > _BEYOND_SAMPLING * freedom * self.sampling.sum() else 0.0


@dataclass(frozen=True)
class _Verdict:
    """`exchanged` has each label of the one site that matches another label of the other."""

    cosine: float
    contradicts: bool
    exchanged: tuple[tuple[int, int], ...] = ()


def judgements(releases: Mapping[str, Release]) -> dict[str, Judgement]:
    """By site. One that shares its noise is not judged, as it could not be taken out of its roster's sum."""
    sites = {
        name: means
        for name, release in releases.items()
        if release.metadata.job.has_prior
        if len((means := _Means.of(release)).labels) > 1
    }
    verdicts = {name: _verdicts(name, sites) for name in sites}
    suspects = {name for name, found in verdicts.items() if _is_outvoted(list(found.values()))}
    judged = dict.fromkeys(releases, Judgement())
    for name, found in verdicts.items():
        # Sites that all contradict each other have no majority.
        votes = [
            verdict
            for peer, verdict in found.items()
            if peer not in suspects and (not verdict.contradicts or _is_borne_out(verdicts[peer], suspects))
        ]
        cause = _cause(votes, releases[name]) if name in suspects and _is_outvoted(votes) else None
        if len(found) > 1 and not releases[name].metadata.sharing:
            judged[name] = Judgement(
                round(float(np.median([one.cosine for one in found.values()])), 3), cause
            )
    return judged


@lru_cache(maxsize=1)
def _signed(job: Job) -> int:
    codec = strategy_named(job.strategy).codec(job)
    return codec.coefficients if isinstance(codec, Descriptions) else 0


def _is_borne_out(verdicts: Mapping[str, _Verdict], suspects: set[str]) -> bool:
    """Whether most other sites clearly agree with it. Images of a few people can differ by chance alone."""
    cosines = [verdict.cosine for peer, verdict in verdicts.items() if peer not in suspects]
    return bool(cosines) and float(np.median(cosines)) >= _BORNE_OUT


def _is_outvoted(votes: list[_Verdict]) -> bool:
    """The site itself has a vote too."""
    return 2 * sum(one.contradicts for one in votes) > len(votes) + 1


def _verdicts(name: str, sites: Mapping[str, _Means]) -> dict[str, _Verdict]:
    """Of the peers that have most classes in common with it. Size buys no vote."""
    own = sites[name]
    held = set(own.labels.tolist())
    common = {
        peer: len(held.intersection(other.labels.tolist())) for peer, other in sites.items() if peer != name
    }
    found = {}
    for peer in sorted(common, key=common.__getitem__, reverse=True)[:_MOST_PEERS]:
        _, here, there = np.intersect1d(own.labels, sites[peer].labels, return_indices=True)
        clearest = np.argsort(own.noise[here] + sites[peer].noise[there])[:_MOST_CLASSES]
        if len(here) > 1 and (verdict := _compared(own.at(here[clearest]), sites[peer].at(there[clearest]))):
            found[peer] = verdict
    return found


def _compared(one: _Means, other: _Means) -> _Verdict | None:
    """None if the noise hides whether they agree."""
    cosine, evidence = _cosine(one, other)
    _, matches = scipy.optimize.linear_sum_assignment(one.centred @ other.centred.T, maximize=True)
    exchanged: list[tuple[int, int]] = []
    for cycle in _cycles(matches):
        mine, matched = one.at(cycle), other.at(matches[cycle])
        alike, for_the_exchange = _cosine(mine, matched)
        if (
            alike >= _ALIKE
            and for_the_exchange >= _EVIDENCE
            and _cosine(mine, other.at(cycle))[0] < alike - _ALIKE
        ):
            exchanged += zip(mine.labels.tolist(), matched.labels.tolist(), strict=True)
    signed, for_a_negative = _cosine(one.signed_part, other.signed_part) if one.signed else (0, 0)
    if signed <= _NEGATIVE and for_a_negative <= -_EVIDENCE and cosine > signed + _ALIKE:
        return _Verdict(signed, True)
    if not exchanged and abs(evidence) < _EVIDENCE:
        return None
    return _Verdict(cosine, bool(exchanged) or cosine <= _OPPOSITE, tuple(exchanged))


def _cosine(one: _Means, other: _Means) -> tuple[float, float]:
    """Between their centred means, less what noise takes from it; and in standard deviations of the noise."""
    if not (powers := one.power * other.power):
        return 0.0, 0.0
    product = float((one.centred * other.centred).sum())
    errors = one.noise + one.sampling, other.noise + other.sampling
    both = one.values.shape[1] * (1 - 1 / len(one.labels)) * errors[0] @ errors[1]
    # Each one's error meets the other's noisy means, which counts the product of the errors twice.
    variance = errors[0] @ np.square(other.centred).sum(1) + errors[1] @ np.square(one.centred).sum(1)
    variance = max(both, variance - both)
    return float(np.clip(product / math.sqrt(powers), -1, 1)), product / math.sqrt(variance)


def _cycles(permutation: NDArray[np.integer]) -> list[NDArray[np.intp]]:
    """Those that move something."""
    size = len(permutation)
    graph = scipy.sparse.coo_array((np.ones(size), (np.arange(size), permutation)), (size, size))
    count, parts = scipy.sparse.csgraph.connected_components(graph)
    return [cycle for part in range(count) if len(cycle := np.flatnonzero(parts == part)) > 1]


def _cause(votes: list[_Verdict], release: Release) -> str:
    job = release.metadata.job
    pairs = [pair for one in votes for pair in one.exchanged]
    inverted = "its grey values may be inverted, or read with another window"
    if 2 * sum(bool(one.exchanged) for one in votes) <= sum(one.contradicts for one in votes):
        return f"its classes differ from each other in the opposite way to the others'; {inverted}"
    commonest = sorted(set(pairs), key=lambda pair: (-pairs.count(pair), pair))[:_EXAMPLES]
    examples = ", ".join(
        f"its {job.classes[own]!r} looks like their {job.classes[theirs]!r}" for own, theirs in commonest
    )
    may_be_inverted = np.median([one.cosine for one in votes]) <= _OPPOSITE and not job.codec.is_encoder
    return f"its labels seem to be mixed up ({examples})" + (f", or {inverted}" if may_be_inverted else "")
