import socket

import pytest
from hypothesis import settings

import fedgen  # noqa: F401 (switches off outside calls before any test imports Flower or Ray)

settings.register_profile("fedgen", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("fedgen")


@pytest.fixture(autouse=True)
def user_folders(tmp_path_factory, monkeypatch):
    """Keep every test, and the processes that it starts, out of the user's own cache and state."""
    home = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("FEDGEN_CACHE", str(home / "cache"))
    monkeypatch.setenv("FEDGEN_STATE", str(home / "state"))


@pytest.fixture(autouse=True)
def closed_port(monkeypatch):
    """Point downloads at a loopback port where nothing listens, so that no test can reach a real host."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FEDGEN_MIRROR", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "*")
        yield
