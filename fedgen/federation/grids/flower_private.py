"""All that the grids need from outside Flower's public API. Check it when Flower's minor version changes."""

import sys

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "CLIENT_FAILED",
    "SERVER_NODE_ID",
    "Run",
    "allow_messages",
    "in_simulated_node",
    "is_simulator",
    "set_message_id",
]

SERVER_NODE_ID: int = SUPERLINK_NODE_ID
CLIENT_FAILED: int = ErrorCode.CLIENT_APP_RAISED_EXCEPTION


def allow_messages(run_id: int) -> None:
    """Give this process the identity that `Message(...)` asks for, unless it has one."""
    for name, value in (("run_id", run_id), ("node_id", SERVER_NODE_ID), ("task_id", 1)):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, value)


def set_message_id(message: Message, message_id: str) -> None:
    vars(message.metadata)["_message_id"] = message_id


def is_simulator(grid: Grid) -> bool:
    """Whether a ServerApp got this grid from Flower's simulator, and not from a SuperLink with real nodes."""
    from flwr.superlink.grid import InMemoryGrid  # slow to import, and only `flwr run` needs it

    return isinstance(grid, InMemoryGrid)


def in_simulated_node() -> bool:
    """Flower's simulator calls a ClientApp in a Ray worker, and a SuperNode never does."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())
