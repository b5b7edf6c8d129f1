"""The magnitudes in a release, and the scores that Fourier Magnitude Filtering takes from them."""

import math

import torch
from torch import Tensor

from fedgen import fmf
from fedgen.codecs.planes import Planes, planes_of
from fedgen.config.settings import Job
from fedgen.data.images import resized
from fedgen.data.spool import Array, view
from fedgen.diffusion import moments
from fedgen.formatting import counted
from fedgen.progress import Notice
from fedgen.strategies.base import ServerWork, SiteWork
from fedgen.strategies.feddiff import class_means
from fedgen.strategies.sampling import Counts, Score

# The most that a record's logarithms differ from the usual ones, as a root mean square.
_DEVIATION = 2.0


class Spectra:
    """The paper's: a mean for each frequency, to which a site's own samples are compared."""

    is_required = True

    def __init__(self, job: Job) -> None:
        self.planes = planes_of(job)
        self.grid = Planes(job.codec, self.planes.shape[1:], job.channels)
        self.width = math.prod(self.planes.shape)

    def planes_of(self, images: Array) -> Tensor:
        """Images of any size are reduced as a bundle's are, which dampens the highest octave alike."""
        return self.grid.encode(resized(images, self.grid.size))

    def measure(self, work: SiteWork, counts: Tensor) -> Tensor:
        classes = work.by_class("magnitudes", torch.arange(len(work.data)))

        def encoded(rows: Tensor) -> Tensor:
            return self.planes.encode(view(work.data.images, rows.numpy()))

        return torch.stack(
            [
                fmf.mean_magnitudes(classes[label].map(encoded, self.width), float(counts[label]), self.width)
                for label in work.present(counts)
            ]
        )

    def scores(self, work: ServerWork, counts: Counts) -> Score:
        def score(site: int, label: int, planes: Tensor) -> Tensor | None:
            if site == len(work.releases):
                return None
            reference = work.releases[site].row("magnitudes", label)
            return fmf.distances(planes, reference, shortfall=work.settings.fmf.score == "shortfall")

        return score


class Bands(Spectra):
    """For an encoder, whose classes may have a few dozen records: a mean for each octave, over all sites.

    The earliest releases without previews have none.
    """

    is_required = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.width = fmf.band_count(self.grid.shape)
        self.clip_norm = _DEVIATION * math.sqrt(self.width)

    def measure(self, work: SiteWork, counts: Tensor) -> Tensor:
        rows = torch.empty(len(work.data), self.width)
        for part in torch.arange(len(rows)).split(self.grid.at_once):
            rows[part] = fmf.bands(
                fmf.magnitudes(self.planes_of(work.data.images[part.numpy()])), self.grid.shape
            )
        classes = work.by_class("magnitudes", rows)
        means = [classes[label].sum(self.clip_norm, 1.0) / counts[label] for label in work.present(counts)]
        return torch.stack(means).float()

    def scores(self, work: ServerWork, counts: Counts) -> Score:
        if lacking := sum(bool(one.modelled) and "magnitudes" not in one.shapes for one in work.releases):
            cause = f"The releases of {counted(lacking, 'site')} hold no Fourier magnitudes"
            work.progress(Notice(f"{cause}, so the classes that only they have are not filtered."))
        found = class_means.pooled(work, "magnitudes", counts, self.clip_norm, self.clip_norm)
        references = {}
        if found:
            means = torch.stack([one.mean for one in found.values()])
            noises = torch.tensor([one.noise for one in found.values()])
            common = (1 / (noises**2 + 1e-4)).log().softmax(0) @ means
            groups = torch.zeros(self.width, dtype=torch.long)
            for label, one in found.items():
                references[label] = common + moments.shrunk(one.mean - common, one.noise, groups)

        def score(site: int, label: int, planes: Tensor) -> Tensor | None:
            if label not in references:
                return None
            return (fmf.bands(fmf.magnitudes(planes), self.grid.shape) - references[label]).norm(dim=1)

        return score
