import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgen.data import parquet
from fedgen.errors import FedgenError

IMAGES = [{"bytes": b"one", "path": "x\\a.png"}, {"bytes": b"two", "path": None}]


def write(path, columns, group=None, **classes):
    features = {column: {"names": names, "_type": "ClassLabel"} for column, names in classes.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if classes else None
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=group)
    return path


def read(*files, need_labels=True, **columns):
    stated = {"file_column": None, "label_column": None, "site_column": None} | columns
    return parquet.read(files, need_labels=need_labels, **stated)


def find(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    found = parquet.find(folder)
    return {split: " ".join(file.relative_to(folder).as_posix() for file in found[split]) for split in found}


@pytest.mark.parametrize(
    ("expected", "others"),
    [
        (
            {
                "train": "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet",
                "val": "data/validation-00000-of-00001-3fa9c2.parquet",
            },
            "README.md data/extra-00000-of-00001.parquet .cache/train.parquet a.png b.png c.png d.png e.png",
        ),
        ({"train": "en/train/2.parquet en/train/10.parquet", "test": "en/test/0000.parquet"}, ""),
        ({"train": "mnist-train.parquet", "test": "test_set.PARQUET"}, "._test.parquet"),
        ({None: "part-0.parquet part-1.parquet"}, ""),
        ({None: "contest.parquet"}, ""),
        ({}, "metadata.parquet cat/a.png dog/b.png"),
        ({}, "labels.csv"),
    ],
)
def test_files_are_found_by_split_without_pyarrow(tmp_path, monkeypatch, expected, others):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert find(tmp_path, " ".join([*expected.values(), others])) == expected


def test_a_single_file_is_found(tmp_path):
    (file := tmp_path / "test-00001-of-00002.parquet").touch()
    (tmp_path / "a.csv").touch()
    assert parquet.find(file) == {"test": [file]}
    assert parquet.find(tmp_path / "a.csv") == parquet.find(tmp_path / "absent") == {}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("small/train-0.parquet large/train-0.parquet", "more than one data set"),
        ("train.parquet train_small.parquet", "more than one data set"),
        ("train-00000-of-00003.parquet train-00002-of-00003.parquet", "one of 3 parts, but its folder has 2"),
    ],
)
def test_a_mixed_or_partial_download_is_refused(tmp_path, names, message):
    with pytest.raises(FedgenError, match=message):
        find(tmp_path, names)


@given(
    shards=st.lists(
        st.lists(st.tuples(st.binary(max_size=9), st.integers(-1, 2)), min_size=1, max_size=9),
        min_size=1,
        max_size=3,
    ),
    repeats=st.sampled_from([1, 30]),
    group=st.integers(5, 100),
)
def test_rows_are_read_back_in_order(tmp_path_factory, shards, repeats, group):
    folder, classes = tmp_path_factory.mktemp("shards"), ["dog", "NA", "a|b"]
    shards = [rows * repeats for rows in shards]
    for number, rows in enumerate(shards):
        columns = {"img": [{"bytes": image, "path": None} for image, _ in rows], "kind": [n for _, n in rows]}
        write(folder / f"train-{number}.parquet", columns, group, kind=classes)
    data = read(*parquet.find(folder)["train"], need_labels=False)
    rows = [row for shard in shards for row in shard]
    assert (data.count, data.classes, data.sites) == (len(rows), tuple(classes), None)
    assert data.labels == [None if label < 0 else classes[label] for _, label in rows]
    assert list(data.images()) == list(data.images()) == [image for image, _ in rows]


@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        ({"label": [3, 0], "category": ["x", "y"]}, ["3", "0"]),
        ({"Class": [1.0, 2.0]}, ["1", "2"]),
        ({"animal": pa.array([" cat", "dog"]).dictionary_encode(), "id": [1, 2]}, ["cat", "dog"]),
        ({"labels": [["cat"], ["dog"]]}, ["cat", "dog"]),
    ],
)
def test_plain_columns_give_labels(tmp_path, columns, labels):
    data = read(write(tmp_path / "a.parquet", {"image": IMAGES} | columns))
    assert (data.labels, data.classes, data.names) == (labels, None, ["x/a.png", "a.parquet#2"])


def test_settings_choose_columns(tmp_path):
    columns = {"image": IMAGES, "crop": [b"1", b"2"], "fine": [0, 1], "coarse": [0, 0], "ward": [1, 0]}
    file = write(tmp_path / "a.parquet", columns, fine=["cat", "dog"], coarse=["pet"], ward=["east", "west"])
    data = read(file, file_column="crop", label_column="Fine", site_column="ward")
    assert (list(data.images()), data.labels, data.sites) == ([b"1", b"2"], ["cat", "dog"], ["west", "east"])
    assert read(file, need_labels=False).labels == [None, None]
    with pytest.raises(FedgenError, match=r"'fine', 'coarse'; choose one with data\.label_column"):
        read(file, site_column="ward")
    with pytest.raises(FedgenError, match=r"no column 'site'; set data\.site_column"):
        read(file, site_column="site")
    with pytest.raises(FedgenError, match=r"'fine' .* holds no encoded images"):
        read(file, file_column="fine")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": [0, -1]}, "row 2, has no label"),
        ({"label": [None, 0.0]}, "row 1, has no label"),
        ({"label": [[0], [0, 1]]}, r"row 2, has the labels \[0, 1\]; multi-label"),
        ({"label": ["a", "a|b"]}, "row 2, has the labels"),
        ({"typed": [0, 2]}, "row 2, has the label 2, but names 2 classes"),
        ({"id": [1, 2]}, "no column of labels"),
        ({"image": ["a.png", "b.png"], "label": [0, 1]}, "no column of embedded images"),
        ({"image": [IMAGES[0], {"bytes": None, "path": "b.png"}], "label": [0, 1]}, "row 2, holds no image"),
    ],
)
def test_doubtful_rows_are_refused(tmp_path, columns, message):
    file = write(tmp_path / "a.parquet", {"image": IMAGES} | columns, typed=["cat", "dog"])
    with pytest.raises(FedgenError, match=message):
        list(read(file).images())


def test_parts_must_list_the_same_classes(tmp_path):
    columns = {"image": IMAGES, "label": [0, 1]}
    files = [write(tmp_path / f"{names}.parquet", columns, label=list(names)) for names in ("ab", "ba")]
    with pytest.raises(FedgenError, match="lists other classes"):
        read(*files)


def test_a_damaged_file_is_named(tmp_path):
    file = write(tmp_path / "a.parquet", {"image": IMAGES, "label": [0, 1]})
    whole = file.read_bytes()
    for content, message in [
        (whole[:-20], "cut off or damaged"),
        (whole[:4] + b"\xff" * 40 + whole[44:], "cut off or damaged"),
        (b"version https://", "git lfs pull"),
    ]:
        file.write_bytes(content)
        with pytest.raises(FedgenError, match=message):
            list(read(file).images())


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(FedgenError, match="pip install pyarrow"):
        read(tmp_path / "a.parquet")
