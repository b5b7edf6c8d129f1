"""The grid that runs every site in this process, one after another."""

from collections.abc import Iterable

from flwr.app import Message

from fedgen.federation.grids.simulated import Delivery, SimulatedGrid, attempt


class LocalGrid(SimulatedGrid):
    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Run one pending message, with its retries, so that the caller can store each reply at once."""
        wanted = set(message_ids)
        if delivery := self._next(wanted):
            while delivery.id in self._pending:
                self._settle(delivery, attempt(*self._call(delivery)))
        return self._take_replies(wanted)

    def _next(self, wanted: set[str]) -> Delivery | None:
        """The oldest message of the first site that owes a wanted reply."""
        oldest: dict[int, Delivery] = {}
        for delivery in self._pending.values():
            oldest.setdefault(delivery.node_id, delivery)
            if delivery.id in wanted:
                return oldest[delivery.node_id]
        return None
