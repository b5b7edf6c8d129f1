"""The server's half for generators: sample each in proportion to its site's noised counts, then filter."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgen import fmf
from fedgen.classifier.choice import reads_latents
from fedgen.codecs.base import Codec, Decoded, Render, VectorCodec
from fedgen.codecs.planes import planes_of
from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet
from fedgen.formatting import counted
from fedgen.progress import Notice, Step
from fedgen.strategies import gallery
from fedgen.strategies.base import Latents, ServerWork, Synthesis
from fedgen.strategies.weighting import apportion, is_balancing

# A classifier that reads pixels has more to learn than one that reads latents.
_PICTURES_PER_RECORD, _RECORDS_PER_PERSON = 2, 4
_FEWEST_SAMPLES, _MOST_SAMPLES = 24_000, 100_000
# In a separable codec, few records can give classes that differ by less than so few samples would err.
_FEWEST_IF_SEPARABLE = 72_000
_VALUES_AT_ONCE = 2**20
_PICTURE_BYTES = 2**28
# The pictures beside an encoder's features are for looking at.
_SMALL_PICTURES = 2000
# Latents are held in half precision, whatever a site's generator gives.
_LARGEST_VALUE = 1000.0
# In units of a codec's `longest`.
_LONGEST = 1.5
REMAINDER = "(several sites)"


# Sites×classes, perhaps with one more row for what only several sites together can model.
Counts = NDArray[np.float64]
# Gives so many latents.
Draw = Callable[[int, torch.Generator], Tensor]


@dataclass(frozen=True)
class Sampler:
    """Of one site's class. `render` replaces the codec's own."""

    draw: Draw
    render: Render | None = None


# From the index of a site and a label.
Load = Callable[[int, int], Sampler]
# From a site, a label and samples' planes to their distances from its magnitudes, if it has any.
Score = Callable[[int, int, Tensor], Tensor | None]


def sample_sites(
    work: ServerWork, codec: Codec, counts: Counts, load: Load, score: Score | None = None
) -> Synthesis:
    """Without a `score`, nothing is filtered."""
    settings = work.settings
    job = work.settings.job()
    for notice, sites in Counter(one.notice for one in work.releases if one.notice).items():
        work.progress(Notice(f"At {counted(sites, 'site')}, {notice}."))
    per_record = 1 if reads_latents(settings, codec) else _PICTURES_PER_RECORD
    total = sample_count(settings, codec, per_record * counts.sum())
    totals = counts.sum(axis=0)
    quotas = apportion(counts / totals.clip(1e-9) if is_balancing(settings, totals) else counts, total)
    generator = torch.Generator().manual_seed(settings.seed)
    largest = set(np.argsort(-quotas, axis=None, kind="stable")[: gallery.MOST_GROUPS].tolist())
    collected = _Collection(work, codec, total)
    grid = planes_of(job)
    excerpts = []
    drawn = 0
    for label, site in np.argwhere(quotas.T).tolist():
        sampler = load(site, label)
        parts = []
        for part in torch.empty(quotas[site, label]).split(max(1, _VALUES_AT_ONCE // math.prod(codec.shape))):
            parts.append(_bounded(sampler.draw(len(part), generator), codec))
            work.progress(Step("Sampling", drawn + sum(map(len, parts)) / 2, total))
        latents = torch.cat(parts)
        render = sampler.render or codec.render
        batches = latents.split(max(1, _VALUES_AT_ONCE // math.prod(grid.shape)))
        judged = (
            [score(site, label, codec.as_planes(batch, grid).cpu()) for batch in batches] if score else []
        )
        # Each site's class is filtered by itself, so that the filter keeps the proportions.
        scores, passed = fmf.verdicts(judged, len(latents), settings.fmf, generator)
        # A roster's total is in the samples of each of its sites.
        origin = site if site < len(work.releases) and not work.releases[site].total else len(work.releases)
        collected.add(latents[torch.from_numpy(passed)], label, origin, render, generator)
        if len(collected.images) and site * len(job.classes) + label in largest:
            shown = gallery.shown(scores, passed)
            images = codec.picture_codec.decode(render(latents[shown], generator))
            name = work.releases[site].metadata.site if site < len(work.releases) else REMAINDER
            excerpts.append(gallery.excerpt(name, label, images, scores[shown], passed[shown]))
        drawn += len(latents)
        work.progress(Step("Sampling", drawn, total))
    return collected.synthesis(drawn, gallery.join(excerpts) if excerpts else None)


def _bounded(latents: Tensor, codec: Codec) -> Tensor:
    """The classifier standardises all sites' latents together, so one site's must not dwarf the others."""
    finite = latents.nan_to_num().clamp(-_LARGEST_VALUE, _LARGEST_VALUE)
    return finite.renorm(2, 0, _LONGEST * codec.longest) if isinstance(codec, VectorCodec) else finite


class _Collection:
    """The filtered latents, and the pictures of as many as are to be stored, which come first.

    Where those are not all, a classifier that reads pixels needs the others too, in their compact form.
    """

    def __init__(self, work: ServerWork, codec: Codec, total: int) -> None:
        self.codec = codec
        self.classes = work.settings.job().classes
        fitting = _most_pictures(work.settings, codec)
        self.share = min(1.0, fitting / total / (1 - work.settings.fmf.drop))
        self.images = np.empty((min(total, fitting), *codec.size, codec.channels), dtype=np.uint8)
        self.latents = torch.empty(total, *codec.shape, dtype=torch.float16)
        self.labels, self.sites = np.empty((2, total), dtype=np.int64)
        needs_all = total > fitting > 0 and not reads_latents(work.settings, codec)
        self.rendered = self.latents.new_empty(total, *codec.picture_codec.shape) if needs_all else None
        self.pictured = 0
        self.kept = 0
        self.has_picture = np.zeros(total, dtype=bool)

    def add(self, latents: Tensor, label: int, site: int, render: Render, generator: torch.Generator) -> None:
        places = torch.arange(self.kept, self.kept + len(latents))
        pictures = self.codec.picture_codec
        self.latents[places] = latents.cpu().half()
        self.labels[places.numpy()] = label
        self.sites[places.numpy()] = site
        self.kept += len(latents)
        wanted = min(len(self.images), round(self.share * self.kept)) - self.pictured
        self.has_picture[places[:wanted].numpy()] = True
        needed = len(latents) if self.rendered is not None else min(wanted, len(latents))
        at_once = max(1, _VALUES_AT_ONCE // math.prod(pictures.shape))
        for start in range(0, needed, at_once):
            part = slice(start, min(start + at_once, needed))
            rendered = render(latents[part], generator)
            if self.rendered is not None:
                self.rendered[places[part]] = rendered.cpu().half()
            images = pictures.decode(rendered[: max(0, wanted - start)])
            self.images[self.pictured : self.pictured + len(images)] = images
            self.pictured += len(images)

    def synthesis(self, drawn: int, shown: gallery.Gallery | None) -> Synthesis:
        order = np.argsort(~self.has_picture[: self.kept], kind="stable")
        labels = self.labels[order]
        pictures = None if self.rendered is None else Decoded(self.codec.picture_codec, self.rendered[order])
        images = ImageSet(self.images[: self.pictured], labels[: self.pictured], self.classes)
        latents = Latents(self.latents[order], labels, pictures, self.sites[order])
        return Synthesis(images, drawn, shown, latents)


def _most_pictures(settings: Settings, codec: Codec) -> int:
    """To store. A decoder draws its own afterwards."""
    if settings.has_decoder or not settings.codec.has_pictures:
        return 0
    fitting = _PICTURE_BYTES // (math.prod(codec.size) * codec.channels)
    return settings.sampling.pictures or (min(fitting, _SMALL_PICTURES) if codec.separable else fitting)


def sample_count(settings: Settings, codec: Codec, records: float) -> int:
    # How many records a person has is not released. Under the unit `auto`, it may be one.
    privacy = settings.privacy
    records *= _RECORDS_PER_PERSON if privacy.by_person and privacy.unit == "group" else 1
    fewest = _FEWEST_IF_SEPARABLE if codec.separable else _FEWEST_SAMPLES
    return settings.sampling.count or int(
        min(max(records, fewest), _MOST_SAMPLES) * math.sqrt(settings.effort)
    )
