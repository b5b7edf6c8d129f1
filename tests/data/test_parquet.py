import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import inspected, levels, loaded, plain, refused, unlabelled, written

IMAGES = [{"bytes": plain(1), "path": "x\\a.png"}, {"bytes": plain(2), "path": None}]


def write(path, columns, group=None, **classes):
    features = {column: {"names": names, "_type": "ClassLabel"} for column, names in classes.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if classes else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=group)
    return path


def names(images):
    return [images.classes[label] for label in images.labels]


def publish(folder, files):
    """Each file has one image, whose level is the file's position."""
    for level, name in enumerate(files):
        write(folder / name, {"image": [plain(level)], "label": ["a"]})
    return folder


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
        ({"train": "part-0.parquet part-1.parquet"}, ""),
        ({"train": "contest.parquet"}, ""),
    ],
)
def test_files_are_found_by_split(tmp_path, expected, others):
    files = " ".join(expected.values()).split()
    found = inspected(publish(written(tmp_path, others.split()), files))
    assert {
        split: " ".join(files[at] for at in levels(one)) for split, one in found.splits.items()
    } == expected


def test_one_file_of_several_can_be_the_source(tmp_path):
    name = "test-00001-of-00002.parquet"
    assert list(inspected(publish(tmp_path, [name]) / name).splits) == ["test"]


def test_notes_in_parquet_beside_class_folders_need_no_pyarrow(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    written(tmp_path, ["cat/one.png", "dog/two.png", "metadata.parquet"])
    assert loaded(tmp_path).train.classes == ("cat", "dog")
    with refused("pip install pyarrow"):
        loaded(tmp_path / "metadata.parquet")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("small/train-0.parquet large/train-0.parquet", "more than one data set"),
        ("train.parquet train_small.parquet", "more than one data set"),
        ("train-00000-of-00003.parquet train-00002-of-00003.parquet", "one of 3 parts, but its folder has 2"),
    ],
)
def test_a_mixed_or_partial_download_is_refused(tmp_path, files, message):
    with refused(message):
        loaded(publish(tmp_path, files.split()))


@given(
    shards=st.lists(
        st.lists(st.tuples(st.integers(0, 255), st.integers(-1, 2)), min_size=1, max_size=9),
        min_size=1,
        max_size=3,
    ),
    repeats=st.sampled_from([1, 12]),
    group=st.integers(5, 100),
)
def test_rows_are_read_back_in_order(tmp_path_factory, shards, repeats, group):
    folder, classes = tmp_path_factory.mktemp("shards"), ["dog", "NA", "a|b"]
    shards = [[(0, 0), *rows * repeats] for rows in shards]
    for number, rows in enumerate(shards):
        columns = {
            "img": [{"bytes": plain(level), "path": None} for level, _ in rows],
            "kind": [n for _, n in rows],
        }
        write(folder / f"train-{number}.parquet", columns, group, kind=classes)
    found, rows = (
        inspected(folder, unreadable="skip", copies="keep"),
        [row for shard in shards for row in shard],
    )
    train = found.splits["train"]
    assert list(zip(levels(train), train.labels, strict=True)) == [row for row in rows if row[1] >= 0]
    assert (train.classes, len(found.skipped)) == (tuple(classes), len(rows) - len(train))


@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        ({"label": [3, 0], "category": ["x", "y"]}, ["3", "0"]),
        ({"Class": [1.0, 2.0]}, ["1", "2"]),
        ({"animal": pa.array([" cat", "dog"]).dictionary_encode(), "id": [1, 2]}, ["cat", "dog"]),
        ({"labels": [["cat"], ["dog"]]}, ["cat", "dog"]),
        ({"labels": [[0, 0, 1], [1, 0, 0]]}, ["2", "0"]),
    ],
)
def test_plain_columns_give_labels(tmp_path, columns, labels):
    train = loaded(write(tmp_path / "a.parquet", {"image": IMAGES} | columns)).train
    assert (names(train), train.files) == (labels, ("x/a.png", "a.parquet#2"))


