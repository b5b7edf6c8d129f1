from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgen.data.images import ImageSet
from fedgen.data.readers.npz import read_npz, write_npz
from fedgen.errors import FedgenError
from tests.data.helpers import labelled, loaded, pixels, refused, saved, unlabelled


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
    data = loaded(saved(tmp_path / "val.npz", **arrays))
    assert np.array_equal(data.test.images, arrays["val_images"])
    assert data.evaluation == "validation"


def test_files_are_written_and_read_back(tmp_path):
    images = ImageSet(pixels(3, 4, 4, 1), np.arange(3) % 2, ("a", "b"), ("a/1.png", "b/猫.png", "a/2.png"))
    write_npz(tmp_path / "set.npz", images.subset(np.array([2, 1])))
    assert read_npz(tmp_path / "set.npz").files == ("a/2.png", "b/猫.png")
    assert images.fingerprint() == replace(images, files=None).fingerprint()


STORAGE = {
    "uint8": lambda clean: clean,
    "int64": lambda clean: clean.astype(np.int64),
    "stretched": lambda clean: clean.astype(np.uint16) * 257,
    "shifted": lambda clean: (clean.astype(np.uint16) << 8).astype(">u2"),
    "signed": lambda clean: (clean.astype(np.int16) - 128) * 256,
    "float16": lambda clean: (clean / 255).astype(np.float16),
    "float64": lambda clean: clean / 255,
}


@given(
    shape=st.tuples(st.integers(2, 5), st.integers(4, 9), st.integers(4, 9), st.sampled_from([1, 3])),
    storage=st.sampled_from(sorted(STORAGE)),
    channels_first=st.booleans(),
    order=st.sampled_from("CF"),
    save=st.sampled_from([np.savez, np.savez_compressed]),
)
def test_arrays_give_the_same_pixels_however_stored(
    tmp_path_factory, shape, storage, channels_first, order, save
):
    clean, path = pixels(*shape), tmp_path_factory.mktemp("set") / "set.npz"
    stored = STORAGE[storage](clean.transpose(0, 3, 1, 2) if channels_first else clean)
    save(path, images=np.asarray(stored, order=order), labels=np.arange(len(clean))[:, None])
    assert np.array_equal(loaded(path).train.images, clean)


@pytest.mark.parametrize("names", ["x_train y_train x_test y_test", "X_train Y_train valid_x y_validation"])
def test_the_names_of_keras_and_one_hot_labels(tmp_path, names):
    arrays = [pixels(3, 8, 8), np.eye(3)[[2, 0, 1]], pixels(1, 8, 8), [1]]
    for name, array in (named := dict(zip(names.split(), arrays, strict=True))).items():
        np.save(tmp_path / f"{name}.npy", array)
    for source in (tmp_path, saved(tmp_path / "set.npz", **named)):
        data = loaded(source)
        assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([2, 0, 1], [1])
        assert np.array_equal(data.train.images[..., 0], arrays[0])


def test_rows_of_an_array_with_no_label_or_several_can_be_left_out(tmp_path):
    data = loaded(labelled(tmp_path / "set.npz", [[0, 1], [1, 1], [0, 0], [1, 0]]), unreadable="skip")
    assert (data.train.labels.tolist(), [one.file for one in data.skipped]) == ([1, 0], ["1", "2"])
    assert np.array_equal(data.train.images[..., 0], pixels(4, 8, 8)[[0, 3]])


def test_images_without_labels(tmp_path):
    plain = unlabelled(saved(tmp_path / "plain.npz", images=pixels(2, 8, 8)))
    assert plain.files == ("0", "1")
    assert np.array_equal(plain.images, pixels(2, 8, 8, 1))
    arrays = {"test_images": pixels(1, 8, 8), "train_images": pixels(2, 8, 8), "train_labels": np.eye(2)}
    assert unlabelled(saved(tmp_path / "split.npz", **arrays)).files == ("train/0", "train/1", "test/0")


@pytest.mark.parametrize("labels", [[0.0, 1.0], [False, True], np.array([0, 1], ">u2")])
def test_whole_numbers_of_any_type_are_labels(tmp_path, labels):
    train = loaded(labelled(tmp_path / "set.npz", labels, classes=[b"no", b"yes "])).train
    assert (train.labels.tolist(), train.classes) == ([0, 1], ("no", "yes"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.array([0, 1], object)}, "'labels' .* needs pickle"),
        ({"classes": np.array(["a", "b"], object)}, "'classes' .* needs pickle"),
        ({"labels": np.ones((2, 14), int)}, "Image 0 .* no label or several"),
        ({"labels": 1}, r"shape \(\)"),
        ({"labels": np.ones((2, 8, 8), int)}, r"shape \(2, 8, 8\)"),
        ({"labels": [0, 0.5]}, "neither whole numbers nor names"),
        ({"labels": [0, np.nan]}, "neither whole numbers nor names"),
        ({"labels": ["a", "c"], "classes": ["a", "b"]}, "label 'c'"),
        ({"labels": [0, -1]}, "label -1"),
        ({"labels": [0, 10**12]}, "label 1000000000000"),
        ({"labels": [0, 2], "classes": ["a", "b"]}, "label 2; .* 0 and 1"),
        ({"labels": [0, 1, 1]}, "2 images but 3 labels"),
        ({"classes": ["a", "a "]}, "'a' more than once"),
        ({"classes": "ab"}, "not a list of names"),
        ({"images": np.zeros((2, 8, 8), complex)}, "complex128"),
        ({"images": np.zeros((2, 8, 8), object)}, "'images' .* needs pickle"),
        (
            {"images": np.full((2, 8, 8), 200.0)},
            "Image 0 of .*set.npz .* value 200, outside 0 to 1; set data.range",
        ),
        ({"images": np.full((2, 8, 8), 256)}, "value 256, outside 0 to 255; set data.range"),
        ({"images": np.full((2, 8, 8), np.nan)}, "NaN"),
        ({"images": pixels(2, 5, 8, 8)}, r"shape \(2, 5, 8, 8\)"),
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
    with refused("holds 'a', 'b'"):
        read(saved(tmp_path / "set.npz", a=pixels(2, 8, 8), b=[0, 1]))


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
@pytest.mark.parametrize("read", [read_npz, lambda path: loaded(path).train], ids=["whole", "streamed"])
def test_no_damaged_byte_gives_a_traceback_or_other_images(tmp_path, save, read):
    path, images = tmp_path / "set.npz", pixels(2, 4, 4)
    save(path, images=images, labels=[0, 1])
    content, refusals = path.read_bytes(), 0
    for position in range(len(content)):
        changed = bytearray(content)
        changed[position] ^= 1 << position % 8
        path.write_bytes(changed)
        try:
            again = read(path)
        except FedgenError:
            refusals += 1
        else:
            assert np.array_equal(again.images[..., 0], images)
            assert again.labels.tolist() == [0, 1]
    assert refusals > len(content) / 2
