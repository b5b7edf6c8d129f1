"""Start a private Ray, or join a cluster, and leave this process as it was found."""

import logging
import os
import secrets
import signal
import site
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from fedgen.errors import FedgenError, summary
from fedgen.federation.grids import ray_private
from fedgen.federation.grids.ray_folder import private_folder
from fedgen.files import writing
from fedgen.offline import SWITCHES

CONNECT_SECONDS = 5


@contextmanager
def running_ray(address: str | None) -> Iterator[None]:
    """Be connected to Ray: the program's own, else the cluster at `address`, else a private one."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        logger = logging.getLogger("ray")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        stack.enter_context(ray_private.without_cluster_messages())
        stack.enter_context(_handling(signal.SIGTERM))  # `ray.shutdown` leaves the handler of `ray.init`
        if address is None:
            folder = stack.enter_context(private_folder())
            stack.callback(ray_private.reload_authentication)
            stack.callback(_shut_down)
            _start(folder)
        else:
            stack.callback(_shut_down)
            _join(address)
        yield


def private_environment(home: Path) -> dict[str, str]:
    """Prepare `home`, and return the variables that keep Ray's processes on loopback and to themselves.

    Every account on the machine reaches loopback, and Ray runs the code that it is sent, so it demands a new
    token. That is only ever in the environment, which other accounts cannot read.

    Ray asks the clouds' metadata addresses unless its home folder has a cluster configuration. What
    handlers find through the real home (user-site packages, caches, state) is pinned where it is.
    """
    with writing(home):
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return SWITCHES | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # After a `kill -9` of the driver, Ray's agents live on for as long as they try to reach its head.
        "RAY_gcs_rpc_server_reconnect_timeout_s": "5",
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "XDG_STATE_HOME": os.environ.get("XDG_STATE_HOME") or str(Path.home() / ".local/state"),
    }


def _start(folder: Path) -> None:
    # Ray opens the folder that it is given to every account, so it gets one inside the closed one.
    inner = str(folder / "ray")
    with _environment(private_environment(folder)), ray_private.without_route_lookup(), _uninterrupted():
        ray_private.reload_authentication()
        try:
            _init("local", include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=inner)
        except Exception as error:
            raise FedgenError(
                f"Ray did not start ({summary(error)}); use engine=local, or put that right."
            ) from error


def _join(address: str) -> None:
    with _environment(SWITCHES), ray_private.without_route_lookup():
        head = None if "://" in address else ray_private.head_address(address)
        if head is None:
            raise FedgenError(
                f"ray.address={address} names no Ray cluster; give its head as host:port, "
                "or leave the setting out to use this machine."
            )
        if not ray_private.head_answers(head, CONNECT_SECONDS):
            raise FedgenError(
                f"No Ray cluster answers at {head}; start it, correct ray.address, "
                "or leave the setting out to use this machine."
            )
        if not ray_private.machine_has_a_node():
            raise FedgenError(
                f"This machine is not a node of the Ray cluster at {head}; run fedgen on one that is."
            )
        try:
            _init(head)
        except Exception as error:
            raise FedgenError(
                f"Cannot join the Ray cluster at {head} ({summary(error)}); "
                "run fedgen on one of its nodes, with its versions of Python and Ray."
            ) from error


def _init(address: str, **options: Any) -> None:
    with warnings.catch_warnings(action="ignore"):
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **options)


def _shut_down() -> None:
    with _uninterrupted():
        ray.shutdown()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for the processes started in the block, then undo that and Ray's own changes."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _handling(number: int, handler: Callable[..., None] | None = None) -> Iterator[None]:
    """Put the signal's present handler back afterwards, whether `handler` or the block replaces it."""
    before = signal.getsignal(number)
    with ExitStack() as stack:
        if before is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, number, before)
            signal.signal(number, handler or before)
        yield


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends: a half-started or half-stopped Ray loses its processes."""
    interrupted = threading.Event()
    try:
        with _handling(signal.SIGINT, lambda *_: interrupted.set()):
            yield
    finally:
        if interrupted.is_set():
            signal.raise_signal(signal.SIGINT)
