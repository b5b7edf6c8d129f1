import gzip
import hashlib
import io
import tarfile
from dataclasses import replace

import numpy as np
import pytest

from fedgen.data.readers.named import NAMED
from tests.data.helpers import idx_bytes, levels, loaded, pixels, refused, saved, written

BATCHES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]


@pytest.fixture
def publish(mirror, monkeypatch):
    """Serve small stand-ins for a data set's files, and make fedgen expect their checksums."""

    def publish(name, contents):
        files = []
        for remote in NAMED[name].files:
            content = mirror.files[f"/{name}/{remote.name}"] = contents[remote.name]
            algorithm = remote.checksum.partition(":")[0]
            checksum = f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"
            assert len(checksum) == len(remote.checksum)
            files.append(replace(remote, checksum=checksum, installed=None))
        monkeypatch.setitem(NAMED, name, replace(NAMED[name], files=tuple(files)))

    return publish


def tarball(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_the_demo_is_whole_and_needs_no_network():
    data = loaded("demo")
    assert (data.train.counts().tolist(), data.test.counts().tolist()) == ([1200] * 10, [200] * 10)
    assert (data.train.size, data.train.channels, data.train.classes[9]) == ((28, 28), 1, "Ankle boot")
    assert (data.assumed_public, data.evaluation) == ((), "test")
    for part, expected in [(data.train, "979127814c8cc83f"), (data.test, "8e8b02fc2db0ff9e")]:
        content = part.images[:].tobytes() + part.labels.astype(np.uint8).tobytes()
        assert hashlib.sha256(content).hexdigest().startswith(expected)


@pytest.mark.parametrize(("name", "last"), [("mnist", "9"), ("fashion-mnist", "Ankle boot")])
def test_idx_data_sets(publish, name, last):
    arrays = {
        "train-images-idx3-ubyte.gz": pixels(3, 28, 28),
        "train-labels-idx1-ubyte.gz": [4, 0, 1],
        "t10k-images-idx3-ubyte.gz": pixels(2, 28, 28, seed=1),
        "t10k-labels-idx1-ubyte.gz": [9, 2],
    }
    publish(name, {file: gzip.compress(idx_bytes(array)) for file, array in arrays.items()})
    data = loaded(name)
    assert np.array_equal(data.train.images[..., 0], pixels(3, 28, 28))
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([4, 0, 1], [9, 2])
    assert (data.train.classes[9], data.assumed_public) == (last, ())


def test_cifar10(publish):
    images = pixels(6, 32, 32, 3)
    members = {"readme.html": b"<html>"}
    for label in (3, 5, 0, 2, 1, 4):
        planes = b"".join(images[label, :, :, channel].tobytes() for channel in range(3))
        members[BATCHES[label]] = bytes([label]) + planes
    publish("cifar10", {"cifar-10-binary.tar.gz": tarball(members)})
    data = loaded("cifar10")
    assert np.array_equal(data.train.images, images[:5])
    assert np.array_equal(data.test.images, images[5:])
    assert data.train.labels.tolist() == [0, 1, 2, 3, 4]
    assert data.test.classes[data.test.labels[0]] == "dog"


@pytest.mark.parametrize(
    "content",
    [
        tarball(dict.fromkeys(BATCHES[1:], bytes(3073))),
        tarball(dict.fromkeys(BATCHES, bytes(3072))),
        tarball(dict.fromkeys(BATCHES, bytes(3073)))[:-60],
    ],
    ids=["missing batch", "short batch", "cut off"],
)
def test_a_damaged_tarball_is_refused(tmp_path, content):
    (tmp_path / "cifar.tar.gz").write_bytes(content)
    with refused("cut off or damaged"):
        loaded(tmp_path / "cifar.tar.gz")


@pytest.mark.parametrize("source", [".", "cifar-10-batches-bin", "cifar.tgz"])
def test_cifar_batches_as_a_path(tmp_path, source):
    members = {name: bytes([index % 2]) + bytes([index]) * 3072 for index, name in enumerate(BATCHES)}
    members["batches.meta.txt"] = b"ship\nfrog\n\n"
    written(tmp_path / "cifar-10-batches-bin", members)
    (tmp_path / "cifar.tgz").write_bytes(tarball(members))
    data = loaded(tmp_path / source)
    assert (levels(data.train), levels(data.test)) == ([0, 1, 2, 3, 4], [5])
    assert (data.train.classes, data.train.labels.tolist()) == (("ship", "frog"), [0, 1, 0, 1, 0])


def test_cifar100_has_its_fine_labels(tmp_path):
    data = loaded(written(tmp_path, {"train.bin": bytes([3, 70]) + bytes([9]) * 3072}))
    assert (data.train.labels.tolist(), levels(data.train)) == ([70], [9])


def test_cifar_as_pickles_is_refused(tmp_path):
    (tmp_path / "cifar.tar.gz").write_bytes(tarball({"data_batch_1": b""}))
    with refused("binary version"):
        loaded(tmp_path / "cifar.tar.gz")


def test_pathmnist(publish, tmp_path):
    images = pixels(2, 28, 28, 3)
    path = saved(
        tmp_path / "stand-in.npz",
        train_images=images,
        train_labels=[[0], [5]],
        test_images=images[:1],
        test_labels=[[8]],
    )
    publish("pathmnist", {"pathmnist.npz": path.read_bytes()})
    data = loaded("pathmnist")
    assert [data.train.classes[label] for label in data.train.labels] == ["adipose", "smooth muscle"]
    assert data.test.classes[data.test.labels[0]] == "colorectal adenocarcinoma epithelium"
