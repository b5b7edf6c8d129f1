"""A site's spending on disk: charged before any mechanism runs, and never computed twice.

The folder is the site's own. Its fingerprints come from private data, and are never sent.
"""

import hashlib
import json
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from filelock import FileLock, Timeout
from pydantic import ValidationError

from fedgen import files
from fedgen.config import base
from fedgen.errors import FedgenError, PrivacyError
from fedgen.privacy.accounting.events import Event, Frozen
from fedgen.privacy.assumption import Assumption

if TYPE_CHECKING:
    from fedgen.privacy.checkpoint import Checkpoint

FORMAT = 2
# The server sees an attempt fail, and how long it took. So one charge pays for only so many failures.
MOST_FAILURES = 3
# Noise is calibrated to a few thousandths, so what two plans for one ε spend differs by less than this.
_CALIBRATION = 1.01


class Order(Frozen):
    """Who asked for what. `settings` is a hash of the job's settings."""

    federation: str
    site: str
    job: str
    settings: str


class Cost(Frozen):
    """`epsilon` is None with privacy off. `private` is false then, and with seeded noise.

    `stricter` is the ε that the site's owner chose in place of the job's. With shared noise, `sharing` has
    what the guarantee assumes.
    """

    strategy: str
    unit: str
    rounds: int = 1
    private: bool
    epsilon: float | None
    delta: float
    events: tuple[Event, ...]
    stricter: float | None = None
    sharing: Assumption | None = None

    def rounded(self) -> object:
        """For comparing costs: on another machine, the accountant's last digits differ."""
        return json.loads(self.model_dump_json(), parse_float=lambda text: f"{float(text):.7g}")

    def is_within(self, other: "Cost") -> bool:
        """Whether its guarantee is no weaker, up to the calibration's precision."""
        is_alike = (self.unit, self.sharing) == (other.unit, other.sharing) and self.private >= other.private
        most = (other.epsilon or math.inf) * _CALIBRATION
        return is_alike and (self.epsilon or math.inf) <= most and self.delta <= other.delta


class Charge(Frozen):
    """`released` is the last round whose release may have left the site, and `sha256` has each one's hash.

    The order's hash is of the job as it was written in `job_format`.
    """

    order: Order
    cost: Cost
    fingerprint: str
    time: str
    released: int = 0
    sha256: tuple[str, ...] = ()
    failures: int = 0
    job_format: int = 1

    @property
    def is_finished(self) -> bool:
        return self.released >= self.cost.rounds


class Marker(Frozen):
    """used.json."""

    format: Literal[1] = 1
    ledger: str
    charges: int
    releases: int


class LedgerFile(Frozen):
    format: int = FORMAT
    id: str
    charges: tuple[Charge, ...]

    def marker(self) -> Marker:
        releases = sum(charge.released for charge in self.charges)
        return Marker(ledger=self.id, charges=len(self.charges), releases=releases)


def total(costs: Sequence[Cost]) -> tuple[float, float]:
    """ε and δ add up plainly, because the server may choose a job after seeing the earlier releases."""
    bounded = [cost for cost in costs if cost.epsilon is not None]
    return math.fsum(cost.epsilon or 0 for cost in bounded), math.fsum(cost.delta for cost in bounded)


# Raises unless the new cost may be added to the earlier ones.
Approve = Callable[[Sequence[Cost], Cost], None]


