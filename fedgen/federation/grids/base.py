"""What every fedgen grid offers, however its messages travel."""

import itertools
import math
import time
from collections.abc import Callable, Iterable
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Self

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from fedgen import files
from fedgen.federation.grids.flower_private import SERVER_NODE_ID, Run, allow_messages, set_message_id
from fedgen.federation.grids.ray_folder import remove_abandoned_folders
from fedgen.federation.messages import Request, read
from fedgen.federation.transport import Code

if TYPE_CHECKING:  # it would bring SciPy into every Ray worker
    from fedgen.runs.result import Status

Handler = Callable[[Message, Context], Message]

RUN_ID = 1


def context_of(node_id: int) -> Context:
    """A fresh context to call an app with. Neither app keeps any state in it."""
    return Context(RUN_ID, node_id, node_config={}, state=RecordDict(), run_config={})


class SiteGrid(Grid):
    """A Flower grid whose nodes are named sites. Use it in a `with` block.

    `pull_messages` gives the replies that are ready, each once. It blocks a little, so poll without sleeping.
    """

    def __init__(self, sites: Iterable[str] = ()) -> None:
        self._serials = itertools.count(1)
        self._unanswered: dict[str, Message] = {}
        self._names: dict[int, str] = {}
        self._add_sites(sites)
        self._run = Run.create_empty(RUN_ID)
        allow_messages(RUN_ID)
        # Every run makes a grid, and the one after a killed Ray may use another engine.
        remove_abandoned_folders()

    def _add_sites(self, sites: Iterable[str]) -> None:
        self._names |= enumerate(sites, start=SERVER_NODE_ID + 1 + len(self._names))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.withdraw(list(self._unanswered))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Accept the messages without waiting for any site, and return their ids."""
        accepted = {}
        for message in messages:
            if message.metadata.dst_node_id not in self._names:
                raise ValueError(f"This grid has no node {message.metadata.dst_node_id}.")
            set_message_id(message, str(next(self._serials)))
            # The sender may go on changing its records. Arrays are immutable bytes, which a copy shares.
            accepted[message.metadata.message_id] = deepcopy(message)
        self._unanswered |= accepted
        return list(accepted)

    def withdraw(self, message_ids: Iterable[str]) -> None:
        """Give up these messages: their replies will never be pulled."""
        for message_id in message_ids:
            self._unanswered.pop(message_id, None)

    def _awaited(self, message_ids: Iterable[str]) -> list[str]:
        """Those that have no reply yet, in the order in which they were sent."""
        wanted = set(message_ids)
        return [message_id for message_id in self._unanswered if message_id in wanted]

    def _receiver(self, message_id: str) -> str:
        return self.site_name(self._unanswered[message_id].metadata.dst_node_id)

    def checks(self, node_ids: Iterable[int], request: Request) -> dict[int, Code | None]:
        """Ask sites whether they would answer, which costs them nothing. Gives what each has said so far."""
        return dict.fromkeys(node_ids, Code.READY)

    def store_release(self, reply: Message, path: Path) -> None:
        """Put the release that a reply carries at `path`, whole and on disk."""
        files.write_bytes(path, read(reply, "release", bytes))

    def acknowledge(self, node_id: int, status: "Status") -> None:
        """Tell a site what became of it, on a grid where sites wait to hear."""

    def activity(self, node_id: int) -> str:
        """What a site is doing, as far as the grid can tell: such as "training", "uploading" or "revoked"."""
        return "awaited"

    def site_name(self, node_id: int) -> str:
        return self._names[node_id]

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def get_node_ids(self) -> list[int]:
        return list(self._names)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Return the replies that arrive in time, in the sites' order so that sums over them repeat."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        unanswered = set(self.push_messages(messages))
        replies = []
        try:
            while unanswered and time.monotonic() < deadline:
                for reply in self.pull_messages(unanswered):
                    unanswered.remove(reply.metadata.reply_to_message_id)
                    replies.append(reply)
        finally:
            self.withdraw(unanswered)
        return sorted(replies, key=lambda reply: reply.metadata.src_node_id)
