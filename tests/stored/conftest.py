"""The folder in `format-1-revision-2.zip`. `make_revision_2.py` has the commands that left it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Recorded:
    """By name: each command, where each run or classifier lies, and what the release computed with it.

    `logits` are for the first images of `test.npz`. `evaluated` is the stored classifier's accuracy on all of
    them, and `anew` that of the run's releases when they were aggregated again with more samples.
    """

    commands: dict[str, str]
    paths: dict[str, str]
    logits: dict[str, list[list[float]]]
    evaluated: dict[str, float]
    anew: dict[str, float]

    def words(self, name):
        return self.commands[name].split()


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("revision-2")
    shutil.unpack_archive(Path(__file__).with_name("format-1-revision-2.zip"), folder)
    for copy, original in json.loads((folder / "copies.json").read_text()).items():
        (folder / copy).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / original, folder / copy)
    return folder


@pytest.fixture
def recorded(unpacked, tmp_path, monkeypatch):
    """The test runs in a copy of the folder, with the state folder that the commands had."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "stored"))
    monkeypatch.setenv("FEDGEN_STATE", str(Path.cwd() / "state"))
    return Recorded(**json.loads(Path("expected.json").read_text()))