class Ledger:
    """The `marker` lies apart from the folder, and shows if the ledger is lost or rolled back."""

    def __init__(self, folder: Path, marker: Path | None = None) -> None:
        self.folder = folder
        self.marker = marker
        self.path = folder / "ledger.json"

    def read(self) -> LedgerFile | None:
        """None for a ledger that was never charged."""
        if not self.path.exists():
            if any(self.folder.glob("jobs/*/*.safetensors")):
                raise PrivacyError(f"The ledger {self.path} is missing, but its jobs are there; restore it.")
            return None
        try:
            text = self.path.read_bytes()
            if not 1 <= (version := files.Versioned.model_validate_json(text).format) <= FORMAT:
                raise PrivacyError(f"The ledger {self.path} has format {version}; install a newer fedgen.")
            return LedgerFile.model_validate_json(text)
        except ValidationError as error:
            raise PrivacyError(f"The ledger {self.path} is damaged; restore it from a backup.") from error

    def charges(self) -> tuple[Charge, ...]:
        return content.charges if (content := self.read()) else ()

    def verify(self) -> None:
        """Raise if the ledger is damaged, or is not the one that the marker last saw."""
        content = self.read()
        if not (self.marker and self.marker.exists()):
            return
        try:
            before = Marker.model_validate_json(self.marker.read_bytes())
        except ValidationError as error:
            raise PrivacyError(f"{self.marker} is damaged or from a newer fedgen; restore it.") from error
        if content is None or content.id != before.ledger:
            raise PrivacyError(
                f"{self.marker} shows that this site has been used, but its ledger is not in {self.folder}; "
                "give --state the folder that it was used with, or restore that from a backup."
            )
        now = content.marker()
        if now.charges < before.charges or now.releases < before.releases:
            raise PrivacyError(
                f"The ledger {self.path} lacks charges or releases that {self.marker} has seen; "
                "restore a newer backup."
            )

    def update_marker(self) -> None:
        if self.marker and (content := self.read()):
            files.write_json(self.marker, content.marker().model_dump())

    def stored(self, order: Order, round: int = 1) -> Path:
        key = hashlib.sha256(order.model_dump_json().encode()).hexdigest()[:32]
        return self.folder / "jobs" / key / f"release.{round}.safetensors"

    def last_stored(self, order: Order) -> Path | None:
        """The release of whichever round is kept."""
        return next(self.stored(order).parent.glob("release.*.safetensors"), None)

    def charges_of(self, federation: str, site: str) -> list[Charge]:
        """The latest first."""
        charges = reversed(self.charges())
        return [one for one in charges if one.order.federation == federation and one.order.site == site]

    def last_charge(self, federation: str, site: str) -> Charge | None:
        return next(iter(self.charges_of(federation, site)), None)

    def unused_charge(self, order: Order, cost: Cost) -> Charge | None:
        """A charge of an earlier format for this job's id, which has bought nothing yet and covers `cost`.

        Its hash cannot tell which job it was for. That does no harm, since no value of that job has left.
        """
        charges = [one for one in self.charges_of(order.federation, order.site) if one.order.job == order.job]
        if not charges or (last := charges[0]).job_format == base.FORMAT:
            return None
        is_unused = not (last.released or self.last_stored(last.order)) and last.failures < MOST_FAILURES
        return last if is_unused and cost.is_within(last.cost) else None

    def released(self, order: Order) -> int:
        """The last round of `order` that may have left, under any charge."""
        return max((charge.released for charge in self.charges() if charge.order == order), default=0)

    def is_paid(self, order: Order, cost: Cost, fingerprint: str, round: int = 1) -> bool:
        """Whether answering `order` would cost nothing more."""
        if self.stored(order, round).exists() or self.unused_charge(order, cost):
            return True
        return _is_open(self.charges(), order, cost, fingerprint, round)

    def release_once(
        self,
        order: Order,
        cost: Cost,
        fingerprint: str,
        compute: Callable[["Checkpoint"], bytes],
        approve: Approve | None = None,
        round: int = 1,
    ) -> Path:
        """The answer to `order`: the stored one, or a new one, charged first and stored before it leaves.

        Computing again after a crash costs nothing more, because no value of the first attempt has left.
        The server does see that it failed, so `compute` must not fail for what the records or the noise are.
        One charge covers each `round` once, in rising order; going back is a new charge.
        """
        from fedgen.privacy.checkpoint import Checkpoint  # brings torch, which reading a ledger does without

        stored = self.stored(order, round)
        saved = self._checkpoint(order)
        work: dict[str, Any] = {
            "order": order,
            "cost": cost,
            "fingerprint": fingerprint,
            "job_format": base.FORMAT,
        }
        with self._working_on(stored.parent):
            if not stored.exists():
                with self._charges_for_update() as charges:
                    if unused := self.unused_charge(order, cost):
                        self._checkpoint(unused.order).unlink(missing_ok=True)
                        charges[charges.index(unused)] = unused.model_copy(update=work)
                    elif not _is_open(charges, order, cost, fingerprint, round):
                        if approve:
                            approve([charge.cost for charge in charges], cost)
                        saved.unlink(missing_ok=True)
                        charges.append(Charge(**work, time=datetime.now(UTC).isoformat(timespec="seconds")))
                with self._counting_failures(order):
                    content = compute(Checkpoint(saved, f"{fingerprint}/{round}"))
                files.write_bytes(stored, content, owner_only=True)
            # From here on the release may leave, so another for this order would be a new charge.
            with self._charges_for_update() as charges:
                if (last := _last(charges, order)) is not None and round > charges[last].released:
                    hashes = (*charges[last].sha256, files.sha256(stored))
                    charges[last] = charges[last].model_copy(update={"released": round, "sha256": hashes})
            for spent in {*stored.parent.glob("*.safetensors")} - {stored}:
                spent.unlink()
        return stored

    def make_folder(self, folder: Path) -> None:
        """One that lies two levels below the ledger's. Even the sizes of its files are private."""
        with files.writing(folder):
            for level in (self.folder, folder.parent, folder):
                level.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _checkpoint(self, order: Order) -> Path:
        return self.stored(order).with_name("checkpoint.safetensors")

    @contextmanager
    def _counting_failures(self, order: Order) -> Iterator[None]:
        """A full disk and Ctrl-C are not told to the server, and do not count."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, files.WriteError):
                with self._charges_for_update() as charges:
                    if (last := _last(charges, order)) is not None:
                        charges[last] = charges[last].model_copy(
                            update={"failures": charges[last].failures + 1}
                        )
            raise

    @contextmanager
    def _working_on(self, folder: Path) -> Iterator[None]:
        self.make_folder(folder)
        with files.writing(folder):
            try:
                held = FileLock(folder / "lock", mode=0o600).acquire(timeout=0)
            except Timeout:
                raise Busy(f"Another fedgen is working on this job in {self.folder}; wait for it.") from None
        with held:
            files.remove_partial(folder)
            yield

    @contextmanager
    def _charges_for_update(self) -> Iterator[list[Charge]]:
        """The charges, under the ledger's lock. Changes to the list are on disk when the block ends."""
        with FileLock(self.folder / "ledger.lock", mode=0o600):
            content = self.read() or LedgerFile(id=secrets.token_hex(16), charges=())
            charges = list(content.charges)
            yield charges
            if tuple(charges) != content.charges:
                changed = LedgerFile(id=content.id, charges=tuple(charges))
                files.write_json(self.path, changed.model_dump(), owner_only=True)


class Busy(FedgenError):
    """Another process holds this job. It is no failure of the site, and the server is not told."""


def _last(charges: Sequence[Charge], order: Order) -> int | None:
    return max((index for index, charge in enumerate(charges) if charge.order == order), default=None)


def _is_open(charges: Sequence[Charge], order: Order, cost: Cost, fingerprint: str, round: int) -> bool:
    """Whether the last charge for `order` was for this very work, and has not got to this round."""
    if (index := _last(charges, order)) is None:
        return False
    last = charges[index]
    is_same = (last.cost.rounded(), last.fingerprint) == (cost.rounded(), fingerprint)
    return is_same and last.released < round and last.failures < MOST_FAILURES
