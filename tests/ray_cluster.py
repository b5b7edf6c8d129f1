"""A real two-node Ray cluster on loopback, with Ray's outside calls off."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from fedgen.federation.grids.ray_runtime import private_environment

START_SECONDS = 120

# `ray start` adds no second node while Ray is held to loopback; Ray's class for test clusters does.
# The nodes end when stdin closes, so they cannot outlive a test run that is killed.
NODES = """
import sys
from pathlib import Path
from ray.cluster_utils import Cluster

home = Path.home()
node = dict(node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0, object_store_memory=500_000_000)
cluster = Cluster()
cluster.add_node(include_dashboard=False, **node)
cluster.add_node(**node)
(home / "address.partial").write_text(cluster.address)
(home / "address.partial").rename(home / "address")
sys.stdin.read()
"""


@contextmanager
def two_node_cluster(variables):
    """Yield the address of a cluster whose two nodes have one CPU each, and these `variables`.

    Like a user's cluster by default, it asks for no token.
    """
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        own = private_environment(home) | {"RAY_TMPDIR": folder, "RAY_AUTH_MODE": "disabled"}
        with (
            (home / "log").open("w") as log,
            subprocess.Popen(
                [sys.executable, "-c", NODES],
                env=os.environ | own | variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            ) as process,
        ):
            try:
                yield _await_address(home, process)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _await_address(home, process):
    deadline = time.monotonic() + START_SECONDS
    while not (home / "address").exists():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"The Ray cluster did not start:\n{(home / 'log').read_text()}")
        time.sleep(0.1)
    return (home / "address").read_text()
