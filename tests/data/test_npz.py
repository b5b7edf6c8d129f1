import numpy as np
import pytest

from fedgen.data.images import ImageSet
from fedgen.data.npz import read_npz, write_npz
from fedgen.errors import FedgenError
from tests.data.helpers import labelled, loaded, pixels, refused, saved


@pytest.mark.parametrize("count", [0, 5])
def test_what_is_written_is_read_back(tmp_path, count):
    images = ImageSet(pixels(count, 6, 9, 3), np.arange(count) % 2, ("größe", "猫", "unused"))
    write_npz(tmp_path / "new" / "set.npz", images)
    again = read_npz(tmp_path / "new" / "set.npz")
    assert np.array_equal(again.images, images.images)
    assert np.array_equal(again.labels, images.labels)
    assert again.classes == images.classes
    with np.load(tmp_path / "new" / "set.npz", allow_pickle=False) as arrays:
        assert sorted(arrays) == ["classes", "format", "images", "labels"]
        assert (arrays["format"], arrays["classes"].dtype.kind) == (1, "U")


def test_medmnist_layout(tmp_path):
    arrays = {}
    for seed, (split, count) in enumerate([("train", 6), ("val", 3), ("test", 4)]):
        arrays[f"{split}_images"] = pixels(count, 8, 8, 3, seed=seed)
        arrays[f"{split}_labels"] = (np.arange(count, dtype=np.uint8) % 3)[:, None]
    data = loaded(saved(tmp_path / "full.npz", **arrays))
    assert np.array_equal(data.train.images, arrays["train_images"])
    assert np.array_equal(data.test.images, arrays["test_images"])
    assert (data.train.labels.tolist(), data.train.labels.dtype) == ([0, 1, 2, 0, 1, 2], np.int64)
    assert data.train.classes == ("0", "1", "2")

    del arrays["test_images"], arrays["test_labels"]
    assert np.array_equal(loaded(saved(tmp_path / "val.npz", **arrays)).test.images, arrays["val_images"])


@pytest.mark.parametrize("labels", [[0.0, 1.0], [False, True], np.array([0, 1], ">u2")])
def test_whole_numbers_of_any_type_are_labels(tmp_path, labels):
    train = loaded(labelled(tmp_path / "set.npz", labels, classes=[b"no", b"yes "])).train
    assert (train.labels.tolist(), train.classes) == ([0, 1], ("no", "yes"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.array([0, 1], object)}, "'labels' .* needs pickle"),
        ({"classes": np.array(["a", "b"], object)}, "'classes' .* needs pickle"),
        ({"labels": np.ones((2, 14), int)}, "14 labels per image .*multi-label"),
        ({"labels": 1}, r"shape \(\)"),
        ({"labels": np.ones((2, 8, 8), int)}, r"shape \(2, 8, 8\)"),
        ({"labels": [0, 0.5]}, "not whole numbers"),
        ({"labels": [0, np.nan]}, "not whole numbers"),
        ({"labels": ["a", "b"]}, "not whole numbers"),
        ({"labels": [0, -1]}, "label -1"),
        ({"labels": [0, 10**12]}, "label 1000000000000"),
        ({"labels": [0, 2], "classes": ["a", "b"]}, "label 2; .* 0 and 1"),
        ({"labels": [0, 1, 1]}, "2 images but 3 labels"),
        ({"classes": ["a", "a"]}, "'a' more than once"),
        ({"classes": "ab"}, "not a list of names"),
        ({"images": np.zeros((2, 8, 8))}, "float64"),
        ({"images": pixels(2, 3, 8, 8)}, r"shape \(2, 3, 8, 8\)"),
        ({"images": pixels(2, 64)}, r"shape \(2, 64\)"),
        ({"images": pixels(2, 0, 8)}, r"shape \(2, 0, 8\)"),
        ({"test_images": pixels(2, 8, 8)}, "both test_images and test_labels"),
        ({"format": 2}, "upgrade fedgen"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, change, message):
    path = saved(tmp_path / "set.npz", **{"images": pixels(2, 8, 8), "labels": [0, 1]} | change)
    with refused(message):
        loaded(path)


@pytest.mark.parametrize("read", [loaded, read_npz])
def test_unknown_array_names_are_listed(tmp_path, read):
    with refused("holds 'x', 'y'"):
        read(saved(tmp_path / "set.npz", x=pixels(2, 8, 8), y=[0, 1]))


def test_a_missing_file_is_named(tmp_path):
    with refused(r"Cannot read .*gone\.npz"):
        read_npz(tmp_path / "gone.npz")


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_cut_off_file_is_refused(tmp_path, kept):
    path = labelled(tmp_path / "set.npz", [0, 1])
    content = path.read_bytes()
    path.write_bytes(content[: int(kept * len(content))])
    with refused(r"set\.npz is cut off or damaged"):
        loaded(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_damaged_byte_gives_a_traceback_or_other_images(tmp_path, save):
    path, images = tmp_path / "set.npz", pixels(2, 4, 4)
    save(path, images=images, labels=[0, 1])
    content, refusals = path.read_bytes(), 0
    for position in range(len(content)):
        changed = bytearray(content)
        changed[position] ^= 1 << position % 8
        path.write_bytes(changed)
        try:
            again = read_npz(path)
        except FedgenError:
            refusals += 1
        else:
            assert np.array_equal(again.images[..., 0], images)
            assert again.labels.tolist() == [0, 1]
    assert refusals > len(content) / 2
