"""The grid that runs every site in this process, one after another."""

from flwr.app import Message

from fedgen.federation.grids.simulated import Failure, SimulatedGrid, attempt


class LocalGrid(SimulatedGrid):
    def _attempt(self, awaited: list[str]) -> dict[str, Message | Failure]:
        """One at a time, so that the caller can store each reply at once."""
        return {awaited[0]: attempt(*self._call(awaited[0]))}
