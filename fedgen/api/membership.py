"""All that a site settles before it first connects, so that nothing it does later depends on a record."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fedgen import files
from fedgen.api.bundles import add_own_copy
from fedgen.api.encoders import open_encoder, owners_model, with_features
from fedgen.api.participation import Member, fetch_bundle, file_job
from fedgen.api.pool import read_pool
from fedgen.api.sizes import require_people, unit_counts, warn_of_small_classes, warn_of_the_unit
from fedgen.config.limits import Limits
from fedgen.config.loading import given_values, load_settings
from fedgen.config.settings import Job, Settings
from fedgen.data import sources
from fedgen.devices import choose_device
from fedgen.errors import FedgenError
from fedgen.federation.kits import SiteKit
from fedgen.federation.policy import afford
from fedgen.federation.site import Site
from fedgen.federation.transport import Connection, Outcome
from fedgen.formatting import at_most, counted
from fedgen.privacy import witness
from fedgen.privacy.ledger import Cost, Ledger, total
from fedgen.progress import Notice, Progress, Step

_WITNESS = "used.json"
# About this many records may, at worst, go unprotected.
_LOOSE_DELTA = 0.1
_OWN_SETTINGS = (
    *("data.file_column", "data.label_column", "data.range", "data.background", "data.unreadable"),
    *("data.group", "data.window", "public.pool", "public.bundle", "codec.model", "device"),
)


def join(
    kit: SiteKit,
    source: str,
    overrides: Iterable[str],
    limits: Limits,
    state: Path,
    progress: Progress,
    *,
    start_over: bool = False,
    dry_run: bool = False,
) -> Member:
    """After a `dry_run`, which encodes no image, the site can only be checked."""
    overrides, codec = tuple(overrides), kit.job.codec
    settings = own_settings(kit.job, source, overrides)
    choose_device(settings.device)
    add_own_copy(settings, kit.job.public.bundle)
    ledger, note = Ledger(files.user_path(state)), kit.folder / _WITNESS
    witness.check(note, ledger)
    require_people(kit.job, settings)
    encoder = open_encoder(codec, owners_model(codec, overrides), progress) if codec.is_encoder else None
    data = sources.read_for_training(settings.data, progress)
    warn_of_the_unit(data, kit.job, progress)
    pool = read_pool(settings.public.pool, kit.job, data, progress)
    if not start_over:
        _refuse_changed_images(kit, ledger, data.fingerprint())
    if encoder:
        data = with_features(data, encoder, settings.device, None if dry_run else progress)
    known = len(ledger.charges())

    def report(done: float) -> None:
        progress(Step("Training", done, 1))

    def record() -> None:
        nonlocal known
        costs = [charge.cost for charge in ledger.charges()]
        new, known = len(costs) > known, len(costs)
        if new:
            progress(Notice(f"Charged: {_bill(costs, ledger, limits)}."))
        try:
            witness.record(note, ledger)
        except files.WriteError:
            if new:
                progress(Notice(f"Warning: {kit.folder} is read-only, so a lost ledger would go unnoticed."))

    site = Site(kit.name, data, ledger, settings.device, report, limits, kit.federation, record, pool)
    return Member(kit, site, ledger, limits)


def _refuse_changed_images(kit: SiteKit, ledger: Ledger, fingerprint: str) -> None:
    """Found out later, this could become a refusal, and tell the server that the images have changed."""
    own = [
        one
        for one in ledger.charges()
        if (one.order.federation, one.order.site) == (kit.federation, kit.name)
    ]
    if own and own[-1].released < own[-1].cost.rounds and own[-1].fingerprint != fingerprint:
        raise FedgenError(
            f"The images are not those of the unfinished job that was charged at {own[-1].time}; "
            "give those again to finish it at no cost, or --start-over to be charged anew."
        )


def _bill(costs: Sequence[Cost], ledger: Ledger, limits: Limits) -> str:
    """The last of the `costs`, and their total."""
    cost, (epsilon, delta) = costs[-1], total(costs)
    units = {one.unit for one in costs}
    mixed = "; its jobs' units differ, so that holds only for a person with one image" * (len(units) > 1)
    price = f"ε={at_most(cost.epsilon or 0)}, δ={cost.delta:g}" if cost.private else "ALL PRIVACY"
    return (
        f"this {cost.strategy} job costs {price}, which brings {ledger.path} to "
        f"ε={at_most(epsilon)} of {limits.max_epsilon:g} and δ={delta:g} of {limits.max_delta:g}{mixed}"
    )


def own_settings(job: Job, source: str, overrides: Iterable[str]) -> Settings:
    """A site chooses how its files are read and where it computes. The rest is the job's."""
    given = given_values(None, overrides)
    load_settings(given)
    for key in given:
        if key not in _OWN_SETTINGS:
            raise FedgenError(f"A site cannot set {key}; it may set {', '.join(_OWN_SETTINGS)}.")
    facts = {"data.classes": job.classes, "data.size": job.size, "data.channels": job.channels}
    return load_settings(given | facts | {"data.source": source})


def check(member: Member, connection: Connection | None, progress: Progress) -> None:
    """Say what taking part would do, or raise what it would raise. Nothing is spent or refused."""
    site, data, limits = member.site, member.site.data, member.limits
    progress(Notice(f"Kit: sound, for {site.name} in the federation {member.kit.federation[:16]}."))
    held = f"{np.count_nonzero(data.counts())} of the {len(data.classes)} classes"
    whose = "" if data.people is None else f" of {counted(len(np.unique(data.people)), 'person', 'people')}"
    progress(Notice(f"Data: {counted(len(data), 'image')}{whose} in {held}."))
    if data.features:
        progress(Notice(f"Encoder: this site's copy works, and has the hash {member.kit.job.codec.weights}."))
    job, job_id, round = member.kit.job, file_job(member), 1
    if connection:
        found = connection.peek()
        progress(Notice("Connection: the server and this site accept each other's certificates."))
        if isinstance(found, Outcome):
            progress(Notice(f"Job: none is open; the server's last word to this site is '{found}'."))
            return
        job, (job_id, round) = (site.read_job(found.body), found.turn) if found else (job, ("", 1))
        fetch_bundle(member, job, connection, progress)

    cost, earlier = site.cost(job), [charge.cost for charge in member.ledger.charges()]
    if member.ledger.is_paid(site.order(job_id, job), cost, data.fingerprint(), round):
        progress(Notice("Budget: this job is in the ledger already, and costs nothing more."))
    else:
        afford(limits, earlier, cost)
        progress(Notice(f"Budget: {_bill([*earlier, cost], member.ledger, limits)}."))
    counts, unit = unit_counts(data, job), "people" if job.privacy.by_person else "images"
    if cost.delta * counts.sum() > _LOOSE_DELTA:
        progress(
            Notice(
                f"Warning: δ={cost.delta:g} is loose for {counts.sum():,.0f} {unit}; ask for a smaller one."
            )
        )
    warn_of_small_classes(counts[None], job, progress, alone=True)
