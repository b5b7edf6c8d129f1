"""The site's half of the prior: noised moments, in as much detail as its records can show.

Every share and clip norm follows from the settings, a noised count or an earlier release. The strength of
some records is their noised count over the noise multiplier of their whole allowance.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedgen.codecs.base import VectorCodec
from fedgen.diffusion import moments
from fedgen.diffusion.prior.mixture import Mixture, factor
from fedgen.diffusion.prior.scatter import Covariance, Scatter
from fedgen.diffusion.prior.statistics import scale_of
from fedgen.privacy.checkpoint import prefixed
from fedgen.privacy.statistics import Records

_STRENGTH_FOR_A_SCATTER = 300.0
_STRENGTH_PER_COMPONENT, _RECORDS_PER_COMPONENT = 1250.0, 200.0
# The share for the scatter within a site's several classes together.
_JOINT_SHARE = 0.15
# A site whose largest class has this part of its records is taken to have no other.
_ONE_CLASS = 0.95
# Of what a clustered class has left after its mean. The rest is for each cluster's own moments.
_AXES_SHARE, _K_MEANS_SHARE, _WITHIN_SHARE = 0.1, 0.1, 0.35
_CLUSTER_DIRECTIONS = 12
# In units of the rows' typical norm: about their own mean, and about a point that may be far from it.
_MEAN_CLIP, _FAR_CLIP = 1.2, 1.5
_NORM_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Measurement:
    """`counts` has the noised sizes of the classes that stand out, and `total` the site's, or else 0."""

    codec: VectorCodec
    classes: int
    counts: Mapping[int, float]
    total: float
    most_components: int
    generator: torch.Generator

    def tensors(self, labelled: Records) -> dict[str, Tensor]:
        """Spend the allowance of these rows, each a latent and then its label. See `SiteStatistics`."""
        scale = torch.cat([scale_of(self.codec), torch.ones(1)])
        labelled, centre, radius = self._centre(labelled.map(lambda rows: rows / scale))
        shift, joint = centre.float(), self._joint_share(labelled)
        classes = labelled.split(lambda rows: rows[:, -1], self.classes, 1 - joint)

        tensors: dict[str, Tensor] = {}
        sums, noises, means = [], [], shift.repeat(self.classes, 1)
        for label, records in enumerate(part.map(lambda rows: rows[:, :-1] - shift) for part in classes):
            if (count := self.counts.get(label)) is None:
                # The server may find this class in many sites' sums together.
                total, noise = moments.noised_sum(records, 0, _FAR_CLIP * radius, 1.0)
            else:
                has_scatter = not joint or _strength(labelled, count) >= _STRENGTH_FOR_A_SCATTER
                share = _mean_share(_strength(labelled, count)) if has_scatter else 1.0
                total, noise = self._sum(records.portion(share), count)
                offset = moments.shrunk(total / count, noise / count, self.codec.groups)
                means[label] += offset
                if has_scatter:
                    centred = _less(records.portion(1 - share), offset)
                    tensors |= prefixed(f"prior.{label}.", self._shape(centred, count, centre + offset))
            sums.append(total)
            noises.append(noise)
        if joint:
            within = labelled.portion(joint).map(lambda rows: rows[:, :-1] - means[rows[:, -1].long()])
            tensors |= prefixed(
                "prior.joint.", Scatter.measure(within, self.total, self.codec.longest).tensors()
            )
        found = {"centre": centre, "sums": torch.stack(sums), "noise": torch.tensor(noises)}
        return tensors | prefixed("prior.all.", found)

    def _centre(self, labelled: Records) -> tuple[Records, Tensor, float]:
        """The records with what allowance is left, their rough mean, and a typical distance from it."""
        if not self.total:
            usual = float(scale_of(self.codec).norm())
            return labelled, torch.zeros(self.codec.shape, dtype=torch.float64), usual
        share = min(0.3, max(0.015, 1.2 * _strength(labelled, self.total) ** -0.5))
        records = labelled.portion(share).map(lambda rows: rows[:, :-1])
        total, noise = self._sum(records.portion(0.9), self.total)
        centre = moments.shrunk(total / self.total, noise / self.total, self.codec.groups)
        radius = moments.typical_norm(_less(records, centre), self.total, self.codec.longest, 0.1)
        return labelled.portion(1 - share), centre, radius

    def _joint_share(self, labelled: Records) -> float:
        largest = max(self.counts.values(), default=0)
        if largest >= _ONE_CLASS * self.total:
            return 0.0
        strength = _strength(labelled, largest)
        return _JOINT_SHARE if strength >= _STRENGTH_FOR_A_SCATTER else 1 - _mean_share(strength)

    def _sum(self, records: Records, count: float) -> tuple[Tensor, float]:
        radius = moments.typical_norm(records, count, self.codec.longest, _NORM_SHARE)
        return moments.noised_sum(records, count, _MEAN_CLIP * radius, 1 - _NORM_SHARE)

    def _shape(self, centred: Records, count: float, mean: Tensor) -> dict[str, Tensor]:
        """One class's scatter and, if it is large enough, a Gaussian for each cluster along its main axes."""
        longest, scale = self.codec.longest, scale_of(self.codec).double()
        affordable = _strength(centred, count) / _STRENGTH_PER_COMPONENT, count / _RECORDS_PER_COMPONENT
        if (wanted := int(min(self.most_components, *affordable))) < 2:
            return Scatter.measure(centred, count, longest).tensors()
        scatter = Scatter.measure(centred.portion(_AXES_SHARE), count, longest)
        whole = scatter.covariance(Covariance.diagonal(scale**2))
        variances, axes = (
            one[..., :_CLUSTER_DIRECTIONS].float() for one in (whole.variances, whole.directions)
        )
        along = centred.portion(_K_MEANS_SHARE).map(lambda rows: rows @ axes)
        centres = k_means(along, variances, wanted, self.generator)

        def cluster_of(rows: Tensor) -> Tensor:
            return nearest(centres, rows @ axes)

        offsets, found = centres.float() @ axes.T, {}
        parts = centred.split(cluster_of, wanted, 1 - _AXES_SHARE - _K_MEANS_SHARE - _WITHIN_SHARE)
        for index, part in enumerate(parts):
            if (size := part.count(0.02)) > max(count / wanted / 10, 3 * part.noise_multiplier(0.02)):
                share = _mean_share(_strength(part, size))
                total, noise = self._sum(_less(part.portion(share), offsets[index]), size)
                turned, groups = whole.directions.T @ total / size, moments.half_octaves(len(total))
                offsets[index] += whole.directions @ moments.shrunk(turned, noise / size, groups)
                found[index] = Scatter.measure(
                    _less(part.portion(0.98 - share), offsets[index]), size, longest
                )
        if not found:
            return scatter.tensors()
        within = centred.portion(_WITHIN_SHARE).map(lambda rows: rows - offsets[cluster_of(rows)])
        common = Scatter.pooled([Scatter.measure(within, count, longest), *found.values()]).covariance(whole)
        mixture = Mixture(
            weights=torch.tensor([one.count / count for one in found.values()]),
            means=(mean + offsets[list(found)]) * scale,
            factors=torch.stack([factor(one.covariance(common).matrix()) for one in found.values()])
            * scale[:, None],
        )
        return scatter.tensors() | mixture.to(torch.device("cpu")).tensors()


