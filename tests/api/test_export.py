"""What `fedgen sample` writes, as others load it."""

import shutil

import numpy as np
import pytest

import fedgen
from fedgen import FedgenError
from fedgen.data.readers.npz import read_npz
from tests.deployment.federation import invoke
from tests.helpers import NO_DENOISER, QUICK, SMALL_PRIOR, stripes

# The first two are also names of splits.
CLASSES = ("train", "test", "```\n# <b>")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secret-place")
    train = stripes()
    np.savez(folder / "a.npz", images=train.images, labels=train.labels, classes=CLASSES)
    own = {"data.source": str(folder / "a.npz"), "report.picture_score": True, "sampling.count": 300}
    return fedgen.run(QUICK | NO_DENOISER | SMALL_PRIOR | own, out=folder / "run")


def test_a_folder_loads_with_hugging_face_and_has_a_data_card(run, tmp_path):
    import datasets

    invoke("sample", run.folder, "--count", 30, "--out", out := tmp_path / "pictures")
    loaded = datasets.load_dataset(str(out), cache_dir=tmp_path / "cache")
    assert {name: len(split) for name, split in loaded.items()} == {"train": 30}
    assert loaded["train"].features["label"].num_classes == 3
    assert loaded["train"][0]["image"].size == (8, 9)
    card = (out / "README.md").read_text()
    assert "ε=10, δ=1e-05 for each record" in card
    assert '\n      "```\\n# <b>": ' in card
    assert "not fit for" in card
    assert "secret-place" not in card


def test_the_card_gives_a_score_on_private_images_only_on_request(run, tmp_path):
    score = f"{run.pictures.accuracy:.1%}"
    assert run.pictures.accuracy > 0.9
    card = fedgen.sample(run, 3).card
    assert "withheld" in card
    assert score not in card
    invoke("sample", run.folder, "--count", 3, "--share-score", "--out", tmp_path / "a")
    assert score in (tmp_path / "a" / "README.md").read_text()
    config = shutil.copytree(run.folder, tmp_path / "public") / "config.yaml"
    config.write_text(config.read_text().replace("  test: null", "  test: fashion-mnist"))
    assert score in fedgen.sample(config.parent, 3).card


def test_arrays_have_the_latents_or_the_form_of_dpimagebench(run, tmp_path):
    common = ("sample", run.folder, "--count", 12, "--seed", 1, "--out")
    invoke(*common, tmp_path / "own.npz")
    invoke(*common, tmp_path / "gen.npz", "--format", "dpimagebench")
    samples = fedgen.sample(run, 12, seed=1)
    assert np.bincount(samples.labels).tolist() == [4, 4, 4]
    assert np.array_equal(read_npz(tmp_path / "own.npz").images, samples.images)
    with np.load(tmp_path / "own.npz") as own, np.load(tmp_path / "gen.npz") as theirs:
        assert np.array_equal(own["latents"], samples.latents)
        assert own["card"] == samples.card
        assert (theirs.files, theirs["x"].shape, theirs["x"].dtype) == (["x", "y"], (12, 1, 9, 8), np.float32)
        assert np.allclose(255 * theirs["x"][:, 0], samples.images[..., 0], atol=1e-3)
        assert np.array_equal(theirs["y"], samples.labels)


@pytest.mark.parametrize(
    ("name", "format", "cause"),
    [
        ("a", "dpimagebench", "has the ending"),
        ("a.npz", "folder", "lacks the ending"),
        ("a", "tar", "no format"),
    ],
)
def test_a_format_that_does_not_fit_the_name_is_refused(run, tmp_path, name, format, cause):
    with pytest.raises(FedgenError, match=cause):
        invoke("sample", run.folder, "--count", 3, "--format", format, "--out", tmp_path / name)
    assert not list(tmp_path.iterdir())
