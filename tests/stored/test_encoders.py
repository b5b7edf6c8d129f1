"""What the release 58a38de left of `COMMANDS`, but for pictures, reports, ONNX files and the kits themselves.

Today the ViT `deep` would get middle layers, and `clip` another hash and resolution.
"""

import shutil
from pathlib import Path

import pytest

from fedgen.errors import FedgenError
from tests.deployment.federation import invoke

RUN = "run data.source=images.npz partition.clients=1 strategy=statistics codec.kind=encoder"
COMMANDS = {
    "default folder": f"{RUN} codec.model=deep",
    "clip": f"{RUN} codec.model=clip --out clip-run",
    "kits": "provision kits codec.kind=encoder codec.model=deep data.classes=a,b data.channels=1 "
    "--host localhost --port 1 --sites a",
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format-1-encoders.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_command_finds_its_work_done(name):
    printed = invoke(*COMMANDS[name].split())
    assert "finished already" in printed or "already provisioned" in printed


def test_layers_that_are_stated_are_not_taken_for_the_stored_ones():
    with pytest.raises(FedgenError, match=r"codec\.layers"):
        invoke(*COMMANDS["clip"].split(), "codec.layers=1")
