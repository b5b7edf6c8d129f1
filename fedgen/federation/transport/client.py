"""A site's end."""

import time
from pathlib import Path

from fedgen.federation.transport.channel import CALL_SECONDS, Channel
from fedgen.federation.transport.downloads import fetch
from fedgen.federation.transport.protocol import OUTCOMES, POLL_SECONDS, Code, Outcome, Task
from fedgen.federation.transport.stubs import hub_pb2 as pb
from fedgen.federation.transport.uploads import Upload


class Connection(Channel):
    """A channel with the calls that a site makes."""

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

    def upload(self, task_id: str, path: Path) -> bool:
        """True once the server has the whole file, and False if it does not want it."""
        return Upload(self, task_id, path).run()

    def answer(self, task_id: str, code: Code) -> None:
        refusal = pb.Refusal(task=task_id, code=f"CODE_{code.name}")
        self.call(lambda stub: stub.Decline(refusal, timeout=CALL_SECONDS))

    def fetch(self, name: str, target: Path, max_bytes: int) -> bool:
        """False if the server does not offer it. `target` appears only whole and verified."""
        return fetch(self, name, target, max_bytes)

    def _ask(self, request: pb.PollRequest) -> Task | Outcome | None:
        reply = self.call(lambda stub: stub.Poll(request, timeout=CALL_SECONDS))
        try:
            if reply.HasField("task"):
                return Task(reply.task.id, reply.task.body)
            return OUTCOMES[reply.outcome] if reply.HasField("outcome") else None
        except (ValueError, KeyError):
            raise self.violation() from None
