"""All that the Ray grid needs from outside Ray's public API. Check it when Ray's minor version changes."""

from contextlib import AbstractContextManager
from unittest.mock import patch

import grpc
from ray._private import ray_constants, services, worker
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]


def without_route_lookup() -> AbstractContextManager[object]:
    """Keep Ray from replacing a loopback address by that of the route to a public host.

    Ray copies `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER` when it is imported, so the variable alone comes too late.
    """
    return patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def without_cluster_messages() -> AbstractContextManager[object]:
    """Keep the cluster's reports, of a dead worker for one, off the terminal; `log_to_driver` does not."""
    return patch.object(worker, "_worker_logs_enabled", False)


def reload_authentication() -> None:
    """Take the mode and the token from the environment as it is now; Ray keeps those that it first read."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def head_address(address: str) -> str | None:
    """The `host:port` that Ray would dial for `address`, or None if it names no cluster."""
    try:
        return services.canonicalize_bootstrap_address(address)
    except (ValueError, ConnectionError):
        return None


def head_answers(address: str, timeout: float) -> bool:
    """Ask once whether a Ray head is at `host:port`; `ray.init` would go on trying for minutes."""
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", timeout=timeout)
        except grpc.RpcError as error:
            return bool(error.code() == grpc.StatusCode.UNAUTHENTICATED)
    return True


def machine_has_a_node() -> bool:
    return bool(services.find_node_ids())
