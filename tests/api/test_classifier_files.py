"""What the files that leave a run say: how pixels are read and what was lost, and nothing of this machine."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import fedgen
from fedgen.classifier import storage
from fedgen.config.data import DataSettings
from fedgen.progress import Notice
from tests.encoders.helpers import change_json, on_encoder, write_encoder
from tests.helpers import CLASSES, NO_DENOISER, QUICK, SMALL_PRIOR, USUAL_PRIOR, stripes

SMALL = QUICK | SMALL_PRIOR | {**NO_DENOISER, "partition.clients": 2, "sampling.count": 200}
THIRTEEN_BITS = {"range": [0, 8191], "window": None, "background": "white"}
DEFAULTS = {"range": None, "window": None, "background": "black"}


def deep(counts, seed=0):
    """13-bit images, which are nearly black unless `data.range` says so."""
    data = stripes(counts, seed=seed)
    return data.images.astype(np.uint16) * 32, data.labels


TEST = deep((10, 10, 0), seed=9)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """No site has the last class."""
    folder = tmp_path_factory.mktemp("files")
    config = SMALL | {"data.range": "0,8191", "data.background": "white", "data.classes": CLASSES}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDGEN_STATE", str(folder / "state"))
        config |= {"privacy.reproducible": True}
        return fedgen.run(config, data=deep((200, 200, 0)), test=TEST, out=folder / "run").folder


@pytest.fixture
def lone(run, tmp_path):
    for path in run.glob("classifier.*"):
        shutil.copy(path, tmp_path)
    return tmp_path / "classifier.safetensors"


def probabilities(classifier, **options):
    return fedgen.predict(classifier, TEST, **options).probabilities


def notices(call, *arguments, **options):
    call(*arguments, **options, progress=(events := []).append)
    return " ".join(event.text for event in events if isinstance(event, Notice))


def in_onnx(classifier, key):
    return json.loads(storage.onnx_facts(classifier.with_suffix(".onnx"))[key])


def rewrite_card(path, change):
    with safetensors.safe_open(path, "pt") as file:
        card = json.loads(file.metadata()["fedgen"])
    change(card)
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors, path, {"fedgen": json.dumps(card)})


def test_a_lone_classifier_reads_pixels_as_its_run_did_unless_told_otherwise(run, lone):
    assert fedgen.evaluate(lone, TEST).accuracy > 0.9
    assert np.array_equal(probabilities(lone), probabilities(run))
    assert in_onnx(lone, "reading") == THIRTEEN_BITS
    for stated in ({"data.range": None}, {"data.window": "40,400"}):
        assert not np.allclose(probabilities(lone, settings=stated), probabilities(run), atol=0.05)


def test_a_sites_reading_replaces_the_coordinators_even_if_it_is_the_default(run, lone):
    storage.set_reading(lone, DataSettings())
    storage.set_onnx_reading(lone.with_suffix(".onnx"), DataSettings())
    assert np.array_equal(probabilities(lone), probabilities(run, settings={"data.range": None}))
    assert (in_onnx(lone, "reading"), in_onnx(lone, "classes")) == (DEFAULTS, list(CLASSES))


def test_adapting_outlives_a_failed_export_quietly_and_leaves_no_earlier_one(
    lone, tmp_path, monkeypatch, capfd
):
    out, export = tmp_path / "own.safetensors", torch.onnx.export
    monkeypatch.setattr(storage, "_LARGEST_ONNX", 0)
    fedgen.adapt(lone, deep((20, 20, 0)), out)
    assert [path.stat().st_mode & 0o077 for path in tmp_path.glob("own.*")] == [0, 0, 0]

    class Inexpressible(torch.nn.Module):
        def forward(self, images):
            return images.lgamma()

    monkeypatch.setattr(
        torch.onnx, "export", lambda _, *rest, **options: export(Inexpressible(), *rest, **options)
    )
    events = []
    assert fedgen.adapt(lone, deep((20, 20, 0)), out, progress=events.append).onnx is None
    assert any("no own.onnx, as ONNX cannot" in one.text for one in events if isinstance(one, Notice))
    assert [*tmp_path.glob("own.*")] == [out]
    assert capfd.readouterr() == ("", "")


def test_a_file_in_the_place_of_onnx_data_is_not_overwritten(lone, tmp_path):
    (tmp_path / "own.onnx.data").write_text("another program's weights")
    with pytest.raises(fedgen.FedgenError, match=r"own\.onnx\.data exists"):
        fedgen.adapt(lone, deep((20, 20, 0)), tmp_path / "own.safetensors")


def test_an_adapted_classifier_keeps_the_reading_that_it_was_adapted_with(lone, tmp_path):
    inherited = fedgen.adapt(lone, deep((20, 20, 0)), tmp_path / "own.safetensors").file
    assert in_onnx(inherited, "reading") == THIRTEEN_BITS
    images, labels = deep((20, 20, 0))
    stated = fedgen.adapt(lone, (images // 4, labels), inherited, settings={"data.range": "0,1023"}).file
    assert in_onnx(stated, "reading")["range"] == [0, 1023]
    assert fedgen.evaluate(stated, (TEST[0] // 4, TEST[1])).accuracy > 0.9


def test_an_earlier_classifier_takes_what_it_lacks_from_its_run(run, tmp_path):
    named = shutil.copytree(run, tmp_path / "run") / "classifier.safetensors"
    rewrite_card(named, lambda card: (card.pop("reading"), card.pop("unlearned", None)))
    for given in (named, named.parent):
        assert np.array_equal(probabilities(given), probabilities(run))
        assert "no example of 'bottom'" in notices(probabilities, given)
    lone = shutil.copy(named, tmp_path)
    assert "does not say how it reads pixels" in notices(probabilities, lone)
    assert not notices(probabilities, lone, settings={"data.range": "0,8191"})


def test_a_card_with_an_impossible_reading_is_refused(lone):
    rewrite_card(lone, lambda card: card["reading"].update(window=[40, 400]))
    with pytest.raises(fedgen.FedgenError, match="damaged"):
        probabilities(lone)


@pytest.mark.parametrize(("counts", "lost"), [((20, 20, 0), ["bottom"]), ((20, 0, 20), [])])
def test_an_adapted_classifier_names_the_classes_that_nobody_had(lone, tmp_path, counts, lost):
    own = fedgen.adapt(lone, deep(counts), tmp_path / "own.safetensors").file
    assert list(storage.read_card(own).unlearned) == in_onnx(own, "unlearned") == lost
    for use in (fedgen.predict, fedgen.evaluate):
        assert ("Warning: the classifier saw no example of 'bottom'" in notices(use, own, TEST)) == bool(lost)


def test_adapting_warns_only_if_the_run_protects_people_and_the_images_name_nobody(lone, tmp_path):
    images, labels = deep((20, 20, 0))
    np.savez(named := tmp_path / "named.npz", images=images, labels=labels, whose=np.arange(40) // 2)
    rewrite_card(lone, lambda card: card.update(unit="group"))
    own = tmp_path / "own.safetensors"
    assert "name nobody" in notices(fedgen.adapt, lone, (images, labels), own)
    assert "name nobody" not in notices(fedgen.adapt, lone, named, own, settings={"data.group": "whose"})


def unpacked(path):
    if path.suffix != ".npz":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist())).replace(b"\0", b"")


def test_no_file_for_sharing_holds_a_local_path(tmp_path, monkeypatch):
    """The encoder's relative folder looks like a name on the hub."""
    monkeypatch.chdir(tmp_path)
    folder = write_encoder(tmp_path / "alice/secret-project")
    change_json(folder / "config.json", _name_or_path=str(folder))
    data = stripes((60, 60, 60))
    np.savez(source := tmp_path / "data.npz", images=data.images, labels=data.labels)
    fedgen.run(SMALL | USUAL_PRIOR | on_encoder("alice/secret-project") | {"data.source": source}, out="run")
    shared = [*Path("run").glob("classifier.*"), Path("run/synthetic.npz"), *Path("run/releases").iterdir()]
    shared.remove(Path("run/classifier.html"))
    contents = {path: unpacked(path) for path in shared}

    # The first releases stored the folder.
    rewrite_card(
        Path("run/classifier.safetensors"), lambda card: card["front"]["encoder"].update(name=str(folder))
    )
    adapted = fedgen.adapt("run", source, "own.safetensors")
    contents |= {path: unpacked(path) for path in (adapted.file, adapted.onnx)}
    local = (
        "secret-project",
        tmp_path.name,
        sys.prefix + "/",
        str(Path(fedgen.__file__).parent),
        "site-packages",
    )
    assert len(contents) == 8
    assert [(path, one) for path in contents for one in local if one.encode() in contents[path]] == []
