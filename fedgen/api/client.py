"""`fedgen client`: check a site, and answer one job over the network or into a file."""

import filecmp
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fedgen import files
from fedgen.api.deployed_site import bill, open_deployed_site, read_own_data
from fedgen.api.server import BUNDLE
from fedgen.config.limits import NO_ROSTER, Limits
from fedgen.config.loading import differences
from fedgen.config.roster import Roster
from fedgen.config.settings import Job
from fedgen.data.images import ImageSet
from fedgen.data.people import HOW_TO_NAME_PEOPLE
from fedgen.errors import FedgenError
from fedgen.federation import messages
from fedgen.federation.client_app import handle
from fedgen.federation.consent import SiteKey
from fedgen.federation.grids.base import RUN_ID, context_of
from fedgen.federation.grids.flower_private import SERVER_NODE_ID, allow_messages
from fedgen.federation.kits import SiteKit
from fedgen.federation.kits.manifests import ROSTER
from fedgen.federation.kits.rosters import what_is_trusted
from fedgen.federation.kits.signing import homes_of
from fedgen.federation.policy import Refusal, admit_kind
from fedgen.federation.site import FILE_JOB, Site
from fedgen.federation.stops import Stop
from fedgen.federation.transport import CHECKING, Code, Connection, Outcome, Task, UploadTooLarge
from fedgen.federation.transport.downloads import FileTooLarge
from fedgen.federation.transport.protocol import POLL_SECONDS
from fedgen.formatting import counted, listing
from fedgen.privacy.ledger import Busy, Cost, Ledger
from fedgen.privacy.masking import MaskingKey, public_keys
from fedgen.progress import Notice, Progress, Step
from fedgen.public import store
from fedgen.public.bundle import BundleError, read_bundle
from fedgen.public.opening import warn_of_duplicates
from fedgen.strategies.class_sizes import counted_unit, unit_counts, warn_of_small_classes

_NODE = SERVER_NODE_ID + 1
_BESIDE_WEIGHTS = 2**24
# About this many records may, at worst, go unprotected.
_LOOSE_DELTA = 0.1
_IDLE_POLLS = 10
_LARGEST_BASE = 10**9


@dataclass(frozen=True)
class Member:
    """A deployed site, with its data loaded and its ledger found sound."""

    kit: SiteKit
    site: Site
    ledger: Ledger
    limits: Limits
    start_over: bool = False


def join(
    kit: SiteKit,
    source: str,
    overrides: Iterable[str],
    limits: Limits,
    state: Path,
    progress: Progress,
    **options: bool,
) -> Member:
    """The `options` are those of `open_deployed_site`."""
    ledger = Ledger(files.user_path(state), kit.folder / "used.json")
    read = partial(read_own_data, kit.job, source, tuple(overrides), progress)
    site = open_deployed_site(
        kit.name, kit.federation, kit.job.privacy, read, ledger, limits, progress, **options
    )
    own = kit.credentials.own.key
    homes = homes_of(own.public_key(), ledger.folder, files.state_folder())
    key = SiteKey(MaskingKey.of(own), (kit.folder / "answered", *homes), is_foreign=not homes)
    site = replace(site, key=key, on_step=lambda done: progress(Step("Training", done, 1)))
    return Member(kit, site, ledger, limits, options.get("start_over", False))


def check(member: Member, connection: Connection | None, progress: Progress) -> bool:
    """Say what taking part would do, or raise what it would raise; False if it is done. Nothing is spent."""
    _describe(member, progress)
    if connection is None:
        _check_budget(member, *file_job(member), 1, progress)
        return True
    task = connection.peek()
    progress(Notice("Connection: the server and this site accept each other's certificates."))
    if isinstance(task, Outcome):
        _require_stored(task, member)
        return False
    job_id, round = task.turn if task else ("", 1)
    job = member.site.asked_job(job_id, task.body, round) if task else _kits_job(member)
    fetch_bundle(member, job, connection, progress)
    _check_budget(member, job_id, job, max(1, round), progress)
    return True


