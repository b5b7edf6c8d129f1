"""Opening a site, for every grid: all is settled here, so that nothing it does later depends on a record."""

from dataclasses import dataclass, replace

import numpy as np

from fedgen import files
from fedgen.config.data import DataSettings, ImageSpec
from fedgen.config.settings import Job, Settings
from fedgen.data import sources
from fedgen.data.images import ImageSet
from fedgen.encoders.model import Encoder
from fedgen.encoders.opening import with_features
from fedgen.errors import FedgenError
from fedgen.federation.site import Site
from fedgen.formatting import counted
from fedgen.privacy.ledger import Ledger
from fedgen.progress import Notice, Progress
from fedgen.public.opening import is_among, warn_of_duplicates
from fedgen.runs.folder import is_run, read_run


@dataclass(frozen=True)
class SiteData:
    """Private images that have passed `checked_data`. An `encoder` is yet to be applied to them."""

    images: ImageSet
    pool: ImageSet | None
    device: str
    encoder: Encoder | None = None

    def encoded(self, progress: Progress | None) -> "SiteData":
        if self.encoder is None:
            return self
        images = with_features(self.images, self.encoder, self.device, progress)
        return replace(self, images=images, encoder=None)

    def apart_from_pool(self) -> "SiteData":
        """The pool stays as it is. Its pretraining has no noise, and would show what was taken out."""
        if not self.pool:
            return self
        return replace(self, images=self.images.where(~is_among(self.images, self.pool)))


def open_site(name: str, data: SiteData, progress: Progress | None, ledger: Ledger | None = None) -> Site:
    """Without `progress`, its images are only marked as encoded, and it cannot train on them."""
    images = data.apart_from_pool().encoded(progress).images
    unfiltered = data.images.fingerprint() if data.pool else ""
    return Site(name, images, ledger, data.device, pool=data.pool, unfiltered=unfiltered)


def checked_data(
    images: ImageSet, job: Job, own: Settings, bundle: str | None, encoder: Encoder | None, progress: Progress
) -> SiteData:
    if own.data.has_people and images.people is not None and 0 < len(np.unique(images.people)) == len(images):
        progress(Notice("Warning: data.group finds one image for each person; check that it names people."))
    pool = _read_pool(own.public.pool, job, progress)
    if pool and (both := int(is_among(images, pool).sum())):
        text = f"{counted(both, 'private image')} also in public.pool, which nothing protects"
        progress(Notice(f"Warning: leaving out {text}; do not change the pool, as that would show which."))
    warn_of_duplicates(bundle, images, progress)
    return SiteData(images, pool, own.device, encoder)


def _read_pool(source: str | None, job: Job, progress: Progress) -> ImageSet | None:
    """`public.pool`: labelled images that cost no privacy. A run's folder stands for its samples."""
    if source is None:
        return None
    if is_run(path := files.user_path(source)):
        if not (run := read_run(path)).synthetic.exists():
            raise FedgenError(f"The run in {path} has no synthetic images; give public.pool one that has.")
        cost = f"ε={run.settings.privacy.epsilon:g}" if run.settings.privacy.private else "NO privacy"
        progress(Notice(f"Warning: public.pool is a run with {cost}; on the same images, that adds up."))
        source = str(run.synthetic)
    settings = DataSettings(source=source, group="none", copies="keep", **ImageSpec.of(job)._asdict())
    try:
        return sources.read_for_training(settings, progress)
    except FedgenError as error:
        raise FedgenError(f"public.pool cannot be used. {error}") from error
