"""Pictures for samples whose latents hold none: a decoder draws some, and the filter judges those."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgen import fmf
from fedgen.codecs.base import Codec, Render
from fedgen.data.images import ImageSet
from fedgen.data.spool import Array, SpooledArray
from fedgen.progress import Step
from fedgen.strategies import gallery
from fedgen.strategies.base import Latents, ServerWork, Synthesis
from fedgen.strategies.sampling import REMAINDER, Score
from fedgen.strategies.weighting import apportion

_PICTURES = 10_000
_AT_ONCE = 512


@dataclass(frozen=True, eq=False)
class Decoding:
    """`render` gives a label's pictures in the `codec`, and `planes` gives what `score` reads of them.

    The `public` images' latents are in that codec too.
    """

    codec: Codec
    render: Callable[[int], Render]
    planes: Callable[[Array], Tensor]
    score: Score
    public: Tensor


def with_pictures(work: ServerWork, samples: Synthesis, decoding: Decoding) -> Synthesis:
    """Every latent stays. `drawn` becomes the number of pictures before the filter."""
    settings = work.settings
    latents = cast(Latents, samples.latents)
    codec = decoding.codec
    wanted = round((settings.sampling.pictures or _PICTURES) / (1 - settings.fmf.drop))
    total = min(wanted, len(latents.labels))
    quotas = apportion(np.bincount(latents.labels).astype(float), total)
    generator = torch.Generator().manual_seed(settings.seed + 1)
    images = SpooledArray.empty((total, *codec.size, codec.channels))
    rows = np.empty(total, np.int64)
    passed = np.empty(total, bool)
    excerpts: list[gallery.Gallery] = []
    for label in np.flatnonzero(quotas).tolist():
        first = int(quotas[:label].sum())
        own = slice(first, first + quotas[label])
        members = np.flatnonzero(latents.labels == label)
        rows[own] = members[torch.randperm(len(members), generator=generator)[: quotas[label]].numpy()]
        judged = []
        for start in range(own.start, own.stop, _AT_ONCE):
            part = slice(start, min(start + _AT_ONCE, own.stop))
            images[part] = codec.decode(decoding.render(label)(latents.values[rows[part]], generator))
            judged.append(decoding.score(len(work.releases), label, decoding.planes(images[part])))
            work.progress(Step("Decoding pictures", part.stop, total))
        scores, passed[own] = fmf.verdicts(judged, quotas[label], settings.fmf, generator)
        if len(excerpts) < gallery.MOST_GROUPS:
            shown = gallery.shown(scores, passed[own])
            pictures = images[first + shown]
            nearest = _nearest_public(pictures, decoding)
            excerpts.append(
                gallery.excerpt(REMAINDER, label, pictures, scores[shown], passed[own][shown], nearest)
            )

    kept = rows[passed]
    order = np.concatenate([kept, np.setdiff1d(np.arange(len(latents.labels)), kept)])
    sites = None if latents.sites is None else latents.sites[order]
    pictured = ImageSet(images, latents.labels[rows], samples.images.classes).where(passed)
    reordered = replace(latents, values=latents.values[order], labels=latents.labels[order], sites=sites)
    return Synthesis(pictured, total, gallery.join(excerpts), reordered)


def _nearest_public(pictures: NDArray[np.uint8], decoding: Decoding) -> NDArray[np.uint8]:
    distances = torch.cdist(decoding.codec.encode(pictures).flatten(1), decoding.public.flatten(1))
    return decoding.codec.decode(decoding.public[distances.argmin(1)])
