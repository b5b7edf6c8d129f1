"""The site's half of the prior with shared noise: its own moments, and its part of the roster's sums.

The site first measures its centre and class means by itself, with all their noise. They give each class an
origin, and show the site's style. Each record less its origin then goes into the shared sums, at length 1.
So the site never reads those sums, and nothing that it finds changes their noise.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedgen.codecs.base import VectorCodec
from fedgen.diffusion.prior.measuring import FAR_CLIP, STRENGTH_FOR_A_SCATTER, Measurement, strength_of
from fedgen.diffusion.prior.released import Shapes, usual_radius
from fedgen.privacy.assumption import SHARED
from fedgen.privacy.checkpoint import prefixed
from fedgen.privacy.records import Records
from fedgen.privacy.sharing import Block, Contribution, Layout, length_of

# The part of the prior's budget that is shared. The rest covers a centre, and shows how the sites differ.
SHARED_PART = 0.65
_COUNTS = 0.04
# Where classes have scatters of their own: for those, and for all scatters together.
_CLASS_SCATTERS, _ALL_SCATTERS = 0.5, 0.75
# A site masks each value once for every other site. Beyond so many in all, the classes have one scatter.
_MOST_MASKED, _FEWEST_PEERS = 2**27, 32
# In units of the codec's usual radius.
_ANCHOR = 0.05


def layout_of(classes: int, size: int, epsilon: float, honest: int, *, tied: bool) -> Layout:
    """The more budget a class has, the more of it goes to the scatter."""
    triangle = math.comb(size + 1, 2)
    scatters = {"joint": Block((triangle,), min(0.7, max(0.2, 0.55 + 0.2 * math.log10(epsilon / classes))))}
    if not tied and classes * triangle * max(honest, _FEWEST_PEERS) <= _MOST_MASKED:
        scatters["joint"] = Block((triangle,), _ALL_SCATTERS - _CLASS_SCATTERS)
        scatters["classes"] = Block((classes, triangle), _CLASS_SCATTERS)
    left = 1 - _COUNTS - sum(block.share for block in scatters.values())
    return {"counts": Block((classes,), _COUNTS), "sums": Block((classes, 1 + size), left)} | scatters


def anchor_of(codec: VectorCodec) -> float:
    """Each row starts with this value. Its sum shows how much the rows were shortened."""
    return _ANCHOR * usual_radius(codec)


def shared_shapes(layout: Layout) -> Shapes:
    """Beside a site's own moments. See `RosterMoments`."""
    classes, width = layout["sums"].shape
    own = {
        "points": (classes, width - 1),
        "mean": (width - 1,),
        "noise_and_radius": (2,),
        "scattered": (classes,),
    }
    return {SHARED: (length_of(layout),)} | {f"prior.origin.{name}": shape for name, shape in own.items()}


@dataclass(frozen=True, eq=False)
class SharedMeasurement(Measurement):
    """The allowance is for both. A class that stays out of the shared scatters keeps their budget."""

    contribution: Contribution
    honest: int

    def tensors(self, latents: Records) -> dict[str, Tensor]:
        """All but the masked sums, which the `contribution` gives afterwards."""
        classes = len(self.sizes)
        centred, centre = self.centred(latents)
        # The others' records add to a shared scatter, and not to its noise.
        least = STRENGTH_FOR_A_SCATTER * math.sqrt(self.honest) if self.components else math.inf
        has_own = torch.tensor(
            [strength_of(centred, self.counts.get(one, 0)) >= least for one in range(classes)]
        )
        is_scattered = ~has_own & ~self.rare(centred)

        for_sums = centred.share_for(self.contribution.cost("counts", "sums"))
        summed = centred.portion(for_sums)
        apart, scattered = centred.by_label(2, 1 - for_sums, is_scattered)
        for_scatters = scattered.share_for(self.contribution.cost("joint", "classes"))
        parts = apart.by_label(classes, 1.0), scattered.by_label(classes, 1 - for_scatters)
        own = [parts[int(kind)][label] for label, kind in enumerate(is_scattered)]
        tensors, offsets = self.of_classes(own, centred, centre, has_own.tolist())

        rows = summed.less(offsets).map(self._of_unit_length)
        rows.contribute(self.contribution, "counts", 0, by_label=True)
        rows.contribute(self.contribution, "sums", 1, by_label=True)
        rows = (
            scattered.portion(for_scatters).less(offsets).map(lambda rows: self._of_unit_length(rows)[:, 1:])
        )
        rows.contribute(self.contribution, "joint", 2, by_label=False)
        if "classes" in self.contribution.layout:
            rows.contribute(self.contribution, "classes", 2, by_label=True)
        origin = {
            "points": centre.point + offsets,
            "mean": centre.mean,
            "noise_and_radius": torch.tensor([centre.noise, centre.radius * (1 if self.total else FAR_CLIP)]),
            "scattered": is_scattered.float(),
        }
        return tensors | prefixed("prior.origin.", origin)

    def _of_unit_length(self, rows: Tensor) -> Tensor:
        return functional.normalize(functional.pad(rows, (1, 0), value=anchor_of(self.codec)))
