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
from fedgen.diffusion.prior.released import scale_of, usual_radius
from fedgen.diffusion.prior.scatter import Covariance, Scatter
from fedgen.privacy.checkpoint import prefixed
from fedgen.privacy.records import Records

STRENGTH_FOR_A_SCATTER = 300.0
_STRENGTH_PER_COMPONENT = 1250.0
_RECORDS_PER_COMPONENT = 200.0
# The share for the scatter within a site's several classes together, beside each one's own.
_JOINT_SHARE = 0.15
# A site whose largest class has this part of its records is taken to have no other.
_ONE_CLASS = 0.95
# A class is rare below this part of the size of the class that a site's usual record is in.
_RARE = 0.5
# Of what a clustered class has left after its mean. The rest is for each cluster's own moments.
_AXES_SHARE = 0.1
_K_MEANS_SHARE = 0.1
_WITHIN_SHARE = 0.35
_CLUSTER_DIRECTIONS = 12
_K_MEANS_ROUNDS = 5
# In units of the rows' typical norm: about their own mean, and about a point that may be far from it.
_MEAN_CLIP = 1.2
FAR_CLIP = 1.5
# Separable latents lie at about one distance from their centre. All are clipped, and the sum is scaled back.
_TIGHT_CLIP = 0.8
_NORM_SHARE = 0.05
# How far the logarithm of a set's typical norm usually lies from the codec's usual one.
_RADIUS_SPREAD = 0.5
# The noise of a mean that was not measured.
_UNMEASURED = 1e6


@dataclass(frozen=True, eq=False)
class Centre:
    """The `point` is the site's `mean`, less its `noise`. Its rows lie at about this `radius` from there."""

    point: Tensor
    mean: Tensor
    noise: float
    radius: float


