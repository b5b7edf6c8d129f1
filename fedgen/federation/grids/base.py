"""What every fedgen grid offers, however its messages travel."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from fedgen import files
from fedgen.federation.grids.flower_private import SERVER_NODE_ID, Run, allow_messages
from fedgen.federation.grids.ray_folder import remove_abandoned_folders
from fedgen.federation.messages import read_release

if TYPE_CHECKING:  # it would bring SciPy into every Ray worker
    from fedgen.runs.result import Status

Handler = Callable[[Message, Context], Message]

RUN_ID = 1


class SiteGrid(Grid):
    """A Flower grid whose nodes are named sites. Use it in a `with` block."""

    def __init__(self, sites: Iterable[str]) -> None:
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
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Give up the unanswered messages and free what the grid holds."""

    @abstractmethod
    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Accept the messages without waiting for any site, and return their ids."""

    @abstractmethod
    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies that are ready, each once. It blocks a little, so poll without sleeping."""

    @abstractmethod
    def withdraw(self, message_ids: Iterable[str]) -> None:
        """Give up these messages: their replies will never be pulled."""

    def store_release(self, reply: Message, path: Path) -> None:
        """Put the release that a reply carries at `path`, whole and on disk."""
        files.write_bytes(path, read_release(reply))

    def acknowledge(self, node_id: int, status: "Status") -> None:
        """Tell a site what became of it, on a grid where sites wait to hear."""

    def is_working(self, node_id: int) -> bool:
        """Whether a site that sent a code has come back to the job."""
        return False

    def activity(self, node_id: int) -> str:
        """What a site that is awaited is doing, as far as the grid can tell."""
        return "awaited"

    def is_revoked(self, node_id: int) -> bool:
        return False

    def site_name(self, node_id: int) -> str:
        return self._names[node_id]

    def server_context(self) -> Context:
        """A fresh context to call a ServerApp with."""
        return Context(self.run.run_id, SERVER_NODE_ID, node_config={}, state=RecordDict(), run_config={})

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
