"""The grid that runs every site in this process, one after another."""

from collections.abc import Iterable

from flwr.app import Message

from fedgen.federation.grids.simulated import SimulatedGrid, attempt


class LocalGrid(SimulatedGrid):
    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Run one pending message, with its retries, so that the caller can store each reply at once."""
        wanted = set(message_ids)
        if delivery := next((one for one in self._pending.values() if one.id in wanted), None):
            while delivery.id in self._pending:
                self._settle(delivery, attempt(*self._call(delivery)))
        return self._take_replies(wanted)