def _describe(member: Member, progress: Progress) -> None:
    kit = member.kit
    data = member.site.data
    progress(Notice(f"Kit: sound, for {kit.name} in the federation {kit.federation[:16]}."))
    held = f"{np.count_nonzero(data.counts())} of the {len(data.classes)} classes"
    whose = "" if data.people is None else f" of {counted(len(np.unique(data.people)), 'person', 'people')}"
    progress(Notice(f"Data: {counted(len(data), 'image')}{whose} in {held}."))
    if kit.job.privacy.by_person:
        progress(Notice(_whom_it_protects(data)))
    if data.features:
        progress(Notice(f"Encoder: this site's copy works, and has the hash {kit.job.codec.weights}."))


def _check_budget(member: Member, job_id: str, job: Job, round: int, progress: Progress) -> None:
    site = member.site
    if job.roster:
        by_file = job_id.startswith(FILE_JOB)
        for paragraph in what_is_trusted(
            job.roster, site.name, job_id.removeprefix(FILE_JOB) if by_file else None
        ):
            progress(Notice(paragraph))
    cost, is_paid = _approved(member, job_id, job, round)
    if is_paid:
        progress(Notice("Budget: this job is in the ledger already, and costs nothing more."))
    else:
        earlier = [charge.cost for charge in member.ledger.charges()]
        progress(Notice(f"Budget: {bill([*earlier, cost], member.ledger, member.limits)}."))
    counts = unit_counts(site.data, job)
    unit = counted_unit(site.data, job)
    if cost.delta * counts.sum() > _LOOSE_DELTA:
        warning = f"δ={cost.delta:g} is loose for {counts.sum():,.0f} {unit}; ask for a smaller one"
        progress(Notice(f"Warning: {warning}."))
    warn_of_small_classes(counts[None], site.as_answered(job), progress, alone=True, unit=unit)


def _approved(member: Member, job_id: str, job: Job, round: int) -> tuple[Cost, bool]:
    """The job's cost, and whether it is paid for. It raises all that answering would, before the charge."""
    site = member.site
    order, cost = site.admitted(job_id, job, round)
    if member.ledger.is_paid(order, cost, site.fingerprint, round):
        return cost, True
    _stop_for_a_needless_charge(member, job_id, job)
    site.approve(job, [charge.cost for charge in member.ledger.charges()], cost)
    return cost, False


def _stop_for_a_needless_charge(member: Member, job_id: str, job: Job) -> None:
    """For a job that is safe to answer, but whose charge would most likely be wasted."""
    if member.site.charge_for(job_id, job):
        return
    member.site.cost(job)  # a refusal comes first
    if member.limits.roster not in (None, NO_ROSTER) and not job.privacy.is_shared:
        raise Stop(
            "The server asks this site for local noise, although you have agreed to a roster; tell the "
            f"coordinator, or give --roster {NO_ROSTER} to answer so. Nothing was spent."
        )
    if job.roster:
        _require_own_budget(member, job.roster)
    # A file and a server have different runs, so neither's masked sums answer the other.
    last = member.ledger.last_charge(member.kit.federation, member.site.name)
    if not (job.roster and last and last.order.settings == job.digest) or member.start_over:
        return
    if (was_file := last.order.job.startswith(FILE_JOB)) != job_id.startswith(FILE_JOB):
        raise Stop(
            f"This site has paid for this roster's job {'by file' if was_file else 'over the network'}, and "
            "all of a roster answer in one way; keep to that, or give --start-over to pay again. "
            f"{_whereabouts(member)}"
        )


def _require_own_budget(member: Member, roster: Roster) -> None:
    """A peer's charge could use it up after the others have paid. So each site marks the folder."""
    folder, site = member.ledger.folder, member.site.name
    marks = folder / "rosters" / roster.fingerprint
    peers = (name for name in roster.sites if name != site)
    if others := [
        name for name in peers if (marks / name).exists() or homes_of(public_keys(roster)[name], folder)
    ]:
        raise Stop(
            f"{folder} also serves {listing(others)}, of the same roster; give each site a --state folder "
            "of its own. Nothing was spent."
        )
    member.ledger.make_folder(marks)
    files.write_bytes(marks / site, b"")


