"""One holder of private images, and how it answers a job."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fedgen import release
from fedgen.config.base import FORMAT
from fedgen.config.data import ImageSpec
from fedgen.config.limits import Limits
from fedgen.config.migrations import upgrade_job
from fedgen.config.privacy import PrivacySettings
from fedgen.config.roster import Roster
from fedgen.config.settings import Job
from fedgen.data.images import ImageSet
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.errors import PrivacyError, ReleaseError
from fedgen.federation import stops
from fedgen.federation.consent import SiteKey, admit_roster, require_one_charge
from fedgen.federation.policy import (
    Refusal,
    admit_guarantee,
    admit_kind,
    admit_size,
    admit_work,
    afford,
    checked_start,
    require_as_strict,
    require_bundle,
)
from fedgen.federation.transport import Code
from fedgen.privacy.assumption import Assumption
from fedgen.privacy.budget import Budget
from fedgen.privacy.checkpoint import Checkpoint
from fedgen.privacy.ledger import Charge, Cost, Ledger, Order
from fedgen.privacy.plan import Plan
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.sharing import Contribution, Noise, Sender
from fedgen.public import store
from fedgen.strategies import allow, strategy_named
from fedgen.strategies.base import SiteWork, Strategy
from fedgen.threads import at_most_threads

FILE_JOB = "file-"


def _nothing(*_: object) -> None:
    """Do nothing."""


@dataclass(frozen=True)
class Site:
    """Only a simulated site may lack a `ledger` or `limits`.

    `on_step` takes the share of the training that is done. `on_paid` is called when a job is in the
    ledger, before any of it is computed or sent. A simulation can hand its sites a job that it has
    `planned`, so that their processes need not calibrate it again, the content of its `bundle`, and a
    `strategy` that has no name. `unfiltered` is the fingerprint of its images from before copies and those in
    the `pool` were left out.

    A deployed site has the guarantee that its owner `agreed` to, and the `findings` of its whole source. It
    may leave it to `encode` to give its images their features. `on_released` is called once a job's last
    release is stored. To share its noise, a site needs a `key` of its own.
    """

    name: str
    data: ImageSet
    ledger: Ledger | None = None
    device: str = "auto"
    on_step: Callable[[float], None] = _nothing
    limits: Limits | None = None
    federation: str = ""
    on_paid: Callable[[], None] = _nothing
    pool: ImageSet | None = None
    planned: tuple[Job, Plan] | None = None
    bundle: bytes = field(default=b"", repr=False)
    unfiltered: str = ""
    strategy: Strategy | None = None
    agreed: PrivacySettings | None = None
    findings: stops.Findings | None = None
    encode: Callable[[], ImageSet] | None = None
    on_released: Callable[[], None] = _nothing
    key: SiteKey | None = None

    @property
    def fingerprint(self) -> str:
        """By which the ledger knows its images. If a pool changed it, a new pool could probe for one."""
        return self.unfiltered or self.data.fingerprint()

    @property
    def has_released(self) -> bool:
        """Whether the last job for its federation is finished, and was on these images."""
        last = self.ledger.last_charge(self.federation, self.name) if self.ledger else None
        return last is not None and last.is_finished and last.fingerprint == self.fingerprint

    def training_data(self) -> ImageSet:
        return self.encode() if self.encode else self.data

    def read_job(self, text: bytes) -> Job:
        try:
            return Job.model_validate(upgrade_job(json.loads(text)))
        except (ValueError, RecursionError):
            raise Refusal(Code.BAD_JOB, "it does not follow the schema that this fedgen knows") from None

    def asked_job(self, job_id: str, text: bytes, round: int) -> Job:
        """A server that writes an earlier format can read only the releases that were stored in one."""
        job = self.read_job(text)
        if json.loads(text).get("format", 1) == FORMAT:
            return job
        charge = self.charge_for(job_id, job)
        if (
            self.ledger
            and charge
            and charge.job_format < FORMAT
            and self.ledger.stored(charge.order, round).exists()
        ):
            return job
        raise stops.Stop(
            "The server runs an older fedgen, which could not read this site's release. Nothing was spent; "
            "ask the coordinator to upgrade fedgen and repeat its command, and then repeat this one."
        )

    def answer(self, job_id: str, job: Job, round: int = 1, start: bytes = b"") -> bytes:
        if self.ledger is not None:
            return self.stored_answer(job_id, job, round, start).read_bytes()
        self.cost(job)
        return self._train(job_id, job, round, checked_start(job, self.name, round, start), Checkpoint())

    def stored_answer(self, job_id: str, job: Job, round: int = 1, start: bytes = b"") -> Path:
        if self.ledger is None:
            raise PrivacyError("A site without a ledger has nowhere to keep a release.")
        order, cost = self.admitted(job_id, job, round)
        tensors = checked_start(job, self.name, round, start)
        is_spent = round <= self.ledger.released(order) and not self.ledger.stored(order, round).exists()
        if job.rounds > 1 and is_spent:
            raise Refusal(Code.BAD_JOB, f"it goes back to round {round}")

        def compute(checkpoint: Checkpoint) -> bytes:
            self.on_paid()
            if (used := self.data.fingerprint()) != self.fingerprint:
                checkpoint = checkpoint.for_work(f"{used}/{round}")
            return self._train(job_id, job, round, tensors, checkpoint)

        approve = partial(self.approve, job)
        make = partial(self.ledger.release_once, order, cost, self.fingerprint, compute, approve, round)
        stored = self.key.answer_once(self.ledger, order, make) if job.roster and self.key else make()
        self.on_paid()
        if round == job.rounds:
            self.on_released()
        return stored

    def admitted(self, job_id: str, job: Job, round: int) -> tuple[Order, Cost]:
        """The job's order and cost, unless what the ledger has for it would break the owner's limits."""
        charge = self.charge_for(job_id, job)
        order = charge.order if charge else self.order(job_id, job)
        cost = self.cost(job)
        if self.ledger is None:
            return order, cost
        if job.roster and self.key:
            self.key.require_unanswered(self.ledger, order)
            require_one_charge(self.ledger, order, cost, self.fingerprint)
        if self.ledger.stored(order, round).exists():
            require_as_strict(self.ledger.charges(), order, cost)
        unused = self.ledger.unused_charge(order, cost)
        # The kit decides on the unit. The charge's own unit would tell the server whether people were found.
        if unused and self.agreed and job.privacy.unit != self.agreed.unit:
            admit_guarantee(self.agreed, job)
        if unused and self.limits and (cost.epsilon or 0) > (unused.cost.epsilon or 0):
            afford(self.limits, [one.cost for one in self.ledger.charges() if one != unused], cost)
        return order, cost

    def approve(self, job: Job, earlier: Sequence[Cost], cost: Cost) -> None:
        """Raise unless the job may be charged. The refusals come first, so that no stop can replace one."""
        if self.agreed:
            admit_guarantee(self.agreed, job)
        if self.limits:
            afford(self.limits, earlier, cost)
        if self.findings and self.ledger and self.limits:
            stops.require_none(self.findings, job.privacy, job.classes, self.ledger, self.limits)

    def order(self, job_id: str, job: Job) -> Order:
        return Order(federation=self.federation, site=self.name, job=job_id, settings=job.digest)

    def charge_for(self, job_id: str, job: Job) -> Charge | None:
        """A release that was written to a file for these settings and images also answers a server.

        Masked sums do not, since they are for one run.
        """
        if self.ledger is None:
            return None
        charges = self.ledger.charges_of(self.federation, self.name)
        by_id = [one for one in charges if one.order.job == job_id]
        as_files = [
            one
            for one in charges
            if one.order.job.startswith(FILE_JOB)
            and not job.roster
            and one.fingerprint == self.fingerprint
            and self.ledger.last_stored(one.order)
        ]
        return next((one for one in by_id + as_files if self.is_for(one, job)), None)

    def is_for(self, charge: Charge, job: Job) -> bool:
        """A job of an earlier format keeps the hash that it had then, so its release says which it was."""
        if charge.order.settings == job.digest:
            return True
        with suppress(ReleaseError):
            if self.ledger and (stored := self.ledger.last_stored(charge.order)):
                return release.open_release(stored).metadata.job.digest == job.digest
        return False

    def cost(self, job: Job) -> Cost:
        """What a job would cost, unless it is refused for what it is. No refusal depends on a record.

        Under `privacy.unit=auto` the cost's unit says whether people were found, and so it stays at the site.
        """
        if ImageSpec.of(self.data) != ImageSpec.of(job):
            raise Refusal(Code.BAD_JOB, "its classes, size or channels are not those that the site loaded")
        loaded = self.data.features and self.data.features.encoding
        if job.codec.is_encoder and job.codec.encoding != loaded:
            raise Refusal(Code.BAD_JOB, f"it needs {job.codec.encoding}, which is not what the site loaded")
        if self.limits:
            admit_kind(self.limits, job)
        if job.privacy.is_shared:
            admit_roster(job.roster, self.name, self.key, self.limits)
        # A site's owner has named this code by now, and a simulation's user named it in the settings.
        allow(job.strategy, job.denoiser.kind)
        if job.public.bundle and self.bundle:
            store.add_content(job.public.bundle, self.bundle)
        bundle = require_bundle(job)
        if self.limits:
            admit_size(self.limits, job)
        if bundle and bundle.fault:
            raise Refusal(Code.BAD_JOB, f"its bundle is unsound: {bundle.fault}")
        if job.needs_pool and self.pool is None:
            raise Refusal(Code.BAD_JOB, "it needs a pool of public images; name one with public.pool")
        plan = self._plan(job)
        if self.limits:
            admit_work(self.limits, job, plan)
        return Cost(
            strategy=job.strategy,
            rounds=job.rounds,
            unit=self.data.named_unit if job.privacy.unit == "auto" else job.privacy.unit,
            private=job.privacy.private,
            epsilon=plan.epsilon,
            delta=plan.delta,
            events=plan.events,
            stricter=self._stricter(job),
            sharing=self._assumption(job),
        )

    def as_answered(self, job: Job) -> Job:
        """With the owner's stricter ε, if any. Only the plan's noise follows from the difference."""
        if (epsilon := self._stricter(job)) is None:
            return job
        return job.model_copy(update={"privacy": job.privacy.model_copy(update={"epsilon": epsilon})})

    def _stricter(self, job: Job) -> float | None:
        epsilon = self.limits and self.limits.epsilon
        return epsilon if epsilon and epsilon < job.privacy.epsilon else None

    def _people(self, job: Job) -> Tensor | None:
        """The mechanisms are the same whether or not the data names anybody."""
        if not job.privacy.by_person:
            return None
        return torch.arange(len(self.data)) if self.data.people is None else torch.tensor(self.data.people)

    def _plan(self, job: Job) -> Plan:
        if self.planned and self.planned[0] == job:
            return self.planned[1]
        return strategy_named(job.strategy).plan(self.as_answered(job))

    def _noise(self, job: Job, roster: Roster) -> Noise:
        plan = strategy_named(job.strategy).plan(job) if self._stricter(job) else self._plan(job)
        return Noise.of(plan, roster.honest)

    def _assumption(self, job: Job) -> Assumption | None:
        return self._noise(job, job.roster).assumption(self._plan(job), job.roster) if job.roster else None

    def _contribution(self, job_id: str, job: Job) -> Contribution | None:
        if not (job.roster and self.key):
            return None
        sender = Sender(self.name, self.key.masking, job.roster, (self.federation, job_id, job.digest))
        layout = strategy_named(job.strategy).shared(job)
        return Contribution(layout, self._noise(job, job.roster), self._plan(job), sender)

    def _train(
        self, job_id: str, job: Job, round: int, start: dict[str, Tensor], checkpoint: Checkpoint
    ) -> bytes:
        strategy = self.strategy or strategy_named(job.strategy)
        repeatable = job.privacy.reproducible
        plan = self._plan(job)
        if repeatable:
            # A checkpoint holds no stream, so a job that must repeat itself starts again instead.
            stream = SecretStream.guessable(job.seed, f"{self.name}/{round}")
            checkpoint = Checkpoint()
        else:
            stream = SecretStream()
        keep_freed_memory()
        device = choose_device(self.device)
        budget = Budget(plan, stream, round, self._people(job), self._contribution(job_id, job))
        work = SiteWork(
            job,
            self.training_data(),
            budget,
            device,
            self.on_step,
            checkpoint,
            round,
            start,
            self.pool,
            bool(self.limits),
        )
        with at_most_threads(1 if repeatable else None):
            return release.pack(
                self.name,
                job,
                plan,
                strategy.site(work),
                round,
                job_id if job.roster else None,
                self._assumption(job),
            )
