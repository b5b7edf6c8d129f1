"""When a site shares its noise: by its owner's consent, with a key of its own, and once for each run."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from fedgen import files
from fedgen.config.limits import NO_ROSTER, Limits
from fedgen.config.roster import Roster
from fedgen.errors import PrivacyError
from fedgen.federation.policy import Refusal
from fedgen.federation.stops import Stop
from fedgen.federation.transport import Code
from fedgen.privacy import masking
from fedgen.privacy.ledger import MOST_FAILURES, Busy, Cost, Ledger, Order
from fedgen.privacy.masking import MaskingKey

_NEW_JOB = "the coordinator must start a new job, which every site pays for again"


@dataclass(frozen=True)
class SiteKey:
    """A deployed site notes each release that it has masked in all the `notes` folders.

    One is beside the key, and one where the key was made. A key that was not made here `is_foreign`.
    """

    masking: MaskingKey
    notes: tuple[Path, ...] = ()
    is_foreign: bool = False

    def require_unanswered(self, ledger: Ledger, order: Order) -> None:
        """Unless the release that answered this run is still there, to be sent again."""
        stored = ledger.stored(order)
        for note in self._notes(order):
            if not note.exists():
                try:
                    files.require_writable(note)
                except files.WriteError as error:
                    raise Stop(f"With shared noise, a site notes each run beside its key. {error}") from None
            elif not stored.exists() or note.read_text().strip() != files.sha256(stored):
                cause = f"this site has answered its run, and that release is not in {ledger.folder}"
                risk = "a second one under the same masks would reveal their difference"
                raise Refusal(Code.ROSTER, f"{cause}; {risk}, so restore it, or else {_NEW_JOB}")

    def answer_once(self, ledger: Ledger, order: Order, release: Callable[[], Path]) -> Path:
        """The notes are on disk before the `release` leaves. After a crash before them, nothing has left."""
        with ExitStack() as held:
            for folder in self.notes:
                with files.writing(folder):
                    try:
                        held.enter_context(FileLock(folder / ".lock", timeout=0))
                    except Timeout:
                        raise Busy("Another fedgen is masking with this site's key; wait for it.") from None
            self.require_unanswered(ledger, order)
            stored = release()
            for note in self._notes(order):
                if not note.exists():
                    files.write_bytes(note, f"{files.sha256(stored)}\n".encode())
        return stored

    def _notes(self, order: Order) -> list[Path]:
        return [folder / hashlib.sha256(order.job.encode()).hexdigest()[:32] for folder in self.notes]


def admit_roster(roster: Roster | None, site: str, key: SiteKey | None, limits: Limits | None) -> None:
    """Refuse shared noise, unless the owner has agreed to this very roster. A simulation has no `limits`."""
    if roster is None or key is None:
        cause = (
            "it asks for shared noise without a roster, or where sites have no keys, as in Flower's runtime"
        )
    elif limits and limits.roster == NO_ROSTER:
        cause = "the coordinator has put this site in a roster; for local noise, ask to be left out of it"
    elif limits and limits.roster is None:
        cause = (
            "it asks for shared noise, which trusts other sites; to agree, run `fedgen roster KIT`, "
            "compare the fingerprint with every other owner, and give it as --roster"
        )
    elif limits and limits.roster != roster.fingerprint:
        cause = (
            "its roster is not the one that --roster names; check the fingerprint, and ask the coordinator"
        )
    elif roster.sites.get(site) != key.masking.public:
        cause = "its roster does not list this site with its key; ask the coordinator to fix the roster anew"
    elif key.is_foreign:
        cause = (
            "nothing shows that this site's key was made here, and the coordinator may know it; give the "
            "--state that `fedgen request` had, or make a new key with `fedgen request KIT`"
        )
    else:
        try:
            masking.public_keys(roster)
            return
        except PrivacyError:
            cause = "its roster lists something that is not a key"
    raise Refusal(Code.ROSTER, cause)


def require_one_charge(ledger: Ledger, order: Order, cost: Cost, fingerprint: str) -> None:
    """A run with shared noise is paid for once. This depends on the images, so the server is not told."""
    is_charged = any(one.order.job == order.job for one in ledger.charges() if one.order.site == order.site)
    if is_charged and not ledger.is_paid(order, cost, fingerprint):
        raise Stop(
            "This site was charged for this run, and cannot finish it: its images, its ε or the job have "
            f"changed, its release is gone, or it has failed {MOST_FAILURES} times. Unless you can undo "
            f"that, {_NEW_JOB}."
        )
