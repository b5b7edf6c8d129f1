"""All that the grids need from outside Flower's public API. Check it when Flower's minor version changes."""

import sys
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run as Run
from flwr.supercore.task_identity import TaskIdentity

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


def simulate_app(app: Path, nodes: int, cpus: float, gpus: float) -> None:
    """Run the Flower app in this folder as `flwr run` would in the simulator, but with no SuperLink.

    A SuperLink runs any app that reaches its port, and cannot be made to ask who sent it.
    """
    from flwr.common.config import get_fused_config_from_dir, get_project_config
    from flwr.simulation.run_simulation import _run_simulation
    from flwr.supercore.telemetry import EventType

    components = get_project_config(app)["tool"]["flwr"]["app"]["components"]
    config = get_fused_config_from_dir(app, {})
    _run_simulation(
        num_supernodes=nodes,
        exit_event=EventType.FLWR_SIMULATION_RUN_LEAVE,
        backend_config={"client_resources": {"num_cpus": cpus, "num_gpus": gpus}},
        client_app_attr=components["clientapp"],
        server_app_attr=components["serverapp"],
        server_app_context=Context(0, SERVER_NODE_ID, node_config={}, state=RecordDict(), run_config=config),
        app_dir=str(app),
        is_app=True,
    )


def is_simulator(grid: Grid) -> bool:
    """Whether a ServerApp got this grid from Flower's simulator, and not from a SuperLink with real nodes."""
    from flwr.superlink.grid import InMemoryGrid  # slow to import, and only `flwr run` needs it

    return isinstance(grid, InMemoryGrid)


def in_simulated_node() -> bool:
    """Flower's simulator calls a ClientApp in a Ray worker, and a SuperNode never does."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())
