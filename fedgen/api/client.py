"""`fedgen client`: check a site, and answer one job over the network or into a file."""

import filecmp
import secrets
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from flwr.app import Context, RecordDict

from fedgen import files
from fedgen.api.deployed_site import bill, open_deployed_site, read_own_data
from fedgen.api.server import BUNDLE
from fedgen.config.limits import Limits
from fedgen.config.loading import differences
from fedgen.config.settings import Job
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.federation import messages
from fedgen.federation.client_app import handle
from fedgen.federation.grids.base import RUN_ID
from fedgen.federation.grids.flower_private import SERVER_NODE_ID, allow_messages
from fedgen.federation.kits import SiteKit
from fedgen.federation.policy import Refusal, admit_kind, require_as_strict
from fedgen.federation.site import FILE_JOB, Site
from fedgen.federation.stops import HOW_TO_NAME_PEOPLE, Stop
from fedgen.federation.transport import Code, Connection, Outcome, Task, UploadTooLarge
from fedgen.federation.transport.downloads import FileTooLarge
from fedgen.formatting import counted
from fedgen.privacy.ledger import Busy, Ledger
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
    site = replace(site, on_step=lambda done: progress(Step("Training", done, 1)))
    return Member(kit, site, ledger, limits)


def check(member: Member, connection: Connection | None, progress: Progress) -> bool:
    """Say what taking part would do, or raise what it would raise; False if it is done. Nothing is spent."""
    site, data, limits = member.site, member.site.data, member.limits
    progress(Notice(f"Kit: sound, for {site.name} in the federation {member.kit.federation[:16]}."))
    held = f"{np.count_nonzero(data.counts())} of the {len(data.classes)} classes"
    whose = "" if data.people is None else f" of {counted(len(np.unique(data.people)), 'person', 'people')}"
    progress(Notice(f"Data: {counted(len(data), 'image')}{whose} in {held}."))
    if member.kit.job.privacy.by_person:
        progress(Notice(_whom_it_protects(data)))
    if data.features:
        progress(Notice(f"Encoder: this site's copy works, and has the hash {member.kit.job.codec.weights}."))
    job, job_id, round = member.kit.job, file_job(member), 1
    if connection:
        found = connection.peek()
        progress(Notice("Connection: the server and this site accept each other's certificates."))
        if isinstance(found, Outcome):
            _require_stored(found, member)
            return False
        job, (job_id, round) = (site.read_job(found.body), found.turn) if found else (job, ("", 1))
        fetch_bundle(member, job, connection, progress)

    cost, earlier = site.cost(job), [charge.cost for charge in member.ledger.charges()]
    if member.ledger.stored(order := site.charged_order(job_id, job), round).exists():
        require_as_strict(member.ledger.charges(), order, cost)
    if member.ledger.is_paid(order, cost, site.fingerprint, round):
        progress(Notice("Budget: this job is in the ledger already, and costs nothing more."))
    else:
        site.approve(job, earlier, cost)
        progress(Notice(f"Budget: {bill([*earlier, cost], member.ledger, limits)}."))
    counts = unit_counts(data, job)
    unit = counted_unit(data, job)
    if cost.delta * counts.sum() > _LOOSE_DELTA:
        progress(
            Notice(
                f"Warning: δ={cost.delta:g} is loose for {counts.sum():,.0f} {unit}; ask for a smaller one."
            )
        )
    warn_of_small_classes(counts[None], site.as_answered(job), progress, alone=True, unit=unit)
    return True


def _whom_it_protects(data: ImageSet) -> str:
    if data.people is None:
        remedy = f"if anyone has several, {HOW_TO_NAME_PEOPLE}"
        return f"People: none are named, so the guarantee is for each image; {remedy}."
    if nameless := len(np.unique(data.people[data.people < 0])):
        return f"Warning: each file without an identifier counts as a person; there are {nameless:,}."
    return "People: every image names its person, and the guarantee is for each person."


def take_part(member: Member, connection: Connection, progress: Progress) -> None:
    """Return once the server has stored the site's release. One call answers one job at most."""
    answered: tuple[str, bytes] | None = None
    connection.advise(_whereabouts(member))
    idle = count(1)
    while not isinstance(found := connection.poll(), Outcome):
        if found is None:
            if next(idle) == _IDLE_POLLS and answered is None:
                progress(
                    Notice("The server has no job for this site; waiting, in case its run has not ended.")
                )
            continue
        if answered not in (None, (found.turn[0], found.body)):
            raise FedgenError(
                "The server has moved on to another job; repeat the command to take part in it."
            )
        if (start := _start(member, found, connection)) is None:
            time.sleep(1)
            continue
        if answered is None:
            _warn_of_another_job(member, found, progress)
            with suppress(Refusal):  # which is raised again, and told, below
                fetch_bundle(member, member.site.read_job(found.body), connection, progress)
        answered = found.turn[0], found.body
        release = _compute(member.site, found, start, connection)
        connection.advise(_whereabouts(member))
        try:
            connection.upload(found.id, release)
        except UploadTooLarge:
            _tell(connection, found, Code.TOO_LARGE)
            raise
    connection.advise("")
    _require_stored(found, member)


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
    if not (last and last.is_finished and (path := member.ledger.stored(last.order, last.released)).exists()):
        return ""
    return (
        f"This site's release is paid for and kept as {path}. "
        "The same command sends it to the same run at no "
        "cost, or the coordinator can give a copy of that file to `fedgen aggregate`."
    )


def _warn_of_another_job(member: Member, task: Task, progress: Progress) -> None:
    with suppress(Refusal):
        if changes := differences(member.kit.job, member.site.read_job(task.body)):
            progress(Notice(f"The server's job differs from the kit's in {', '.join(changes)}."))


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
    """Run the ClientApp. Of a refusal or a failure, the server learns a fixed code and nothing else."""
    allow_messages(RUN_ID)
    job_id, round = task.turn
    request = messages.job_message(_NODE, messages.Request(job_id, task.body, round, start))
    context = Context(RUN_ID, _NODE, {"site": site.name}, RecordDict(), run_config={})
    try:
        return messages.read_file(handle(site, request, context, by_path=True))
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
    site, job = member.site, member.kit.job
    if job.rounds > 1:
        raise FedgenError(
            f"The job has {job.rounds} rounds, which need a connection; leave out --release-to."
        )
    job_id = file_job(member)
    stored = member.ledger.stored(site.order(job_id, job))
    if path.exists():
        if not (path.is_file() and stored.exists() and filecmp.cmp(path, stored, shallow=False)):
            raise FedgenError(f"{path} exists, and fedgen will not overwrite it; choose another name.")
    else:
        files.require_writable(path)
    files.copy(site.stored_answer(job_id, job), path)


def file_job(member: Member) -> str:
    """The id of the last job with the kit's settings on these very images, or else a new id."""
    site, charges = member.site, member.ledger.charges()
    for charge in reversed(charges):
        if (charge.order, charge.fingerprint) == (
            site.order(charge.order.job, member.kit.job),
            site.fingerprint,
        ):
            return charge.order.job
    return f"{FILE_JOB}{len(charges)}"
