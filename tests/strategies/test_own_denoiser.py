"""The user's module notes each import in a file, and each `command` is a process of its own."""

import json
import sys
from pathlib import Path

import pytest

import fedgen
from fedgen.errors import FedgenError
from fedgen.release import open_release
from tests.deployment.federation import Federation
from tests.helpers import QUICK, command, words, write_stripes

MODULE = """
import math
import pathlib

import torch
from torch import nn

pathlib.Path("imported").touch()


class Network(nn.Module):
    def __init__(self, shape, classes, middle):
        super().__init__()
        size = math.prod(shape)
        self.label, self.layers = nn.Embedding(classes, size), nn.Sequential(middle, nn.Linear(size, size))
        nn.init.zeros_(self.layers[1].weight)

    def forward(self, latents, level, labels):
        return self.layers(latents.flatten(1) + self.label(labels)).view(latents.shape)


def prelu(shape, classes):
    return Network(shape, classes, nn.PReLU())


def batch_norm(shape, classes):
    return Network(shape, classes, nn.BatchNorm1d(shape[0]))


def mixing(shape, classes):
    return Network(shape, classes, nn.Softmax(dim=0))


def dropout(shape, classes):
    return Network(shape, classes, nn.Dropout())


def few_labels(shape, classes):
    return Network(shape, classes - 1, nn.ReLU())


def max_norm(shape, classes):
    network = prelu(shape, classes)
    network.label.max_norm = 100
    return network


class Counting(nn.Identity):
    def __init__(self):
        super().__init__()
        self.seen = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, rows):
        self.seen += len(rows)
        return rows


def counting(shape, classes):
    return Network(shape, classes, Counting())


def one_input(shape, classes):
    return nn.Linear(shape[0], shape[0])
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    return QUICK | {"data.source": write_stripes(tmp_path / "data.npz"), "denoiser.kind": "mine:prelu"}


def test_it_is_trained_through_opacus_and_no_stored_file_imports_it(config):
    """fedgen's own clipping has no rule for a PReLU."""
    result = fedgen.run(config, out="run")
    assert (result.variant["denoiser"], result.accuracy > 0.9) == ("mine:prelu", True)
    slopes = [open_release(path).tensors("denoiser.layers.0.") for path in result.folder.glob("releases/*")]
    assert all(slope["weight"] != 0.25 for slope in filter(None, slopes)) and any(slopes)

    Path("imported").unlink()
    sample = "sample", "run", "--count", 5, "--out", "more.npz"
    for refused in (sample, ("aggregate", "run", "--out", "again")):
        assert "imported only if you name it" in command(*refused).stderr
    assert fedgen.load("run").classes
    assert not Path("imported").exists()
    assert command(*sample, "--denoiser", "mine:prelu").returncode == 0


def test_it_can_be_the_whole_denoiser(config):
    result = fedgen.run(config | {"prior.enabled": False, "sampling.count": 60}, out="run")
    assert result.variant == {"codec": "dct", "start": "noise", "denoiser": "mine:prelu"}
    assert {client.status for client in result.clients} == {"ok"}


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("mine:batch_norm", "Opacus cannot train .*BatchNorm"),
        ("mine:one_input", "failed on a trial batch"),
        ("mine:few_labels", "failed on a trial batch .* labels N below 3"),
        ("mine:mixing", "no layer that mixes rows"),
        ("mine:dropout", "draws random numbers"),
        ("mine:max_norm", "max_norm"),
        ("mine:counting", "changes its layers.0.seen without noise"),
        ("mine:absent", "could not be imported"),
        ("builtins:max", "could not be built"),
    ],
)
def test_one_that_cannot_be_trained_is_refused_before_anything_is_spent(config, kind, message):
    with pytest.raises(FedgenError, match=message):
        fedgen.run(config | {"denoiser.kind": kind}, out="run")
    assert not Path("run").exists()


def test_a_deployed_site_and_its_server_import_it_only_if_their_owners_name_it(config, tmp_path):
    federation = Federation(tmp_path, ("a",), {"denoiser.kind": "mine:prelu"})
    client = federation.client_words("a", "--release-to", "a.safetensors")
    assert "--allow-denoiser mine:prelu would import it" in command(*client).stderr
    assert "only if you name it" in command("server", federation.kits / "server", "--out", "run").stderr
    assert not Path("imported").exists()
    assert not federation.ledger("a").charges()

    assert command(*client, "--allow-denoiser", "mine:prelu").returncode == 0
    server = {"denoiser.kind": "mine:prelu", "sampling.count": 600, "data.test": "test.npz"}
    assert command("aggregate", "a.safetensors", *words(server), "--out", "run").returncode == 0
    assert json.loads((tmp_path / "run/result.json").read_text())["accuracy"] > 0.9
