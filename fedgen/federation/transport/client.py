"""A site's end."""

import time
from pathlib import Path
from typing import Self

from fedgen.federation.kits import SiteKit
from fedgen.federation.transport.channel import CALL_SECONDS, Channel
from fedgen.federation.transport.downloads import fetch
from fedgen.federation.transport.protocol import OUTCOMES, POLL_SECONDS, Code, Outcome, Task
from fedgen.federation.transport.stubs import hub_pb2 as pb
from fedgen.federation.transport.uploads import Upload
from fedgen.progress import Progress, silent


class Connection:
    """Dials when a call needs it, so any time may pass between calls. For one thread at a time.

    `address` is dialled in place of the kit's, whose host name is still the one verified. Each call waits out
    up to `patience` seconds of continuous outage, or any outage if that is None.
    """

    def __init__(
        self,
        kit: SiteKit,
        *,
        address: str | None = None,
        patience: float | None = None,
        progress: Progress = silent,
    ) -> None:
        self._channel, self._progress = Channel(kit, address, patience, progress), progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def advise(self, sentence: str) -> None:
        """What to add whenever the server is found to be gone."""
        self._channel.advice = f" {sentence}".rstrip()

    def peek(self) -> Task | Outcome | None:
        """What `poll` would give, without the server counting it as delivered."""
        return self._ask(pb.PollRequest(peek=True))

    def poll(self) -> Task | Outcome | None:
        """None means wait, and takes about a second to say so."""
        start = time.monotonic()
        found = self._ask(pb.PollRequest())
        if found is None:
            time.sleep(max(0, start + POLL_SECONDS - time.monotonic()))
        return found

    def upload(self, task_id: str, path: Path) -> None:
        """Returns when the server has the whole file or does not want it; the next poll tells which."""
        Upload(self._channel, task_id, path, self._progress).run()

    def answer(self, task_id: str, code: Code) -> None:
        refusal = pb.Refusal(task=task_id, code=f"CODE_{code.name}")
        self._channel.call(lambda stub: stub.Decline(refusal, timeout=CALL_SECONDS))

    def fetch(self, name: str, target: Path, max_bytes: int) -> bool:
        """False if the server does not offer it. `target` appears only whole and verified."""
        return fetch(self._channel, name, target, max_bytes, self._progress)

    def _ask(self, request: pb.PollRequest) -> Task | Outcome | None:
        reply = self._channel.call(lambda stub: stub.Poll(request, timeout=CALL_SECONDS))
        try:
            if reply.HasField("task"):
                return Task(reply.task.id, reply.task.body)
            return OUTCOMES[reply.outcome] if reply.HasField("outcome") else None
        except (ValueError, KeyError):
            raise self._channel.violation() from None