@dataclass(frozen=True, eq=False)
class Measurement:
    """`sizes` has every class's noised count, `counts` those that stand out, and `total` the site's, or 0.

    A class has at most so many `components`. With 0, it has no covariance of its own.
    """

    codec: VectorCodec
    sizes: Tensor
    counts: Mapping[int, float]
    total: float
    components: int
    generator: torch.Generator

    def tensors(self, latents: Records) -> dict[str, Tensor]:
        """Spend the allowance of these labelled rows. See `SiteMoments`."""
        centred, centre = self.centred(latents)
        joint = self._joint_share(centred)
        is_rare = self.rare(centred)
        common, rare = centred.by_label(2, 1.0, is_rare)
        classes = len(self.sizes)
        parts = common.by_label(classes, 1 - joint), rare.by_label(classes, 1.0)
        has_scatter = [
            bool(
                count
                and self.components
                and (not joint or strength_of(centred, count) >= STRENGTH_FOR_A_SCATTER)
            )
            for count in (self.counts.get(label, 0) for label in range(classes))
        ]
        own = [parts[int(kind)][label] for label, kind in enumerate(is_rare)]
        tensors, offsets = self.of_classes(own, centred, centre, has_scatter)
        if joint:
            within = common.portion(joint).less(offsets)
            total = float(self.sizes[~is_rare].sum()) if is_rare.any() else self.total
            if self.codec.separable:
                scatter = Scatter.measure(within, max(1.0, total), centre.radius, 1.0)
            else:
                scatter = self._scatter(within, max(1.0, total))
            tensors |= prefixed("prior.joint.", scatter.tensors())
        return tensors

    def centred(self, latents: Records) -> tuple[Records, Centre]:
        """The scaled rows less their centre, with what allowance is left."""
        scale = scale_of(self.codec)
        records = latents.map(lambda rows: rows / scale)
        if not self.total:
            zero = torch.zeros(self.codec.shape)
            return records, Centre(zero, zero, _UNMEASURED, usual_radius(self.codec))
        # Separable latents are all clipped about this centre, so they gain more from a good one.
        need = 2.2 if self.codec.separable else 1.2
        share = min(0.3, max(0.015, need * strength_of(records, self.total) ** -0.5))
        spent = records.portion(share)
        total, noise = self._sum(spent.portion(0.9), self.total)
        # A count that is too low by chance would put the centre beyond all records.
        signal = math.sqrt(max(0.0, float(total.square().sum()) - len(total) * noise**2))
        count = max(self.total, signal / self.codec.longest)
        point = moments.shrunk(total, noise, self.codec.groups).float() / count
        radius = self._radius(spent.less(point), count, 0.1)
        return records.portion(1 - share).less(point), Centre(point, total / count, noise / count, radius)

    def of_classes(
        self, parts: list[Records], centred: Records, centre: Centre, has_scatter: list[bool]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The tensors of each class's part of the `centred` rows, and their means (classes×d)."""
        tensors: dict[str, Tensor] = {}
        sums = torch.zeros(len(parts), len(centre.point))
        offsets = torch.zeros_like(sums)
        noises = torch.zeros(len(parts))
        for label, part in enumerate(parts):
            # The server may find a class that does not stand out in many sites' sums together.
            count = self.counts.get(label, 0)
            share = _mean_share(strength_of(centred, count)) if has_scatter[label] else 1.0
            sums[label], noises[label] = self._class_sum(part.portion(share), count, centre.radius)
            if count:
                offsets[label] = moments.shrunk(sums[label], noises[label], self.codec.groups) / count
            if has_scatter[label]:
                own = part.portion(1 - share).less(offsets[label])
                tensors |= prefixed(f"prior.{label}.", self._shape(own, count, centre.point + offsets[label]))
        return tensors | prefixed(
            "prior.all.", {"centre": centre.point, "sums": sums, "noise": noises}
        ), offsets

    def _joint_share(self, records: Records) -> float:
        """The weaker the records, the less their scatter can show."""
        if not self.total:
            return 0.0
        if not self.components:
            return 1 - min(0.8, max(0.3, 1.8 * strength_of(records, self.total / len(self.sizes)) ** -0.23))
        largest = max(self.counts.values(), default=0)
        if largest >= _ONE_CLASS * self.total:
            return 0.0
        strength = strength_of(records, largest)
        return _JOINT_SHARE if strength >= STRENGTH_FOR_A_SCATTER else 1 - _mean_share(strength)

    def rare(self, records: Records) -> Tensor:
        """The classes that would add little to the joint scatter, and need all their budget for their mean.

        They alone show how a class looks at a site that mostly has others.
        """
        usual = sum(count**2 for count in self.counts.values()) / max(1.0, sum(self.counts.values()))
        bound = min(_RARE * usual, STRENGTH_FOR_A_SCATTER / strength_of(records, 1))
        return self.sizes < bound if bound > 1 else torch.zeros_like(self.sizes, dtype=torch.bool)

    def _class_sum(self, records: Records, count: float, radius: float) -> tuple[Tensor, float]:
        if self.codec.separable:
            total, noise = moments.noised_sum(records, count, _TIGHT_CLIP * radius, 1.0)
            return (total / _TIGHT_CLIP, noise / _TIGHT_CLIP) if noise else (total, noise)
        if count:
            return self._sum(records, count)
        return moments.noised_sum(records, count, FAR_CLIP * radius, 1.0)

    def _sum(self, records: Records, count: float) -> tuple[Tensor, float]:
        radius = self._radius(records, count, _NORM_SHARE)
        clip_norm = min(self.codec.longest, _MEAN_CLIP * radius)
        return moments.noised_sum(records, count, clip_norm, 1 - _NORM_SHARE)

    def _scatter(self, centred: Records, count: float) -> Scatter:
        radius = self._radius(centred, count, _NORM_SHARE / 2)
        return Scatter.measure(centred, count, radius, 1 - _NORM_SHARE / 2)

    def _radius(self, records: Records, count: float, share: float) -> float:
        """The rows' typical norm. A noisy one is drawn to the usual: too small a one overstates precision."""
        trust = 1 / (1 + (moments.typical_norm_noise(records, count, share) / _RADIUS_SPREAD) ** 2)
        usual = usual_radius(self.codec)
        found = moments.typical_norm(records, count, max(self.codec.longest, 3 * usual), share)
        return found**trust * usual ** (1 - trust)

    def _shape(self, centred: Records, count: float, mean: Tensor) -> dict[str, Tensor]:
        """One class's scatter and, if it is large enough, a Gaussian for each cluster along its main axes."""
        affordable = min(
            strength_of(centred, count) / _STRENGTH_PER_COMPONENT, count / _RECORDS_PER_COMPONENT
        )
        if (wanted := int(min(self.components, affordable))) < 2:
            return self._scatter(centred, count).tensors()
        scale = scale_of(self.codec).double()
        scatter = self._scatter(centred.portion(_AXES_SHARE), count)
        whole = scatter.covariance(Covariance.diagonal(scale**2))
        axes = whole.directions[:, :_CLUSTER_DIRECTIONS].float()
        along = centred.portion(_K_MEANS_SHARE).map(lambda rows: rows @ axes)
        centres = _k_means(along, whole.variances[:_CLUSTER_DIRECTIONS].float(), wanted, self.generator)

        def cluster_of(rows: Tensor) -> Tensor:
            return _nearest(centres, rows @ axes)

        offsets = centres.float() @ axes.T
        found = {}
        parts = centred.split(cluster_of, wanted, 1 - _AXES_SHARE - _K_MEANS_SHARE - _WITHIN_SHARE)
        for index, part in enumerate(parts):
            if (size := part.count(0.02)) > max(count / wanted / 10, 3 * part.noise_multiplier(0.02)):
                share = _mean_share(strength_of(part, size))
                total, noise = self._sum(part.portion(share).less(offsets[index]), size)
                offsets[index] += whole.shrunk(total, noise) / size
                found[index] = self._scatter(part.portion(0.98 - share).less(offsets[index]), size)
        if not found:
            return scatter.tensors()
        within = centred.portion(_WITHIN_SHARE).map(lambda rows: rows - offsets[cluster_of(rows)])
        common = Scatter.combined([self._scatter(within, count), *found.values()]).covariance(whole)
        factors = torch.stack([factor(one.covariance(common).matrix()) for one in found.values()])
        weights = torch.tensor([one.count / count for one in found.values()])
        mixture = Mixture(weights, (mean + offsets[list(found)]) * scale, factors * scale[:, None])
        return scatter.tensors() | mixture.to(torch.device("cpu")).tensors()


def strength_of(records: Records, count: float) -> float:
    return count / max(records.noise_multiplier(), 1e-3)


def _mean_share(strength: float) -> float:
    """The weaker the records, the more of what can be learned about them lies in their mean."""
    return min(0.7, max(0.03, 6 / math.sqrt(max(1.0, strength))))


def _k_means(points: Records, variances: Tensor, clusters: int, generator: torch.Generator) -> Tensor:
    """Centres (K×m) among `points` that have mean zero and these `variances` (m)."""
    centres = torch.randn(clusters, len(variances), generator=generator) * variances.sqrt() / 2
    clip_norm = 1.3 * math.sqrt(variances.sum()) + 1e-9
    for _ in range(_K_MEANS_ROUNDS):
        parts = points.split(partial(_nearest, centres), clusters, 1 / _K_MEANS_ROUNDS)
        sizes = torch.tensor([part.count(0.2) for part in parts])
        sums = torch.stack([part.sum(clip_norm, 0.8) for part in parts])
        centres = sums / sizes.clamp(min=1)[:, None]
        # A nearly empty cluster starts again beside the largest, to take half of it.
        for index in (sizes < sizes.sum() / clusters / 5).nonzero().flatten():
            nudge = torch.randn(len(variances), generator=generator) * variances.sqrt() / 20
            centres[index] = centres[sizes.argmax()] + nudge
    return centres


def _nearest(centres: Tensor, points: Tensor) -> Tensor:
    return ((points[:, None] - centres.float()) ** 2).sum(2).argmin(1)
