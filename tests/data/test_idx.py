import gzip

import numpy as np
import pytest

from tests.data.helpers import idx_bytes, loaded, pixels, refused

TRAIN, TEST = pixels(4, 5, 7), pixels(2, 5, 7, seed=1)


def write(folder, pattern="{split}-{part}-idx{rank}-ubyte", test="t10k", packed=False):
    folder.mkdir(exist_ok=True)
    for split, images, labels in [("train", TRAIN, [2, 0, 1, 0]), (test, TEST, [1, 2])]:
        for part, array in [("images", images), ("labels", labels)]:
            content = gzip.compress(idx_bytes(array)) if packed else idx_bytes(array)
            (folder / pattern.format(split=split, part=part, rank=np.ndim(array))).write_bytes(content)


@pytest.mark.parametrize("subfolder", [".", "raw"])
@pytest.mark.parametrize(
    ("pattern", "test", "packed"),
    [
        ("{split}-{part}-idx{rank}-ubyte", "t10k", False),
        ("{split}-{part}-idx{rank}-ubyte.gz", "t10k", True),
        ("{split}-{part}-idx{rank}-ubyte.gz", "t10k", False),
        ("{split}-{part}.idx{rank}-ubyte", "t10k", False),
        ("kuzushiji-{split}-{part}-idx{rank}-ubyte.GZ", "test", True),
        ("{split}_{part}.idx", "test", False),
    ],
)
def test_usual_layouts(tmp_path, subfolder, pattern, test, packed):
    write(tmp_path / subfolder, pattern, test, packed)
    data = loaded(tmp_path)
    assert np.array_equal(data.train.images, TRAIN[..., None])
    assert np.array_equal(data.test.images, TEST[..., None])
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([2, 0, 1, 0], [1, 2])


def test_emnist_is_stored_by_columns(tmp_path):
    write(tmp_path, "emnist-letters-{split}-{part}-idx{rank}-ubyte", "test")
    assert np.array_equal(loaded(tmp_path).train.images[..., 0], TRAIN.transpose(0, 2, 1))


def test_packed_twins_and_system_files_are_ignored(tmp_path):
    write(tmp_path)
    for name in ["train-images-idx3-ubyte.gz", "._train-images-idx3-ubyte"]:
        (tmp_path / name).write_bytes(b"something else")
    (tmp_path / "train-images").mkdir()
    assert np.array_equal(loaded(tmp_path).train.images, TRAIN[..., None])


def test_labels_wider_than_a_byte(tmp_path):
    write(tmp_path)
    labels = b"\0\0\x0c\x01" + np.array([4, 300, 0, 1, 2], ">i4").tobytes()
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(labels)
    assert loaded(tmp_path).train.labels.tolist() == [300, 0, 1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut off or damaged"),
        (idx_bytes(TRAIN)[:9], "cut off or damaged"),
        (idx_bytes(TRAIN)[:-1], "cut off or damaged"),
        (idx_bytes(TRAIN) + b"\0", "cut off or damaged"),
        (gzip.compress(idx_bytes(TRAIN))[:-20], "cut off or damaged"),
        (gzip.compress(idx_bytes(TRAIN))[:-8] + bytes(8), "cut off or damaged"),
        (b"<html>Please log in</html>", "not an IDX file"),
    ],
    ids=["empty", "header", "short", "long", "short gzip", "gzip checksum", "web page"],
)
def test_a_damaged_file_is_named(tmp_path, content, message):
    write(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with refused(f"train-images-idx3-ubyte is {message}"):
        loaded(tmp_path)


def test_incomplete_folders_are_refused(tmp_path):
    with refused("holds no images"):
        loaded(tmp_path)
    write(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    with refused("train-images-idx3-ubyte has no file of labels"):
        loaded(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").unlink()
    with refused("no training images"):
        loaded(tmp_path)


def test_two_data_sets_in_one_folder_are_refused(tmp_path):
    write(tmp_path, "digits-{split}-{part}")
    write(tmp_path, "letters-{split}-{part}")
    with refused("several data sets"):
        loaded(tmp_path)
