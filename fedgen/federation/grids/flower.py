"""The grid of Flower's own runtime: its simulator, or a SuperLink with SuperNodes."""

import time
from collections.abc import Iterable

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedgen.errors import FedgenError
from fedgen.federation import messages
from fedgen.federation.grids.base import SiteGrid
from fedgen.federation.kits.allow_list import is_site_name
from fedgen.formatting import counted
from fedgen.progress import Notice, Progress

_PAUSE_SECONDS = 0.25
_RECORD = "fedgen"


def name_message(name: str, request: Message) -> Message:
    """A node's answer to the query with which a `FlowerGrid` begins."""
    return Message(RecordDict({_RECORD: ConfigRecord({"site": name})}), reply_to=request)


class FlowerGrid(SiteGrid):
    """Wraps the grid that Flower gives a ServerApp. Its nodes have random ids, so each is asked its name.

    Making one waits until `sites` nodes are connected, and takes all that are by then. The nodes have
    `patience` seconds to connect, and as long again to answer.
    """

    def __init__(self, grid: Grid, sites: int, patience: float, progress: Progress) -> None:
        super().__init__(())
        self.set_run(grid.run)
        self._grid = grid
        self._unanswered: dict[str, Message] = {}
        names = self._ask_names(self._await_nodes(sites, patience, progress), patience, progress)
        if len(names) < sites:
            raise FedgenError(
                f"The run needs {counted(sites, 'site')}, and {len(names)} gave a name; "
                "put right what the other nodes' logs report, or lower the run setting 'sites'."
            )
        _refuse_duplicates(names.values())
        self._names = dict(sorted(names.items(), key=lambda item: item[1]))

    def push_messages(self, sent: Iterable[Message]) -> list[str]:
        requests = list(sent)
        ids = list(self._grid.push_messages(requests)) if requests else []
        if len(ids) != len(requests) or not all(ids):
            raise FedgenError("Flower did not accept a message, as when a node has left; repeat the command.")
        self._unanswered |= zip(ids, requests, strict=True)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        # Asked again for a reply that it has delivered, Flower makes up an error.
        wanted = [message_id for message_id in message_ids if message_id in self._unanswered]
        replies = []
        for reply in self._grid.pull_messages(wanted) if wanted else ():
            request = self._unanswered.pop(reply.metadata.reply_to_message_id)
            # An error that Flower reports, such as a node's loss, has free text and the SuperLink as sender.
            replies.append(
                messages.code_message(messages.read_code(reply), request) if reply.has_error() else reply
            )
        if not replies:
            time.sleep(_PAUSE_SECONDS)
        return replies

    def withdraw(self, message_ids: Iterable[str]) -> None:
        """Flower cannot take a message back, so its node still works on it."""
        for message_id in message_ids:
            self._unanswered.pop(message_id, None)

    def close(self) -> None:
        self._unanswered.clear()

    def _await_nodes(self, sites: int, patience: float, progress: Progress) -> list[int]:
        deadline = time.monotonic() + patience
        progress(Notice(f"Waiting for {counted(sites, 'node')}."))
        while len(nodes := list(self._grid.get_node_ids())) < sites:
            if time.monotonic() > deadline:
                raise FedgenError(
                    f"The run needs {counted(sites, 'site')}, and {len(nodes)} connected in {patience:g} s; "
                    "start more (in the simulator, by num-supernodes), or lower the run setting 'sites'."
                )
            time.sleep(_PAUSE_SECONDS)
        return nodes

    def _ask_names(self, nodes: list[int], patience: float, progress: Progress) -> dict[int, str]:
        queries = (Message(RecordDict(), node, MessageType.QUERY) for node in nodes)
        replies = self.send_and_receive(queries, timeout=patience)
        names = {reply.metadata.src_node_id: name for reply in replies if (name := _read_name(reply))}
        for node in nodes:
            if node not in names:
                progress(Notice(f"Node {node} is left out, as it gave no valid name; its own log says why."))
        return names


def _read_name(reply: Message) -> str | None:
    """A name becomes a file's name on the server, so nothing else may pass for one."""
    records = {} if reply.has_error() else dict(reply.content.config_records)
    name = records[_RECORD].get("site") if _RECORD in records else None
    return name if isinstance(name, str) and is_site_name(name) else None


def _refuse_duplicates(names: Iterable[str]) -> None:
    """Some file systems ignore letter case."""
    seen = set()
    for name in names:
        if name.lower() in seen:
            raise FedgenError(f"Two nodes call themselves {name}; give each its own name in --node-config.")
        seen.add(name.lower())