def _whom_it_protects(data: ImageSet) -> str:
    if data.people is None:
        remedy = f"if anyone has several, {HOW_TO_NAME_PEOPLE}"
        return f"People: none are named, so the guarantee is for each image; {remedy}."
    if nameless := len(np.unique(data.people[data.people < 0])):
        return f"Warning: each file without an identifier counts as a person; there are {nameless:,}."
    return "People: every image names its person, and the guarantee is for each person."


def take_part(member: Member, connection: Connection, progress: Progress) -> None:
    """Return once the server has stored the site's release. One call answers one job at most."""
    answered: Task | None = None
    checked: Task | None = None
    connection.advise(_whereabouts(member))
    idle_polls = 0
    while not isinstance(found := connection.poll(), Outcome):
        if found is None:
            idle_polls += 1
            if idle_polls == _IDLE_POLLS and answered is None:
                progress(
                    Notice("The server has no job for this site; waiting, in case its run has not ended.")
                )
            continue
        if answered and not _is_same_job(answered, found):
            raise FedgenError(
                "The server has moved on to another job; repeat the command to take part in it."
            )
        if found.turn[1] == CHECKING:
            if found != checked:
                _pass_checks(member, checked := found, connection, progress)
            connection.answer(found.id, Code.READY)
            time.sleep(POLL_SECONDS)
            continue
        if (start := _start(member, found, connection)) is None:
            time.sleep(1)
            continue
        if answered is None:
            with suppress(Refusal):  # which is raised again, and told, below
                job = member.site.read_job(found.body)
                if changes := differences(member.kit.job.with_roster(None), job.with_roster(None)):
                    progress(Notice(f"The server's job differs from the kit's in {', '.join(changes)}."))
                fetch_bundle(member, job, connection, progress)
                _stop_for_a_needless_charge(member, found.turn[0], job)
        answered = found
        release = _compute(member.site, found, start, connection)
        connection.advise(_whereabouts(member))
        try:
            connection.upload(found.id, release)
        except UploadTooLarge:
            _tell(connection, found, Code.TOO_LARGE)
            raise
    connection.advise("")
    _require_stored(found, member)


def _pass_checks(member: Member, task: Task, connection: Connection, progress: Progress) -> None:
    with _telling(connection, task):
        job = member.site.asked_job(task.turn[0], task.body, 1)
        fetch_bundle(member, job, connection, progress)
        _approved(member, task.turn[0], job, 1)
    if job.roster:
        progress(Notice("Ready. Nothing is charged until all of the roster are."))


def _require_stored(outcome: Outcome, member: Member) -> None:
    if outcome == Outcome.STORED:
        return
    text = "The server's checks rejected the release; ask the coordinator why."
    if outcome == Outcome.CLOSED:
        text = (
            "The server has finished collecting without this site; ask the coordinator to repeat its command "
            "on the same folder, with a higher server.quorum unless this site was added since."
        )
    raise FedgenError(f"{text} {_whereabouts(member)}".rstrip())


def _whereabouts(member: Member) -> str:
    """Of the site's last release for this federation, if it has one."""
    last = member.ledger.last_charge(member.kit.federation, member.site.name)
    path = member.ledger.last_stored(last.order) if last and last.is_finished else None
    if path is None:
        return ""
    return (
        f"This site's release is paid for and kept as {path}. "
        "The same command sends it to the same run at no "
        "cost, or the coordinator can give a copy of that file to `fedgen aggregate`."
    )


def _is_same_job(one: Task, other: Task) -> bool:
    return one.turn[0] == other.turn[0] and one.body == other.body


def fetch_bundle(member: Member, job: Job, connection: Connection, progress: Progress) -> None:
    """Unless it is here already. If it still is not, the site goes on to refuse the job."""
    if (name := job.public.bundle) is None or store.holds(name):
        return
    admit_kind(member.limits, job)
    target = store.place(name)
    arriving = target.with_name(f".{secrets.token_hex(8)}{files.PARTIAL}")
    try:
        if not connection.fetch(BUNDLE, arriving, 4 * member.limits.max_parameters + _LARGEST_BASE):
            return
        if store.name_of(arriving) == name:
            read_bundle(arriving)
            files.move(arriving, target)
            progress(Notice(f"Fetched the public bundle, which is kept as {target}."))
            warn_of_duplicates(name, member.site.data, progress)
        else:
            progress(Notice("Warning: the server sent another bundle than its job names."))
    except (BundleError, FileTooLarge) as error:
        progress(Notice(f"Warning: the server's bundle is not kept ({error})."))
    finally:
        arriving.unlink(missing_ok=True)


