"""Opening a site, for every grid: all is settled here, so that nothing it does later depends on a record."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedgen import files
from fedgen.config.data import DataSettings, ImageSpec
from fedgen.config.limits import Limits
from fedgen.config.loading import given_values, load_settings
from fedgen.config.settings import Job, Method, Settings
from fedgen.data import sources
from fedgen.data.images import ImageSet
from fedgen.devices import choose_device
from fedgen.encoders.model import Encoder
from fedgen.encoders.opening import open_encoder, owners_model, with_features
from fedgen.errors import FedgenError
from fedgen.federation.site import Site
from fedgen.formatting import at_most, counted
from fedgen.privacy.ledger import Cost, Ledger, total
from fedgen.progress import Notice, Progress
from fedgen.public.bundle import marks_of
from fedgen.public.opening import own_copy, warn_of_duplicates
from fedgen.runs.folder import is_run, read_run

_OWN_SETTINGS = (
    *("data.file_column", "data.label_column", "data.range", "data.background", "data.unreadable"),
    *("data.pattern", "data.group", "data.window", "public.pool", "public.bundle", "codec.model", "device"),
)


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


def open_site(
    name: str,
    read: Callable[[], SiteData],
    progress: Progress,
    ledger: Ledger | None = None,
    limits: Limits | None = None,
    federation: str = "",
    *,
    start_over: bool = False,
    dry_run: bool = False,
) -> Site:
    """A deployed site has a `ledger` and `limits`. A `dry_run` encodes nothing, and cannot train."""
    if ledger:
        ledger.verify()
    data = read()
    if ledger and not start_over:
        _refuse_changed_images(ledger, federation, name, data.images)
    data = data.encoded(None if dry_run else progress)
    site = Site(name, data.images, ledger, data.device, limits=limits, federation=federation, pool=data.pool)
    return replace(site, on_paid=_receipts(ledger, limits, progress)) if ledger and limits else site


def read_own_data(job: Job, source: str, overrides: Iterable[str], progress: Progress) -> SiteData:
    """A deployed site chooses how its files are read and where it computes. The rest is the job's."""
    overrides, codec = tuple(overrides), job.codec
    load_settings(given := given_values(None, overrides))
    for key in given:
        if key not in _OWN_SETTINGS:
            raise FedgenError(f"A site cannot set {key}; it may set {', '.join(_OWN_SETTINGS)}.")
    settings = load_settings(given | ImageSpec.of(job).settings() | {"data.source": source})
    choose_device(settings.device)
    require_people(job, settings)
    bundle = own_copy(settings, job.public.bundle)
    encoder = open_encoder(codec, owners_model(codec, overrides), progress) if codec.is_encoder else None
    images = sources.read_for_training(settings.data, progress)
    return checked_data(images, job, settings, bundle, encoder, progress)


def checked_data(
    images: ImageSet, job: Job, own: Settings, bundle: str | None, encoder: Encoder | None, progress: Progress
) -> SiteData:
    _warn_of_the_unit(images, job, progress)
    pool = _read_pool(own.public.pool, job, images, progress)
    warn_of_duplicates(bundle, None, {"private": images}, progress)
    return SiteData(images, pool, own.device, encoder)


def require_people(method: Method, settings: Settings) -> None:
    if method.privacy.unit == "group" and not settings.data.has_people:
        raise FedgenError(
            "privacy.unit=group needs to know whose each image is; "
            "set data.group to a table's column, a folder level such as 2, or PatientID."
        )


def _warn_of_the_unit(data: ImageSet, method: Method, progress: Progress) -> None:
    if data.people is None:
        return
    if method.privacy.unit == "record":
        progress(Notice("Warning: this job protects each image, not each person; privacy.unit=group would."))
    elif len(np.unique(data.people)) == len(data):
        progress(Notice("Warning: data.group finds one image for each person; check that it names people."))


def _read_pool(source: str | None, job: Job, private: ImageSet, progress: Progress) -> ImageSet | None:
    """`public.pool`: labelled images that cost no privacy. A run's folder stands for its samples."""
    if source is None:
        return None
    if is_run(path := files.user_path(source)):
        if not (run := read_run(path)).synthetic.exists():
            raise FedgenError(f"The run in {path} has no synthetic images; give public.pool one that has.")
        cost = f"ε={run.settings.privacy.epsilon:g}" if run.settings.privacy.private else "NO privacy"
        progress(Notice(f"public.pool is a run with {cost}; on the same images, that adds up."))
        source = str(run.synthetic)
    settings = DataSettings(source=source, **ImageSpec.of(job)._asdict())
    try:
        pool = sources.read_for_training(settings, progress)
    except FedgenError as error:
        raise FedgenError(f"public.pool cannot be used. {error}") from error
    if both := int(torch.isin(marks_of(pool.images), marks_of(private.images)).sum()):
        raise FedgenError(
            f"public.pool has {counted(both, 'private image')}, which nothing protects; take those out."
        )
    return pool


def _refuse_changed_images(ledger: Ledger, federation: str, site: str, images: ImageSet) -> None:
    """Found out later, this could become a refusal, and tell the server that the images have changed."""
    own = [one for one in ledger.charges() if (one.order.federation, one.order.site) == (federation, site)]
    if own and own[-1].released < own[-1].cost.rounds and own[-1].fingerprint != images.fingerprint():
        raise FedgenError(
            f"The images are not those of the unfinished job that was charged at {own[-1].time}; "
            "give those again to finish it at no cost, or --start-over to be charged anew."
        )


def _receipts(ledger: Ledger, limits: Limits, progress: Progress) -> Callable[[], None]:
    """Gives a function that tells the owner of each new charge, and keeps the ledger's marker current."""
    known = len(ledger.charges())

    def record() -> None:
        nonlocal known
        costs = [charge.cost for charge in ledger.charges()]
        new, known = len(costs) > known, len(costs)
        if new:
            progress(Notice(f"Charged: {bill(costs, ledger, limits)}."))
        try:
            ledger.update_marker()
        except files.WriteError:
            if new:
                progress(
                    Notice(f"Warning: {ledger.marker} is read-only, so a lost ledger would go unnoticed.")
                )

    return record


def bill(costs: Sequence[Cost], ledger: Ledger, limits: Limits) -> str:
    """The last of the `costs`, and their total."""
    cost, (epsilon, delta) = costs[-1], total(costs)
    units = {one.unit for one in costs}
    mixed = "; its jobs' units differ, so that holds only for a person with one image" * (len(units) > 1)
    price = f"ε={at_most(cost.epsilon or 0)}, δ={cost.delta:g}" if cost.private else "ALL PRIVACY"
    return (
        f"this {cost.strategy} job costs {price}, which brings {ledger.path} to "
        f"ε={at_most(epsilon)} of {limits.max_epsilon:g} and δ={delta:g} of {limits.max_delta:g}{mixed}"
    )
