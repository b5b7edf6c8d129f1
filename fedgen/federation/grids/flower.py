"""The grid of Flower's own runtime: its simulator, or a SuperLink with SuperNodes."""

import time
from collections.abc import Iterable
from contextlib import suppress

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedgen.errors import FedgenError, ReleaseError
from fedgen.federation import messages
from fedgen.federation.grids.base import SiteGrid
from fedgen.federation.kits.allow_list import is_site_name
from fedgen.formatting import counted
from fedgen.progress import Notice, Progress

_PAUSE_SECONDS = 0.25


class FlowerGrid(SiteGrid):
    """Wraps the grid that Flower gives a ServerApp. Its nodes have random ids, so each is asked its name.

    Making one waits until `sites` nodes are connected, and takes all that are by then. The nodes have
    `patience` seconds to connect, and as long again to answer. A node still works on a message that is
    withdrawn, as Flower cannot take one back.
    """

    def __init__(self, grid: Grid, sites: int, patience: float, progress: Progress) -> None:
        super().__init__()
        self.set_run(grid.run)
        self._grid = grid
        names = self._ask_names(self._await_nodes(sites, patience, progress), patience, progress)
        if len(names) < sites:
            raise FedgenError(
                f"The run needs {counted(sites, 'site')}, and {len(names)} gave a name; "
                "put right what the other nodes' logs report, or lower the run setting 'sites'."
            )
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
        wanted = self._awaited(message_ids)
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
        names: dict[int, str] = {}
        for reply in self.send_and_receive(queries, timeout=patience):
            with suppress(ReleaseError):
                # A name becomes a file's name on the server, and some file systems ignore letter case.
                name = messages.read(reply, "site", str)
                if name.lower() in map(str.lower, names.values()):
                    raise FedgenError(
                        f"Two nodes call themselves {name}; give each its own name in --node-config."
                    )
                if is_site_name(name):
                    names[reply.metadata.src_node_id] = name
        for node in nodes:
            if node not in names:
                progress(Notice(f"Node {node} is left out, as it gave no valid name; its own log says why."))
        return names