def test_settings_choose_columns(tmp_path):
    columns = {
        "image": IMAGES,
        "crop": [plain(8), plain(9)],
        "fine": [0, 1],
        "coarse": [0, 0],
        "ward": [1, 0],
    }
    file = write(tmp_path / "a.parquet", columns, fine=["cat", "dog"], coarse=["pet"], ward=["east", "west"])
    data = loaded(file, file_column="crop", label_column="Fine", site_column="ward")
    assert (levels(data.train), names(data.train), data.sites) == (
        [8, 9],
        ["cat", "dog"],
        {"east": [1], "west": [0]},
    )
    assert levels(unlabelled(file)) == [1, 2]
    with refused("set data.label_column=fine or data.label_column=coarse"):
        loaded(file, site_column="ward")
    with refused(r"no column 'site'; set data\.site_column"):
        loaded(file, site_column="site")
    with refused("set data.file_column=image or data.file_column=crop"):
        loaded(file, file_column="fine")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": [0, -1]}, "row 2, has no label"),
        ({"label": [None, 0.0]}, "row 1, has no label"),
        ({"label": [[0], [0, 1]]}, r"row 2, has the labels '0\|1'"),
        ({"label": ["a", "a|b"]}, "row 2, has the labels"),
        ({"typed": [0, 2]}, "has the label '2', which is not among the classes"),
        ({"id": [1, 2]}, "no column of labels"),
        ({"image": ["a.png", "b.png"], "label": [0, 1]}, "row 1, names 'a.png', which is not there"),
        (
            {"image": [IMAGES[0], {"bytes": None, "path": "b.png"}], "label": [0, 1]},
            "b.png in .* holds no image",
        ),
    ],
)
def test_doubtful_rows_are_refused(tmp_path, columns, message):
    with refused(message):
        loaded(write(tmp_path / "a.parquet", {"image": IMAGES} | columns, typed=["cat", "dog"]))


def test_parts_must_list_the_same_classes(tmp_path):
    for number, classes in enumerate(["ab", "ba"]):
        write(tmp_path / f"part-{number}.parquet", {"image": IMAGES, "label": [0, 1]}, label=list(classes))
    with refused("list different classes"):
        loaded(tmp_path)


def test_a_damaged_file_is_named(tmp_path):
    file = write(tmp_path / "a.parquet", {"image": IMAGES, "label": [0, 1]})
    whole = file.read_bytes()
    for content, message in [
        (whole[:-20], "cut off or damaged"),
        (whole[:4] + b"\xff" * 40 + whole[44:], "cut off or damaged"),
        (b"version https://", "git lfs pull"),
    ]:
        file.write_bytes(content)
        with refused(message):
            loaded(file)


def test_a_hugging_face_data_set_keeps_its_class_order_and_may_withhold_test_labels(tmp_path):
    def split(name, labels):
        images = [{"bytes": plain(level), "path": f"{name}{level}.png"} for level in range(len(labels))]
        path = tmp_path / "data" / f"{name}-00000-of-00001.parquet"
        write(path, {"image": images, "label": labels}, label=["zebra", "ant", "moth"])

    split("train", [1, 0, 1])
    split("validation", [2])
    split("test", [-1, -1])
    data = loaded(tmp_path)
    assert (data.train.classes, data.train.labels.tolist()) == (("zebra", "ant", "moth"), [1, 0, 1])
    assert (data.evaluation, data.test.labels.tolist()) == ("validation", [2])
    assert [entry.file for entry in data.skipped] == ["test0.png", "test1.png"]
    assert levels(unlabelled(tmp_path)) == [0, 1, 2, 0, 0, 1]
    split("test", [0, -1])
    with refused("row 2, has no label"):
        loaded(tmp_path)
