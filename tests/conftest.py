import gc
import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Importing fedgen also switches off outside calls, before any test imports Flower or Ray.
from fedgen.garbage import collect_old_objects_rarely
from tests.forks.server import ANSWERS, remember_accounting

collect_old_objects_rarely()
settings.register_profile("fedgen", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("fedgen")

# The two workers take whole files, so that a file's fixtures are built once. They start with these, the
# longest first, and end together on the short ones.
LONGEST = (
    "deployment/test_flower_runtime.py",
    "privacy/test_audit.py",
    "public/test_rapid.py",
    "strategies/test_feddiff.py",
    "federation/test_ray_cluster.py",
    "benchmarks/test_running.py",
    "test_devices.py",
    "deployment/test_tutorial.py",
    "deployment/test_sites.py",
    "test_notebook.py",
    "sharing/test_deployed.py",
    "stored/test_revision_2_runs.py",
    "strategies/test_baselines.py",
    "public/test_decoder.py",
    "test_cli.py",
    "sharing/test_server.py",
    "api/test_python.py",
    "federation/test_grid_ray_runtime.py",
    "strategies/test_plugin.py",
    "deployment/test_budgets.py",
    "encoders/test_runs.py",
    "public/test_pretraining.py",
    "deployment/test_compose.py",
    "runs/test_run.py",
    "public/test_deployed.py",
    "deployment/test_files.py",
)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # the workers inherit the folder
        folder = tempfile.TemporaryDirectory(prefix="fedgen-accounting-")
        config.add_cleanup(folder.cleanup)
        os.environ[ANSWERS] = folder.name
    remember_accounting()


def pytest_collection_modifyitems(items):
    rank = {Path(__file__).parent / name: index for index, name in enumerate(LONGEST)}
    items.sort(key=lambda item: rank.get(item.path, len(rank)))


def pytest_collection_finish():
    # Each full collection of garbage would search all the libraries' objects again.
    gc.freeze()


@pytest.fixture(autouse=True)
def user_folders(tmp_path_factory, monkeypatch):
    """Keep every test, and the processes that it starts, out of the user's own cache and state."""
    home = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("FEDGEN_CACHE", str(home / "cache"))
    monkeypatch.setenv("FEDGEN_STATE", str(home / "state"))


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """A tenth of a small run, and only a power cut would tell. Other processes still wait."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(autouse=True)
def short_lingering(monkeypatch):
    """A restarted server waits this long for sites that have left. One that is there dials within 3 s."""
    if server := sys.modules.get("fedgen.api.server"):
        monkeypatch.setattr(server, "_LINGER_SECONDS", 5)


@pytest.fixture(autouse=True)
def closed_port(monkeypatch):
    """Point downloads at a loopback port where nothing listens, so that no test can reach a real host."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FEDGEN_MIRROR", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "*")
        yield
