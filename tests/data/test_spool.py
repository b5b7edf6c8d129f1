import hashlib
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from fedgen import files
from fedgen.config.data import DataSettings
from fedgen.data import spool
from fedgen.data.images import ImageSet
from fedgen.data.readers.npz import read_npz, write_npz
from fedgen.data.sources import read_for_scoring
from fedgen.data.spool import SpooledArray
from fedgen.errors import FedgenError
from tests.data.helpers import loaded, pixels, written

IMAGES = pixels(12, 9, 7, 3)
LABELS = np.arange(12) % 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Every array goes to a file here, and has several parts."""
    monkeypatch.setattr(spool, "MOST_IN_MEMORY", 0)
    monkeypatch.setattr(spool, "_BLOCK_BYTES", 1000)
    monkeypatch.setenv("FEDGEN_CACHE", str(tmp_path / "spooled"))
    return tmp_path / "spooled"


def spooled(array):
    found = SpooledArray.empty(array.shape, array.dtype)
    found[:] = array
    return found


@pytest.mark.parametrize("index", [2, -1, np.s_[1:9:2], [3, 0, 3], LABELS[:5] > 0, np.arange(0), (..., 0)])
def test_a_view_of_a_view_is_indexed_like_an_array(index):
    outer = np.array([11, 4, 4, 0, 7, 2, 9])
    inner = np.array([6, 1, 0, 2, 3])
    for array in (IMAGES, spooled(IMAGES)):
        rows = spool.view(spool.view(array, outer), inner)
        assert np.array_equal(rows[index], IMAGES[outer][inner][index])
        assert np.array_equal(list(rows), IMAGES[outer][inner])


def test_the_file_has_no_name_and_shows_neither_pixels_nor_which_images_are_equal(folder):
    array = spooled(np.full((2, 8, 8, 1), 7, np.uint8))
    array._whole._file.seek(0)
    content = array._whole._file.read()
    assert (len(content), list(folder.iterdir())) == (128, [])
    assert content.count(7) < 16
    assert content[:64] != content[64:]


def test_a_disk_that_is_too_small_is_refused_before_anything_is_read(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=LABELS)
    monkeypatch.setattr(spool.shutil, "disk_usage", lambda _: SimpleNamespace(free=2000))
    with pytest.raises(files.WriteError, match=r"12 images need 2\.3 kB of temporary space.*FEDGEN_CACHE"):
        loaded(tmp_path / "a.npz")


def test_scoring_does_not_pass_over_a_training_split_that_has_no_room(tmp_path, monkeypatch):
    written(
        tmp_path / "a", ["train/a/1.png", "train/a/2.png", "train/b/3.png", "test/a/4.png", "test/b/5.png"]
    )
    monkeypatch.setattr(spool.shutil, "disk_usage", lambda _: SimpleNamespace(free=40))
    with pytest.raises(files.WriteError, match="3 images need"):
        read_for_scoring(DataSettings(source=tmp_path / "a"))


def test_a_pickled_subset_holds_only_its_own_pixels():
    content = pickle.dumps(ImageSet(spooled(IMAGES), LABELS, ("a", "b")).subset(np.array([5, 2])))
    assert np.array_equal(pickle.loads(content).images, IMAGES[[5, 2]])
    assert [at for at, image in enumerate(IMAGES) if image.tobytes() in content] == [2, 5]


@pytest.mark.parametrize("people", [None, LABELS[::-1]])
def test_the_fingerprint_is_the_one_that_stored_ledgers_hold(people):
    content = b"((12, 9, 7, 3), ('a', 'b'))" + IMAGES.tobytes() + LABELS.tobytes()
    content += b"" if people is None else people.tobytes()
    images = ImageSet(spooled(IMAGES), LABELS, ("a", "b"), people=people)
    assert images.fingerprint() == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize(
    "stored",
    [
        IMAGES,
        np.asfortranarray(IMAGES),
        IMAGES.transpose(0, 3, 1, 2).copy(),
        (IMAGES * np.uint16(257)).astype(">u2"),
    ],
)
def test_an_archive_of_arrays_is_read_and_exported_in_parts(stored, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", images=stored, labels=np.arange(12) % 3)
    train = loaded(tmp_path / "a.npz", holdout=0, rename={"2": None}).train
    write_npz(tmp_path / "b.npz", train)
    assert np.array_equal(read_npz(tmp_path / "b.npz").images, IMAGES[np.arange(12) % 3 < 2])


def test_an_array_that_ends_early_is_refused(tmp_path):
    np.save(tmp_path / "labels.npy", LABELS)
    np.save(path := tmp_path / "images.npy", IMAGES)
    path.write_bytes(path.read_bytes()[: -IMAGES[0].size])
    with pytest.raises(FedgenError, match="cut off or damaged"):
        loaded(tmp_path)
