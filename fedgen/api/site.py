"""Opening a site, for every grid: all is settled here, so that nothing it does later depends on a record."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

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
from fedgen.federation.site_images import read_site_images
from fedgen.formatting import at_most, counted
from fedgen.privacy.ledger import MOST_FAILURES, Charge, Cost, Ledger, total
from fedgen.progress import Notice, Progress
from fedgen.public.opening import is_among, own_copy, warn_of_duplicates
from fedgen.runs.folder import is_run, read_run

OWN_SETTINGS = (
    *("data.file_column", "data.label_column", "data.range", "data.background", "data.unreadable"),
    *("data.pattern", "data.group", "data.window", "public.pool", "public.bundle", "codec.model", "device"),
)


@dataclass(frozen=True)
class SiteData:
    """Private images that have passed `checked_data`. An `encoder` is yet to be applied to them.

    `weakness` says why a release of them would be useless, if so. `unfiltered` is as for a `Site`.
    """

    images: ImageSet
    pool: ImageSet | None
    device: str
    encoder: Encoder | None = None
    weakness: str | None = None
    unfiltered: str = ""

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
    fingerprint = data.unfiltered or data.images.fingerprint()
    if data.pool:
        # The pool stays as it is. Its pretraining has no noise, and would show what was taken out.
        data = replace(data, images=data.images.subset(np.flatnonzero(~is_among(data.images, data.pool))))
    last = ledger.last_charge(federation, name) if ledger else None
    if last and not (last.is_finished or start_over):
        _refuse_paying_twice(last, fingerprint, limits)
    is_paid = last and last.fingerprint == fingerprint
    if data.weakness and limits and not (limits.allow_weak_data or is_paid):
        raise FedgenError(f"{data.weakness}. Nothing was spent; --allow-weak-data would take part anyway.")
    data = data.encoded(None if dry_run else progress)
    site = Site(name, data.images, ledger, data.device, limits=limits, federation=federation)
    site = replace(site, pool=data.pool, unfiltered=fingerprint)
    return replace(site, on_paid=_receipts(ledger, limits, progress)) if ledger and limits else site


def read_own_data(job: Job, source: str, overrides: Iterable[str], progress: Progress) -> SiteData:
    """A deployed site chooses how its files are read and where it computes. The rest is the job's."""
    overrides, codec = tuple(overrides), job.codec
    load_settings(given := given_values(None, overrides))
    for key in given:
        if key not in OWN_SETTINGS:
            raise FedgenError(f"A site cannot set {key}; it may set {', '.join(OWN_SETTINGS)}.")
    settings = load_settings(given | ImageSpec.of(job).settings() | {"data.source": source})
    choose_device(settings.device)
    require_people(job, settings)
    bundle = own_copy(settings, job.public.bundle)
    encoder = open_encoder(codec, owners_model(codec, overrides), progress) if codec.is_encoder else None
    images, weakness = read_site_images(settings.data, progress)
    return replace(checked_data(images, job, settings, bundle, encoder, progress), weakness=weakness)


def checked_data(
    images: ImageSet, job: Job, own: Settings, bundle: str | None, encoder: Encoder | None, progress: Progress
) -> SiteData:
    _warn_of_the_unit(images, job, progress)
    pool = _read_pool(own.public.pool, job, progress)
    if pool and (both := int(is_among(images, pool).sum())):
        text = f"{counted(both, 'private image')} also in public.pool, which nothing protects"
        progress(Notice(f"Warning: leaving out {text}; do not change the pool, as that would show which."))
    warn_of_duplicates(bundle, None, {"private": images}, progress)
    return SiteData(images, pool, own.device, encoder)


def require_people(method: Method, settings: Settings) -> None:
    if method.privacy.unit == "group" and not settings.data.has_people:
        raise FedgenError(
            "privacy.unit=group needs to know whose each image is; "
            "set data.group to a table's column, a folder level such as 2, or PatientID."
        )


def _warn_of_the_unit(data: ImageSet, method: Method, progress: Progress) -> None:
    if data.people is None or not len(data):
        return
    if method.privacy.unit == "record":
        progress(Notice("Warning: this job protects each image, not each person; privacy.unit=group would."))
    elif len(np.unique(data.people)) == len(data):
        progress(Notice("Warning: data.group finds one image for each person; check that it names people."))


def _read_pool(source: str | None, job: Job, progress: Progress) -> ImageSet | None:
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
        return sources.read_for_training(settings, progress)
    except FedgenError as error:
        raise FedgenError(f"public.pool cannot be used. {error}") from error


def _refuse_paying_twice(unfinished: Charge, fingerprint: str, limits: Limits | None) -> None:
    """Found out later, these could become a refusal, and tell the server that the images have changed."""
    job, anew = f"the unfinished job that was charged at {unfinished.time}", "--start-over to be charged anew"
    if unfinished.fingerprint != fingerprint:
        raise FedgenError(
            f"The images are not those of {job}; give those to finish it at no cost, or {anew}."
        )
    if limits and unfinished.failures >= MOST_FAILURES:
        raise FedgenError(
            f"One charge covers {MOST_FAILURES} failures, as of {job}; mend the cause, and give {anew}."
        )
    if limits and (stricter := unfinished.cost.stricter) != limits.epsilon:
        is_idle = not stricter and (limits.epsilon or 0) >= 0.999 * (unfinished.cost.epsilon or 0)
        if not is_idle:
            again = f"give --epsilon {stricter:g}" if stricter else "leave out --epsilon"
            raise FedgenError(f"Another ε was chosen for {job}; {again} to finish it at no cost, or {anew}.")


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
