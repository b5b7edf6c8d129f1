"""Which folders a new run deletes."""

import os
import shutil

import pytest

from fedgen.federation.grids import ray_folder
from fedgen.federation.grids.ray_folder import private_folder, remove_abandoned_folders

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs user ids and links")


@pytest.fixture
def abandoned(tmp_path, monkeypatch):
    """A copy of a run's folder, whose lock nobody holds."""
    monkeypatch.setattr(ray_folder, "_parent", lambda: tmp_path)
    with private_folder() as folder:
        (folder / "ray").mkdir()
        (folder / "ray/images").touch()
        return shutil.copytree(folder, tmp_path / "fedgen-ray-killed")


def test_a_new_folder_replaces_an_abandoned_one_and_spares_a_live_one(abandoned, tmp_path):
    with private_folder() as first, private_folder() as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert not list(tmp_path.iterdir())


def test_another_users_folder_is_left(abandoned, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: abandoned.stat().st_uid + 1)
    remove_abandoned_folders()
    assert (abandoned / "ray/images").exists()


def test_a_link_is_not_followed(abandoned, tmp_path):
    abandoned.symlink_to(abandoned.rename(tmp_path / "elsewhere"))
    remove_abandoned_folders()
    assert (tmp_path / "elsewhere/ray/images").exists()


def test_a_folder_whose_run_has_yet_to_take_its_lock_is_left(abandoned):
    (abandoned / "claimed").unlink()
    remove_abandoned_folders()
    assert abandoned.exists()
