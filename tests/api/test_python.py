from typing import get_args

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import fedgen
from fedgen.classifier import storage
from fedgen.classifier.choice import Card, build
from fedgen.classifier.networks import NETWORKS
from fedgen.config.settings import Network
from tests.helpers import CLASSES, LIGHT, command, stripes, words, write_stripes

OWN = """
from torch import nn

def make(size, channels, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(72, classes))
"""


def pair(**options):
    data = stripes(**options)
    return data.images, [CLASSES[label] for label in data.labels]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_arrays_and_datasets_serve_as_data_and_other_images_get_another_folder():
    first = fedgen.run(LIGHT, data=pair(), test=pair(seed=1))
    assert (first.accuracy > 0.9, first.evaluation) == (True, "test")
    other = stripes(seed=2)
    dataset = torch.utils.data.TensorDataset(
        torch.tensor(other.images).permute(0, 3, 1, 2) / 255, torch.tensor(other.labels)
    )
    assert fedgen.run(LIGHT, data=dataset).evaluation == "held_out"
    assert fedgen.run(LIGHT, data=pair(seed=3), test=pair(seed=1)).folder != first.folder
    assert fedgen.run(LIGHT, data=pair(), test=pair(seed=1)) == first


def test_images_in_the_settings_are_pointed_to_their_argument():
    with pytest.raises(fedgen.FedgenError, match=r"fedgen\.run\(data="):
        fedgen.run({"data": {"source": pair()}})


def test_a_natural_split_keeps_its_sites():
    result = fedgen.run(LIGHT, data={"north": pair(counts=(200, 200, 0)), "south": pair(counts=(0, 0, 200))})
    assert [client.name for client in result.clients] == ["north", "south"]
    assert result.accuracy > 0.9


@pytest.mark.parametrize("kind", get_args(Network))
def test_each_classifier_learns_and_loads(kind):
    result = fedgen.run(LIGHT | {"classifier.kind": kind}, data=pair())
    assert result.accuracy > 0.9
    assert fedgen.load(result)(torch.zeros(1, 1, 9, 8)).shape == (1, 3)
    assert (result.folder / "classifier.onnx").exists()


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("size", [(4, 4), (33, 100)])
def test_each_classifier_exports_at_awkward_sizes(kind, size, tmp_path):
    onnxruntime.disable_telemetry_events()
    card = Card(network=kind, classes=CLASSES, size=size, channels=3)
    model, images = build(card, None), torch.rand(3, 3, *size)
    assert storage.export_onnx(tmp_path / "model.onnx", model, card, print)
    [logits] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})
    assert np.allclose(logits, model(images).detach(), atol=1e-4)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4 * 7 * 6, 3)

    def forward(self, images):
        return self.head(self.convolution(images).view(len(images), -1))


def test_a_copy_of_the_users_module_is_trained():
    module = Viewing()
    before = module.head.weight.clone()
    result = fedgen.run(LIGHT, data=pair(channels=3), classifier=module)
    assert result.accuracy > 0.9
    assert torch.equal(module.head.weight, before)
    assert not torch.equal(fedgen.load(result, classifier=Viewing()).head.weight, before)


def test_a_classifier_that_does_not_fit_is_refused_before_anything_is_spent(tmp_path):
    with pytest.raises(fedgen.FedgenError, match="must map images N×1×9×8 to logits N×3"):
        fedgen.run(LIGHT, data=pair(), classifier=Viewing())
    assert not list(tmp_path.iterdir())


def test_a_run_folder_never_decides_what_code_is_imported(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    source = write_stripes(tmp_path / "data.npz")
    ran = command("run", *words(LIGHT), f"data.source={source}", "classifier.kind=mine:make", "--out", "run")
    assert ran.returncode == 0
    with pytest.raises(fedgen.FedgenError, match="--classifier"):
        fedgen.load("run")
    assert '"accuracy": ' in command("evaluate", "run", source, "--classifier", "mine:make", "--json").stdout


@pytest.mark.parametrize(("side", "classes", "each"), [(8, 130, 50), (128, 2, 150)])
def test_the_default_method_learns_at_extreme_sizes_and_class_counts(side, classes, each):
    """The labels of 130 classes do not fit a signed byte."""
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(classes), each)
    coarse = random.uniform(40, 215, (classes, 8, 8))[labels] + random.normal(0, 12, (len(labels), 8, 8))
    images = coarse.clip(0, 255).astype(np.uint8).repeat(side // 8, 1).repeat(side // 8, 2)
    result = fedgen.run(
        {"partition.clients": 2, "effort": 0.1, "sampling.pictures": 500}, data=(images, labels)
    )
    assert result.accuracy > 0.8
    with np.load(result.folder / "synthetic.npz") as synthetic:
        assert synthetic["images"].shape[1:] == (side, side, 1)
