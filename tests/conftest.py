import pytest
from hypothesis import settings

settings.register_profile("fedgen", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("fedgen")


@pytest.fixture(autouse=True)
def user_folders(tmp_path_factory, monkeypatch):
    """Keep every test, and the processes that it starts, out of the user's own cache and state."""
    home = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("FEDGEN_CACHE", str(home / "cache"))
    monkeypatch.setenv("FEDGEN_STATE", str(home / "state"))
