"""A deployed site: its owner's data, ledger and limits, read and checked before it connects."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedgen import files
from fedgen.api.site_data import SiteData, checked_data, open_site
from fedgen.config.data import DataSettings, ImageSpec
from fedgen.config.limits import Limits
from fedgen.config.loading import changed, given_values, load_settings
from fedgen.config.privacy import PrivacySettings
from fedgen.config.settings import Job, Settings
from fedgen.data.images import ImageSet
from fedgen.data.names import identity
from fedgen.devices import choose_device
from fedgen.encoders import cache
from fedgen.encoders.features import forget
from fedgen.encoders.opening import open_encoder, owners_model
from fedgen.errors import FedgenError
from fedgen.federation import stops
from fedgen.federation.site import Site
from fedgen.federation.site_images import SiteImages, read_site_images
from fedgen.formatting import at_most, listing, unit_noun
from fedgen.privacy.ledger import MOST_FAILURES, Charge, Cost, Ledger, total
from fedgen.progress import Notice, Progress
from fedgen.public.opening import own_copy

_FEATURES = "features"
OWN_SETTINGS = (
    "data.file_column",
    "data.label_column",
    "data.range",
    "data.background",
    "data.unreadable",
    "data.pattern",
    "data.rename",
    "data.group",
    "data.window",
    "public.pool",
    "public.bundle",
    "codec.model",
    "device",
)


@dataclass(frozen=True)
class OwnData:
    """A ledger knows it by the first of its `fingerprints`, unless an earlier release charged it."""

    data: SiteData
    findings: stops.Findings
    fingerprints: tuple[str, ...]


def own_settings(overrides: Iterable[str]) -> Settings:
    """A deployed site chooses how its files are read and where it computes. The rest is the job's."""
    settings = load_settings(given := given_values(None, overrides))
    for key in given:
        if key not in OWN_SETTINGS:
            raise FedgenError(f"A site cannot set {key}; it may set {', '.join(OWN_SETTINGS)}.")
    return settings


def read_own_data(job: Job, source: str, overrides: Sequence[str], progress: Progress) -> OwnData:
    settings = changed(own_settings(overrides), ImageSpec.of(job).settings() | {"data.source": source})
    classes = set(map(identity, job.classes))
    for name in (settings.data.rename or {}).values():
        if name and identity(name) not in classes:
            remedy = f"give one of the job's classes, {listing(job.classes)}"
            raise FedgenError(f"data.rename gives the label {name!r}; {remedy}.")
    choose_device(settings.device)
    bundle = own_copy(settings, job.public.bundle)
    encoder = None
    if job.codec.weights:
        encoder = open_encoder(job.codec, owners_model(job.codec, overrides), progress)
    found = read_site_images(settings.data, progress)
    fingerprints = _fingerprints(found, job, settings.data)
    data = checked_data(found.images, job, settings, bundle, encoder, progress)
    return OwnData(data, found.findings, fingerprints)


def _fingerprints(found: SiteImages, job: Job, settings: DataSettings) -> tuple[str, ...]:
    """People that were only found mean nothing to a job for records, and did not to any earlier release."""
    images = found.as_read
    people = [images.people, None] if settings.finds_people else [images.people]
    if job.privacy.unit == "record":
        people.reverse()
    elif settings.has_no_people:
        people = [np.arange(len(images))]
    if found.former_people is not None:
        people.append(found.former_people)
    return images.fingerprints(people)


def open_deployed_site(
    name: str,
    federation: str,
    agreed: PrivacySettings,
    read: Callable[[], OwnData],
    ledger: Ledger,
    limits: Limits,
    progress: Progress,
    *,
    start_over: bool = False,
    dry_run: bool = False,
) -> Site:
    """Its owner has `agreed` to that guarantee. A `dry_run` encodes nothing, and cannot train."""
    ledger.verify()
    own = read()
    last = ledger.last_charge(federation, name)
    is_paid = last is not None and last.fingerprint in own.fingerprints
    fingerprint = last.fingerprint if last and is_paid else own.fingerprints[0]
    if last and not (last.is_finished or start_over):
        _refuse_paying_twice(last, fingerprint, limits)
    if not is_paid:
        stops.require_none(own.findings, agreed, own.data.images.classes, ledger, limits)

    site = replace(
        open_site(name, own.data, None, ledger),
        limits=limits,
        federation=federation,
        unfiltered=fingerprint,
        agreed=agreed,
        findings=own.findings,
        encode=partial(_encoded, own.data, ledger, progress),
        on_paid=_receipts(ledger, limits, progress),
        on_released=partial(_forget_features, own.data, ledger, progress),
    )
    if site.has_released:
        # It will most likely only send that release again, which needs no features.
        site.on_released()
        return site
    return site if dry_run else replace(site, data=site.training_data(), encode=None)


def _encoded(data: SiteData, ledger: Ledger, progress: Progress) -> ImageSet:
    """Features are as private as images, so they wait beside the ledger, and only until the release."""
    if data.encoder is None:
        return data.apart_from_pool().images
    ledger.make_folder(ledger.folder / _FEATURES)
    with cache.kept_in(ledger.folder / _FEATURES / "features.sqlite", progress):
        return data.apart_from_pool().encoded(progress).images


def _forget_features(data: SiteData, ledger: Ledger, progress: Progress) -> None:
    """Also those in the user's cache, which a simulation or an earlier release may have left there."""
    shutil.rmtree(ledger.folder / _FEATURES, ignore_errors=True)
    if data.encoder:
        forget(data.encoder, data.images.images, choose_device(data.device), progress)


def _refuse_paying_twice(unfinished: Charge, fingerprint: str, limits: Limits | None) -> None:
    """Found out later, these could become a refusal, and tell the server that the images have changed."""
    job = f"the unfinished job that was charged at {unfinished.time}"
    anew = "--start-over to be charged anew"
    if unfinished.cost.sharing:
        anew += ", for a new job that the coordinator must start for the whole roster"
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
        new = len(costs) > known
        known = len(costs)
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
    cost = costs[-1]
    epsilon, delta = total(costs)
    mixed = ""
    if len({one.unit for one in costs}) > 1:
        mixed = "; its jobs' units differ, so that holds only for a person with one image"
    guarantee = f"ε={at_most(cost.epsilon or 0)}, δ={cost.delta:g} for each {unit_noun(cost.unit)}"
    price = guarantee if cost.private else "ALL PRIVACY"
    assumed = f". {cost.sharing.sentence}" if cost.sharing and cost.private else ""
    return (
        f"this {cost.strategy} job costs {price}, which brings {ledger.path} to ε={at_most(epsilon)} of "
        f"{limits.max_epsilon:g} and δ={delta:g} of {limits.max_delta:g}{mixed}{assumed}"
    )
