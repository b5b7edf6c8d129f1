"""Names, splits and pixels as PyTorch's and NumPy's users hold them."""

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from fedgen.config.data import DataSettings
from fedgen.data.sources import load
from tests.data.helpers import Heard, inspected, pixels, plain, refused, saved, unlabelled

LABELS = np.array([0, 0, 0, 1])


def counts(data, **settings):
    train = load(DataSettings(holdout=0, **settings), 0, data=data).train
    return dict(zip(train.classes, train.counts().tolist(), strict=True))


def part(count):
    return pixels(count, 8, 8, seed=count), np.arange(count) % 2


class Animals(TensorDataset):
    classes = ("cat", "owl")

    def __init__(self, first):
        super().__init__(torch.tensor(pixels(4, 8, 8)), torch.tensor(LABELS + first), torch.arange(4))
        self.class_to_idx = {"owl": first, "cat": first + 1}


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("hold", [lambda one: one, lambda one: DataLoader(Subset(one, range(4)), 3, True)])
def test_class_to_idx_names_the_numbers(first, hold):
    assert counts(hold(Animals(first))) == counts(hold(Animals(first)), classes="cat,owl")
    assert counts(hold(Animals(first))) == {"owl": 3, "cat": 1}


def test_a_loader_of_a_part_is_not_read_whole():
    with refused("samples only a part"):
        counts(DataLoader(Animals(0), sampler=SubsetRandomSampler([0, 3])))


@pytest.mark.parametrize("key", ["classes", "class_names", "label_names"])
def test_an_array_of_names_decides_in_a_file_and_in_a_mapping(tmp_path, key):
    arrays = {"X": pixels(4, 8, 8), "y": LABELS, key: np.array(["owl", "cat"])}
    assert counts(arrays) == counts(saved(tmp_path / "x.npz", **arrays)) == {"owl": 3, "cat": 1}


@pytest.mark.parametrize("further", ["eval", "holdout", "test_external"])
@pytest.mark.parametrize("as_arrays", [False, True])
def test_a_second_split_like_test_is_left_out_aloud(further, as_arrays):
    given = {"train": part(20), "validation": part(6), "test": part(8), further: part(4)}
    if as_arrays:
        given = {f"{axis}_{key}": one for key in given for axis, one in zip("xy", given[key], strict=True)}
    found = load(DataSettings(), 0, heard := Heard(), data=given)
    assert (len(found.train), len(found.test), found.sites) == (20, 8, None)
    assert f"further splits '{further}'" in heard.text


@pytest.mark.parametrize("names", ["x_train x_dev x_test", "train_images images", "x_test x_holdout x_eval"])
def test_every_array_of_images_is_predicted(tmp_path, names):
    arrays = {name: pixels(2, 8, 8, seed=seed) for seed, name in enumerate(names.split())}
    assert len(set(unlabelled(saved(tmp_path / "x.npz", **arrays)).files)) == 2 * len(arrays)


def test_a_folder_from_save_to_disk(tmp_path):
    features = Features({"image": Image(), "label": ClassLabel(names=["owl", "cat"])})
    rows = {"image": [{"bytes": plain(level), "path": None} for level in range(4)], "label": LABELS}
    whole = Dataset.from_dict(rows, features)
    DatasetDict(train=whole.select([1, 2, 3]), test=whole.select([0])).save_to_disk(tmp_path)
    assert counts(tmp_path) == counts(tmp_path / "train") == {"owl": 2, "cat": 1}
    assert inspected(tmp_path).splits["test"].images[:].max() == 0


@pytest.mark.parametrize("size", [None, "8x12", "16x24"])
def test_a_site_whose_axes_are_in_another_order_is_named(size):
    images = pixels(4, 8, 12)
    with refused("site south are 12×8, as if their axes"):
        counts({"north": (images, LABELS), "south": (images[1:].swapaxes(1, 2), LABELS[1:])}, size=size)


@pytest.mark.parametrize("bounds", [None, "0,4095", "0,65535"])
def test_a_site_of_twelve_bits_beside_one_of_sixteen_is_named(bounds):
    images = pixels(4, 8, 8).astype(np.uint16)
    with refused("of south reach only 4,0.*data.range=0,4095"):
        counts({"north": (images * 257, LABELS), "south": (images * 16, LABELS)}, range=bounds)