def _strength(records: Records, count: float) -> float:
    return count / max(records.noise_multiplier(), 1e-3)


def _mean_share(strength: float) -> float:
    """The weaker the records, the more of what can be learned about them lies in their mean."""
    return min(0.7, max(0.03, 6 / math.sqrt(max(1.0, strength))))


def _less(records: Records, point: Tensor) -> Records:
    shift = point.float().clone()
    return records.map(lambda rows: rows - shift)


_ROUNDS = 5


def k_means(points: Records, variances: Tensor, clusters: int, generator: torch.Generator) -> Tensor:
    """Centres (K×m) among `points` that have mean zero and these `variances` (m)."""
    centres = torch.randn(clusters, len(variances), generator=generator) * variances.sqrt() / 2
    clip_norm = 1.3 * math.sqrt(variances.sum()) + 1e-9
    for _ in range(_ROUNDS):
        parts = points.split(partial(nearest, centres), clusters, 1 / _ROUNDS)
        sizes = torch.tensor([part.count(0.2) for part in parts])
        sums = torch.stack([part.sum(clip_norm, 0.8) for part in parts])
        centres = sums / sizes.clamp(min=1)[:, None]
        # A nearly empty cluster starts again beside the largest, to take half of it.
        for index in (sizes < sizes.sum() / clusters / 5).nonzero().flatten():
            nudge = torch.randn(len(variances), generator=generator) * variances.sqrt() / 20
            centres[index] = centres[sizes.argmax()] + nudge
    return centres


def nearest(centres: Tensor, points: Tensor) -> Tensor:
    return ((points[:, None] - centres.float()) ** 2).sum(2).argmin(1)
