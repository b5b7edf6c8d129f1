"""What the server wants of each site, and how far each has come. Every method is thread-safe."""

import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from fedgen.federation.transport.protocol import CHECKING, POLL_SECONDS, Answer, Code, Outcome, Stage, Task
from fedgen.files import WriteError

_READY_SECONDS = 4 * POLL_SECONDS


@dataclass
class _Assignment:
    """`next` is what a poll gets. If that only asks for the site's checks, it `said` this, at this `time`."""

    next: Task | Outcome | None = None
    stage: Stage = "absent"
    said: Code | None = None
    time: float = 0.0

    @property
    def is_checking(self) -> bool:
        return isinstance(self.next, Task) and self.next.turn[1] == CHECKING

    def wants(self, task: str) -> bool:
        return isinstance(self.next, Task) and self.next.id == task


class TaskTable:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._for_sites = threading.Condition(self._lock)
        self._for_owner = threading.Condition(self._lock)
        self._assignments: defaultdict[str, _Assignment] = defaultdict(_Assignment)
        self._answers: list[Answer] = []
        self._failure: WriteError | None = None
        self._closed = False
        self._otherwise: Outcome | None = None
        self._standing: str | None = None

    def post(self, site: str, next: Task | Outcome) -> None:
        """What its polls get: a task until its upload is complete, or an outcome, which ends its uploads."""
        with self._lock:
            assignment = self._assignments[site]
            if assignment.next == next:
                return
            assignment.next = next
            assignment.said = None
            keeps_upload = assignment.stage == "uploaded" and isinstance(next, Outcome)
            if assignment.stage != "absent" and not keeps_upload:
                assignment.stage = "connected"
            self._for_sites.notify_all()

    def turn_away_others(self) -> None:
        """From now on, a site that was given nothing hears that collection is over."""
        with self._lock:
            self._otherwise = Outcome.CLOSED
            self._for_sites.notify_all()

    def accept(self, task: str) -> None:
        """From now on, any site may upload for this task unasked."""
        with self._lock:
            self._standing = task

    def take(self, timeout: float | None) -> list[Answer]:
        """New answers, each once, waiting for the first. Raises `WriteError` if one was not stored."""
        with self._lock:
            self._for_owner.wait_for(lambda: self._answers or self._failure, timeout)
            answers = self._answers
            self._answers = []
            if not answers and (failure := self._failure):
                self._failure = None
                raise failure
            return answers

    def stage(self, site: str) -> Stage:
        with self._lock:
            return self._assignments[site].stage

    def said(self, site: str) -> Code | None:
        """Of its checks. A site that has fallen silent may be gone, and is no longer ready."""
        with self._lock:
            assignment = self._assignments[site]
            is_stale = assignment.said == Code.READY and time.monotonic() > assignment.time + _READY_SECONDS
            return None if is_stale else assignment.said

    def settled(self) -> list[str]:
        with self._lock:
            return [
                site for site, assignment in self._assignments.items() if isinstance(assignment.next, Outcome)
            ]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._for_sites.notify_all()

    def fail(self, failure: WriteError) -> None:
        with self._lock:
            self._failure = failure
            self._for_owner.notify_all()

    def greet(self, site: str) -> None:
        with self._lock:
            if self._assignments[site].stage == "absent":
                self._assignments[site].stage = "connected"

    def next(self, site: str, wait: bool) -> Task | Outcome | None:
        with self._lock:
            assignment = self._assignments[site]
            seconds = POLL_SECONDS if wait else 0
            self._for_sites.wait_for(lambda: assignment.next or self._otherwise or self._closed, seconds)
            return assignment.next or self._otherwise

    def delivered(self, site: str, sent: Task | Outcome) -> None:
        with self._lock:
            assignment = self._assignments[site]
            if assignment.next is sent and assignment.stage != "uploading" and not assignment.is_checking:
                assignment.stage = "working" if isinstance(sent, Task) else "told"

    def decline(self, site: str, task: str, code: Code) -> None:
        """A code replaces the site's last one if that is still waiting, so no site can grow the queue."""
        with self._lock:
            assignment = self._assignments[site]
            if assignment.wants(task) and assignment.is_checking:
                assignment.said, assignment.time = code, time.monotonic()
            elif assignment.wants(task):
                assignment.stage = "connected"
                codes = [Answer(site, task, one) for one in Code]
                others = [old for old in self._answers if old not in codes]
                self._answers = [*others, Answer(site, task, code)]
                self._for_owner.notify_all()

    def uploading(self, site: str, task: str) -> bool:
        """Note that the site is at it. False if the task is not wanted, or no longer."""
        with self._lock:
            if task == self._standing:
                return True
            assignment = self._assignments[site]
            if is_wanted := assignment.wants(task) and not assignment.is_checking:
                assignment.stage = "uploading"
            return is_wanted

    def complete(self, site: str, task: str, file: Path) -> bool:
        with self._lock:
            if task != self._standing:
                if not self._assignments[site].wants(task):
                    return False
                self._assignments[site].next = None
                self._assignments[site].stage = "uploaded"
            earlier = (old for old in self._answers if (old.site, old.task) != (site, self._standing))
            self._answers = [*earlier, Answer(site, task, file)]
            self._for_owner.notify_all()
            return True