def _start(member: Member, task: Task, connection: Connection) -> bytes | None:
    """None if the server does not offer it yet."""
    if task.turn[1] == 1:
        return b""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "start")
        found = connection.fetch(task.id, path, 4 * member.limits.max_parameters + _BESIDE_WEIGHTS)
        return path.read_bytes() if found else None


def _compute(site: Site, task: Task, start: bytes, connection: Connection) -> Path:
    """Run the ClientApp."""
    allow_messages(RUN_ID)
    job_id, round = task.turn
    request = messages.job_message(_NODE, messages.Request(job_id, task.body, round, start))
    with _telling(connection, task):
        return Path(messages.read(handle(site, request, context_of(_NODE), by_path=True), "file", str))


@contextmanager
def _telling(connection: Connection, task: Task) -> Iterator[None]:
    """Of a refusal or a failure, the server learns a fixed code and nothing else."""
    try:
        yield
    except (files.WriteError, Busy, Stop):
        raise  # the owner can put these right and come back, so the server should go on waiting
    except Exception as error:
        _tell(connection, task, error.code if isinstance(error, Refusal) else Code.FAILED)
        raise


def _tell(connection: Connection, task: Task, code: Code) -> None:
    try:
        connection.answer(task.id, code)
    except FedgenError:
        return  # the site's own error matters more to its owner than a server that has gone


def release_to(member: Member, path: Path) -> None:
    """Write the release for the kit's job. One that this site has made for it already is used again."""
    site = member.site
    job_id, job = file_job(member)
    if job.rounds > 1:
        raise FedgenError(
            f"The job has {job.rounds} rounds, which need a connection; leave out --release-to."
        )
    _stop_for_a_needless_charge(member, job_id, job)
    charge = site.charge_for(job_id, job)
    stored = member.ledger.last_stored(charge.order) if charge else None
    if path.exists():
        if not (path.is_file() and stored and filecmp.cmp(path, stored, shallow=False)):
            raise FedgenError(f"{path} exists, and fedgen will not overwrite it; choose another name.")
    else:
        files.require_writable(path)
    files.copy(site.stored_answer(job_id, job), path)


def _kits_job(member: Member) -> Job:
    """With the kit's roster, unless the owner wants none. Local noise in its place would fail the others."""
    kit = member.kit
    listed = None if member.limits.roster == NO_ROSTER else kit.roster_file()
    if (
        listed is None
        and member.limits.roster != NO_ROSTER
        and (member.limits.roster or kit.job.privacy.is_shared)
    ):
        raise Stop(
            f"The kit has no {ROSTER}; ask the coordinator for it, or give --roster {NO_ROSTER} to add all "
            "the noise here. Nothing was spent."
        )
    return kit.job.with_roster(listed.roster if listed else None)


def file_job(member: Member) -> tuple[str, Job]:
    """The kit's job, and the id under which it is answered by file."""
    job = _kits_job(member)
    if not (job.roster and (listed := member.kit.roster_file())):
        return _file_id(member, job), job
    if listed.job != job.digest:
        raise Stop(
            f"{ROSTER} is for other settings than this kit's, or for another version of fedgen, so the sum "
            "would be unusable; ask the coordinator for the current kit.json. Nothing was spent."
        )
    return FILE_JOB + listed.run, job


def _file_id(member: Member, job: Job) -> str:
    """That of a charge that pays for the job on these very images, or else a new one."""
    site = member.site
    charges = member.ledger.charges_of(site.federation, site.name)
    alike = [charge for charge in charges if charge.fingerprint == site.fingerprint]
    for charge in alike:
        if site.is_for(charge, job):
            return charge.order.job
    for charge in alike:
        if member.ledger.unused_charge(charge.order, site.cost(job)):
            return charge.order.job
    return f"{FILE_JOB}{len(member.ledger.charges())}"
