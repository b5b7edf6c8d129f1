import subprocess
import sys

import numpy as np
import pytest

from fedgen.config.data import DataSettings
from fedgen.config.loading import load_settings
from fedgen.data.sources import read_for_scoring
from fedgen.errors import FedgenError
from tests.data.helpers import Heard, inspected, labelled, loaded, pixels, refused, saved


@pytest.fixture
def path(tmp_path):
    return tmp_path / "set.npz"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("fashion_mnist", "did you mean 'fashion-mnist'"),
        ("CIFAR-10", "did you mean 'cifar10'"),
        ("xrays", "one of demo, fashion-mnist, mnist"),
        ("mnist.npz", "mnist.npz does not exist"),
        ("~no-such-user/mnist", "does not exist"),
        ("notes.pdf", "not a kind of source"),
    ],
)
def test_a_source_that_is_not_there(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.pdf").touch()
    with refused(message):
        loaded(source)


def test_only_inferred_facts_are_assumed_public(path):
    labelled(path, [0, 1])
    assert loaded(path).assumed_public == ("classes", "size", "channels")
    assert loaded(path, size=8).assumed_public == ("classes", "channels")
    assert loaded(path, classes="0,1", size=8, channels=1).assumed_public == ()


@pytest.mark.parametrize(
    ("labels", "names", "stated", "expected"),
    [
        ([0, 1, 1], ["cat", "dog", "unused"], "bird,dog,cat", [2, 1, 1]),
        ([0, 1, 1], ["CAT", "cafe\u0301"], "caf\u00e9,cat", [1, 0, 0]),
        (["dog", "cat ", "Dog"], None, "dog,cat", [0, 1, 0]),
        ([0, 1, 1], None, "1,0", [1, 0, 0]),
        ([1, 2, 10], None, "1,2,10", [0, 1, 2]),
        ([10, 20], None, "20,10", [1, 0]),
        ([0, 1, 1], None, "dog,cat,bird", [0, 1, 1]),
        ([0, 1, 1], ["0", "1"], "no,yes", [0, 1, 1]),
        ([0, 0], None, "no,yes", [0, 0]),
    ],
)
def test_labels_match_the_stated_classes(path, labels, names, stated, expected):
    train = loaded(labelled(path, labels, **({"classes": names} if names else {})), classes=stated).train
    assert (train.labels.tolist(), train.classes) == (expected, tuple(stated.split(",")))


@pytest.mark.parametrize(
    ("labels", "names", "stated", "message"),
    [
        ([0, 1], ["cat", "dog"], "cat,bird", "label 'dog'"),
        ([0, 1], ["cat", "dog"], "a,b", "label 'cat'"),
        ([0, 1], None, "1,2", "label '0'"),
        ([0, 0], None, "1,2", "label '0'"),
        ([0, 1, 2], None, "cat,dog", "label '2'"),
        ([0, 1], None, "cat,cat", "'cat' more than once"),
    ],
)
def test_a_label_outside_the_stated_classes_is_named(path, labels, names, stated, message):
    with refused(message):
        loaded(labelled(path, labels, **({"classes": names} if names else {})), classes=stated)


@pytest.mark.parametrize(
    ("arrays", "message", "remedy"),
    [
        ({"labels": [0, 0]}, "only one class", {"classes": "a,b"}),
        ({"labels": [0, 1], "classes": ["a", "b", ""]}, "empty", {"classes": "a,b"}),
    ],
)
def test_inferred_facts_keep_the_bounds_of_the_settings(path, arrays, message, remedy):
    labelled(path, **arrays)
    with refused(message):
        loaded(path)
    assert len(loaded(path, **remedy).train) == 2


def test_an_empty_source_is_refused(path):
    with refused("no training images"):
        loaded(labelled(path, []))


def test_a_separate_test_set_is_brought_to_the_training_form(path, tmp_path):
    labelled(path, [0, 1], classes=["cat", "dog"], test_images=pixels(5, 8, 8), test_labels=[0] * 5)
    other = labelled(tmp_path / "other.npz", [0, 0, 1], size=(12, 9, 3), classes=["dog", "cat"])
    test = loaded(path, test=str(other)).test
    assert (test.images.shape, test.labels.tolist(), test.classes) == (
        (3, 8, 8, 1),
        [1, 1, 0],
        ("cat", "dog"),
    )
    assert loaded(other).test is None
    assert len(loaded(other, test=str(path)).test) == 5


def test_the_test_set_adds_no_class(path):
    labelled(path, [0, 1], test_images=pixels(1, 8, 8), test_labels=[2])
    with refused("test data .* label '2'.*data.classes"):
        loaded(path)


def test_validation_comes_from_the_training_data_alone(path):
    images = np.arange(100, dtype=np.uint8).repeat(16).reshape(100, 4, 4)
    saved(path, images=images, labels=np.arange(100) % 7, test_images=pixels(3, 4, 4), test_labels=[0] * 3)

    def held_out(seed):
        data = loaded(path, seed, validation=0.2, test="never-opened.npz")
        kept, held = data.train.images[:, 0, 0, 0], data.test.images[:, 0, 0, 0]
        assert (data.evaluation, len(held)) == ("validation", 20)
        assert sorted([*kept, *held]) == list(range(100))
        assert np.array_equal(data.test.labels, held % 7)
        return held.tolist()

    assert held_out(0) == held_out(0) != held_out(1)


@pytest.mark.parametrize("share", [0.01, 0.99])
def test_validation_must_leave_images_on_both_sides(path, share):
    with refused("data.validation"):
        loaded(labelled(path, [0, 1, 1]), validation=share)


def test_without_a_test_split_each_class_gives_its_share(path):
    images = np.arange(111, dtype=np.uint8).repeat(16).reshape(111, 4, 4)
    labels = np.repeat([0, 1, 2], [100, 10, 1])
    saved(path, images=images, labels=labels)
    heard = Heard()
    data = loaded(path, progress=heard)
    kept, held = data.train.images[:, 0, 0, 0], data.test.images[:, 0, 0, 0]
    assert (data.evaluation, data.test.counts().tolist()) == ("held_out", [20, 2, 0])
    assert sorted([*kept, *held]) == list(range(111))
    assert np.array_equal(data.test.labels, labels[held])
    assert "22 of the 111 images are held out" in heard.text
    assert loaded(path).test.fingerprint() == data.test.fingerprint() != loaded(path, 1).test.fingerprint()
    assert loaded(path, holdout=0).test is None
    assert loaded(path, holdout=0.99).train.counts().tolist() == [1, 1, 1]


def test_inspecting_and_scoring_take_the_splits_as_they_are(path):
    arrays = {"images": pixels(9, 8, 8), "labels": [0] * 9}
    for split, count in [("train", 9), ("val", 2), ("test", 3)]:
        if split != "train":
            arrays |= {f"{split}_images": pixels(count, 8, 8, seed=count), f"{split}_labels": [0] * count}
        saved(path, **arrays)
        found = inspected(path)
        assert (list(found.splits)[-1], len(found.splits[split]), len(found.splits["train"])) == (
            split,
            count,
            9,
        )
        scored, _ = read_for_scoring(DataSettings(source=path, classes="a,b", size=4, channels=3))
        assert (scored.images.shape, scored.classes) == ((count, 4, 4, 3), ("a", "b"))


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("range=4095", "two numbers"),
        ("range=9,1", "lower value first"),
        ("background=256", "grey level from 0 to 255"),
        ("background=pink", "black, white"),
    ],
)
def test_a_wrong_setting_says_what_it_should_be(setting, remedy):
    with pytest.raises(FedgenError, match=f"it should .*{remedy}"):
        load_settings(overrides=[f"data.{setting}"])


def test_reading_data_imports_no_heavy_library():
    code = "import sys, fedgen.data.sources, fedgen.contact_sheet; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "flwr", "ray", "numpy"} & set(modules) == {"numpy"}
