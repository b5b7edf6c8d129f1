import io
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from fedgen.config.data import DataSettings
from fedgen.data.sources import load
from tests.data.helpers import encoded, levels, pixels, refused

IMAGES, LABELS = pixels(4, 6, 8, 3), [1, 0, 2, 1]
TENSOR = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255


def given(data, test=None, **settings):
    return load(DataSettings(holdout=0, **settings), 0, data=data, test=test)


class Shuffled(IterableDataset):
    """Image i has the level i and the label i, in a new order every time."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 9

    def __iter__(self):
        return ((np.full((4, 4), index, np.uint8), index) for index in self.rng.permutation(9))


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES, np.array(LABELS)),
        [IMAGES / 255, np.array(LABELS)[:, None]],
        (TENSOR.clone().requires_grad_(), torch.tensor(LABELS)),
        (list(TENSOR), list(torch.tensor(LABELS))),
        (IMAGES.tolist(), LABELS),
        ([Image.fromarray(image) for image in IMAGES], tuple(LABELS)),
        ([Image.open(io.BytesIO(encoded(image))) for image in IMAGES], np.array(LABELS, object)),
        (np.concatenate([IMAGES, np.full((4, 6, 8, 1), 255, np.uint8)], axis=3), LABELS),
        TensorDataset(TENSOR, torch.tensor(LABELS)),
        list(zip(IMAGES, LABELS, strict=True)),
    ],
)
def test_every_form_gives_the_same_images(data):
    found = given(data)
    assert np.array_equal(found.train.images, IMAGES)
    assert (found.train.labels.tolist(), found.train.classes) == (LABELS, ("0", "1", "2"))
    assert (found.train.files, found.assumed_public) == (None, ("classes", "size", "channels"))
    assert not np.shares_memory(found.train.images, IMAGES)


def test_two_records_are_not_taken_for_images_and_labels():
    first, second = (Image.fromarray(image) for image in IMAGES[:2])
    for data in [(first, "b"), (second, "a")], ([first, second], ["b", "a"]):
        train = given(data).train
        assert (train.images[:].tolist(), train.labels.tolist()) == (IMAGES[:2].tolist(), [1, 0])


def test_mixed_pictures_with_names_and_a_test_set():
    pictures = [
        Image.new("L", (9, 5), 10),
        Image.new("RGBA", (7, 7), (9, 9, 9, 0)),
        Image.new("1", (9, 5), 1),
    ]
    data = given((pictures, ["dog", "Cat", "cat"]), (TENSOR.bfloat16(), ["DOG"] * 4))
    assert (levels(data.train), data.train.labels.tolist()) == ([10, 0, 255], [1, 0, 0])
    assert (data.test.images.shape, data.test.labels.tolist()) == ((4, 5, 9, 3), [1] * 4)


def test_a_data_set_names_its_classes_even_through_a_subset():
    dataset = TensorDataset(TENSOR, torch.tensor(LABELS))
    dataset.classes = ["zebra", "ant", "moth"]
    train = given(Subset(dataset, [1, 0])).train
    assert (train.classes, train.labels.tolist()) == (("zebra", "ant", "moth"), [0, 1])


def test_the_parts_of_a_joined_data_set_are_matched_by_class_name():
    north, south = (TensorDataset(TENSOR[at : at + 2], torch.tensor([0, 1])) for at in (0, 2))
    north.classes, south.classes = ["cat", "dog"], ["dog", "owl"]
    train = given(Subset(ConcatDataset([north, south]), [3, 0, 2, 1])).train
    assert [train.classes[label] for label in train.labels] == ["owl", "cat", "dog", "dog"]
    assert np.array_equal(train.images, IMAGES[[3, 0, 2, 1]])


class Rows(list):
    """Dict rows with the `features` of a Hugging Face data set."""

    features = MappingProxyType({"img": object(), "kind": SimpleNamespace(names=["zebra", "ant", "moth"])})


@pytest.mark.parametrize(
    "images", [IMAGES, TENSOR, [{"bytes": encoded(one), "path": None} for one in IMAGES]]
)
def test_rows_may_be_dicts(images):
    rows = [{"img": images[at], "kind": LABELS[at], "patient": at // 2} for at in range(4)]
    train = given(rows, classes="a,b,c", group="patient").train
    assert (train.labels.tolist(), train.people.tolist()) == (LABELS, [0, 0, 1, 1])
    assert np.array_equal(train.images, IMAGES)
    data = given({"train": Rows(rows[:2] + rows[3:]), "test": Rows(rows[2:3])}, group="none")
    assert (data.train.classes, data.test.labels.tolist(), data.sites) == (
        ("zebra", "ant", "moth"),
        [2],
        None,
    )


def test_joined_dict_rows_are_matched_by_class_name():
    first, second = (Rows({"img": IMAGES[at], "kind": at} for at in range(2)) for _ in range(2))
    second.features = {"kind": SimpleNamespace(names=["ant", "bee"])}
    train = given(ConcatDataset([first, Subset(second, [1, 0])])).train
    assert [train.classes[label] for label in train.labels] == ["zebra", "ant", "bee", "ant"]


def test_data_frames_give_rows_and_one_hot_labels():
    frame = pandas.DataFrame({"image": list(IMAGES), "label": list("baab")})
    for data in (frame, (IMAGES, pandas.get_dummies(frame.label))):
        train = given(data).train
        assert (train.classes, train.labels.tolist()) == (("a", "b"), [1, 0, 0, 1])


def test_a_shuffling_stream_keeps_images_with_their_labels():
    train = given(Shuffled()).train
    assert levels(train) == train.labels.tolist() != list(range(9))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (IMAGES, "of type ndarray"),
        (7, "of type int"),
        ((IMAGES, None), "not a pair of collections"),
        ((IMAGES, LABELS[:3]), "4 images but 3 labels"),
        ((list(IMAGES), LABELS[:3]), "4 images but 3 labels"),
        ((IMAGES, ["a", None, "b", "a"]), "Image 1 of the data given has no label"),
        ((IMAGES, ["a", "b", float("nan"), "a"]), "Image 2 of the data given has no label"),
        ((IMAGES, [[0, 1]] * 3 + [[1, 1]]), "Image 3 .* no label or several"),
        ((TENSOR * 2 - 1, LABELS), "outside 0 to 1; set data.range"),
        (([None] * 4, LABELS), "Image 0 of the data given holds values of type object"),
        (TensorDataset(TENSOR), r"not an \(image, label\) pair"),
        (([], []), "no training images"),
        ({}, "has 0 sites"),
    ],
)
def test_unusable_data_is_refused(data, message):
    with refused(message):
        given(data)


def test_normalised_tensors_are_read_by_their_range():
    assert np.array_equal(given((TENSOR * 2 - 1, LABELS), range="-1,1").train.images, IMAGES)
