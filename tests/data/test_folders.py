import os
import unicodedata
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgen.data import faults
from tests.data.helpers import (
    Heard,
    encoded,
    inspected,
    levels,
    loaded,
    pixels,
    plain,
    refused,
    unlabelled,
    with_peak_memory,
    written,
)

CLUTTER = [".DS_Store", "a/._1.png", "__MACOSX/a/1.png", "a/Thumbs.db", "a/.ipynb_checkpoints/1.png"]


def zipped(path, files, compression=zipfile.ZIP_DEFLATED):
    contents = files if isinstance(files, dict) else {name: plain(level) for level, name in enumerate(files)}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return path


@pytest.fixture(params=["folder", "zip"])
def source(request, tmp_path):
    return lambda files: (
        written(tmp_path, files) if request.param == "folder" else zipped(tmp_path / "a.ZIP", files)
    )


def names(images):
    return [images.classes[label] for label in images.labels]


@pytest.mark.parametrize(
    ("files", "classes", "expected"),
    [
        ("a/1.png b/1.PNG", None, {"train": "a b"}),
        ("a/p1/1.png a/2.png b/p2/scan/1.png", None, {"train": "a a b"}),
        ("top/inner/a/1.png top/inner/b/1.png", None, {"train": "a b"}),
        (
            "Training/a/1.png VALID/b/1.png Training/b/1.png testing/a/1.png",
            None,
            {"train": "a b", "val": "b", "test": "a"},
        ),
        ("top/training_set/training_set/a/1.png top/test_set/a/1.png", None, {"train": "a", "test": "a"}),
        ("train/train/a/1.png train/test/a/1.png", None, {"train": "a", "test": "a"}),
        ("seg_train/a/1.png seg_train/b/1.png seg_test/a/1.png", None, {"train": "a b", "test": "a"}),
        ("top/X-train/X-train/a/1.png top/x-val/x-val/a/1.png", None, {"train": "a", "val": "a"}),
        ("toy_train/p1/1.png blood_test/p2/1.png", None, {"train": "blood_test toy_train"}),
        ("seg_train/p1/1.png seg_test/p2/1.png", "seg_train,seg_test", {"train": "seg_test seg_train"}),
        ("train/a/1.png", None, {"train": "a"}),
        ("test/a/1.png test/b/1.png", None, {"test": "a b"}),
        ("a/1.png", None, {"train": "a"}),
        ("valid/1.png invalid/1.png", None, {"train": "invalid valid"}),
        ("train/p1/1.png bus/p2/1.png", "train,bus", {"train": "bus train"}),
        ("train/train/1.png train/bus/1.png", "train,bus", {"train": "bus train"}),
        ("a/p1/1.png a/p2/1.png", "a,b", {"train": "a a"}),
        ("a/a/1.png a/b/1.png", "a,b", {"train": "a b"}),
        ("a/IMG001 b/1.2.3", None, {"train": "a b"}),
    ],
)
def test_layouts(source, files, classes, expected):
    found = inspected(source(files.split()), classes=classes)
    assert {split: " ".join(names(images)) for split, images in found.splits.items()} == expected
    for images in found.splits.values():
        assert list(images.files) == [files.split()[level] for level in levels(images)]


@pytest.mark.parametrize(
    "classes", ["1 2 10", "-1 0.25 0.5 3", "apple Banana cherry", "grade2 grade10 other"]
)
def test_classes_are_in_natural_order(source, classes):
    folders = sorted(classes.split(), reverse=True)
    assert loaded(source([f"{name}/1.png" for name in folders])).train.classes == tuple(classes.split())


SPELLINGS = st.sampled_from([str, str.upper, " {} ".format, lambda name: unicodedata.normalize("NFD", name)])


@given(
    records=st.lists(
        st.tuples(st.sampled_from(["café", "2", "10", "пёс"]), SPELLINGS), min_size=1, max_size=8
    ),
    classes=st.permutations(["café", "2", "10", "пёс"]),
    prefix=st.sampled_from(["", "top/", "train/", "top/Training/"]),
    nested=st.booleans(),
)
def test_each_image_keeps_its_class_in_a_folder_and_in_a_zip(
    tmp_path_factory, records, classes, prefix, nested
):
    folder = tmp_path_factory.mktemp("set")
    files = {
        f"{prefix}{spell(name)}/{'scan/' * nested}{level}.png": plain(level)
        for level, (name, spell) in enumerate(records)
    }
    sources = written(folder / "files", files), zipped(folder / "files.zip", dict(reversed(files.items())))
    on_disk, packed = (loaded(source, classes=classes, holdout=0).train for source in sources)
    assert sorted(levels(on_disk)) == list(range(len(records)))
    assert names(on_disk) == [records[level][0] for level in levels(on_disk)]
    assert (on_disk.fingerprint(), on_disk.files) == (packed.fingerprint(), packed.files)


def test_spellings_of_one_name_are_one_class(source):
    train = loaded(source(["Cat/1.png", "cat /2.png", "e\u0301/1.png", "\u00e9/2.png"])).train
    assert (train.classes, train.counts().tolist()) == (("Cat", "\u00e9"), [2, 2])


def test_numbered_folders_are_names_and_not_positions(source):
    with refused("label '0'"):
        loaded(source(["0/1.png", "1/1.png"]), classes="cat,dog")


def test_clutter_is_ignored_and_other_files_are_mentioned(source):
    files = dict.fromkeys([*CLUTTER, "README", "a/1.txt"], b"text") | {
        "a/1.png": plain(1),
        "b/2.png": plain(2),
    }
    data = loaded(source(files), progress=(heard := Heard()), holdout=0)
    assert (data.train.files, data.skipped) == (("a/1.png", "b/2.png"), ())
    assert "Ignoring 2 files" in heard.text
    assert "'a/1.txt', 'README'" in heard.text


@pytest.mark.parametrize(
    ("prefix", "stray", "outside"),
    [
        ("", "loose.png", "class"),
        ("top/", "top/loose.png", "class"),
        ("train/", "train/loose.png", "class"),
        ("train/", "extra/a/1.png", "train, val and test"),
    ],
)
def test_an_image_outside_the_layout_is_named_or_skipped(source, prefix, stray, outside):
    path = source([f"{prefix}a/1.png", f"{prefix}b/1.png", stray])
    with refused(f"{stray} in .* outside the {outside} folders"):
        loaded(path)
    data = loaded(path, unreadable="skip")
    assert (levels(data.train), [entry.file for entry in data.skipped]) == ([0, 1], [stray])


def test_a_test_folder_without_labels_is_left_out(source):
    found = inspected(source(["train/a/1.png", "test/1.png"]))
    assert (list(found.splits), [entry.file for entry in found.skipped]) == (["train"], ["test/1.png"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("1.png 2.png", "not in class folders"),
        ("train/1.png test/1.png", "not in class folders"),
        ("images/1.png", "only one class, 'images'"),
        ("notes.md", "no images, only 'notes.md'"),
        ("images/1.png a.csv b.tsv", r"a\.csv is damaged or is not a text file"),
        ("train/a/1.png train/b/1.png test/c/1.png", "test data .* label 'c'"),
    ],
)
def test_unusable_folders_are_refused(source, files, message):
    with refused(message):
        loaded(source(files.split()))


def test_too_many_classes_are_refused_before_any_image_is_read(tmp_path):
    files = {f"{number}/1.png": b"" for number in range(10_001)}
    with refused("10,001 classes"):
        loaded(zipped(tmp_path / "many.zip", files, zipfile.ZIP_STORED))


def test_a_table_beside_a_flat_folder_gives_the_labels(source):
    files = {"images/1.png": plain(1), "images/2.png": plain(2)}
    files["labels.csv"] = b"file,label\nimages/2.png,cat\nimages/1.png,dog\n"
    train = loaded(source(files), progress=(heard := Heard())).train
    assert (levels(train), names(train)) == ([2, 1], ["cat", "dog"])
    assert "from 'labels.csv'" in heard.text


def test_without_labels_every_image_is_read_in_natural_order(source):
    files = ["2.png", "10.png", "test/unknown/1.png", "train/a/1.png", "train a/1.png"]
    found = unlabelled(source(files), classes="x,y", size=6, channels=3)
    assert (list(found.files), levels(found), found.images.shape) == (files, [0, 1, 2, 3, 4], (5, 6, 6, 3))


def test_one_image_can_be_predicted_but_not_trained_on(tmp_path):
    path = written(tmp_path, ["one.png"]) / "one.png"
    assert unlabelled(path).files == ("one.png",)
    with refused("one file without a label"):
        loaded(path)


def test_links_are_followed_and_loops_end(tmp_path):
    store, root = written(tmp_path / "store", ["cats/1.png", "2.png"]), tmp_path / "set"
    written(root, {"b/3.png": plain(2)})
    for link, target in [
        ("a", store / "cats"),
        ("b/2.png", store / "2.png"),
        ("b/up", "../.."),
        ("b/a", "."),
    ]:
        (root / link).symlink_to(target)
    (store / "cats/back").symlink_to(root)
    (root / "self").symlink_to("self")
    train = loaded(root, progress=(heard := Heard())).train
    assert (train.files, levels(train)) == (("a/1.png", "b/2.png", "b/3.png"), [0, 1, 2])
    assert "not followed" in heard.text


def test_a_dead_link_and_a_pipe_are_unreadable(tmp_path):
    written(tmp_path, ["1.png"])
    (tmp_path / "gone.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.png")
    causes = [entry.cause for entry in unlabelled(tmp_path, unreadable="skip").skipped]
    assert causes == ["cannot be opened (No such file or directory)", "is not an ordinary file"]


def test_folder_names_from_an_old_windows_share(tmp_path):
    written(tmp_path, [os.fsdecode("käse/1.png".encode("cp1252")), "obst/1.png"])
    assert loaded(tmp_path).train.classes == ("käse", "obst")


@pytest.mark.parametrize("encoding", ["cp437", "utf-8"])
def test_zip_names_without_a_stated_encoding_and_with_backslashes(tmp_path, encoding):
    name = "käse".encode(encoding)
    path = zipped(tmp_path / "set.zip", [f"{'X' * len(name)}\\1.png", "./obst\\1.png"])
    path.write_bytes(path.read_bytes().replace(b"X" * len(name), name))
    assert loaded(path).train.files == ("käse/1.png", "obst/1.png")


@pytest.mark.parametrize(
    ("marker", "offset", "message"),
    [
        (b"PK\x01\x02", 8, "is encrypted"),
        (b"PK\x01\x02", 10, "compression that Python lacks"),
        (b"PK\x05\x06", 0, "cut off or damaged"),
        (b"IDAT", 6, r"a/1\.png in .* damaged inside the archive"),
    ],
)
def test_an_unusable_zip_is_refused(tmp_path, marker, offset, message):
    path = zipped(tmp_path / "set.zip", ["a/1.png", "b/1.png"], zipfile.ZIP_STORED)
    content = bytearray(path.read_bytes())
    content[content.index(marker) + offset] ^= 1
    path.write_bytes(content)
    with refused(message):
        loaded(path)


def test_an_archive_that_expands_too_far_is_refused(tmp_path, monkeypatch):
    blank = np.zeros((2, 1000, 1000), np.uint8)
    np.savez_compressed(tmp_path / "set.npz", images=blank, labels=[0, 1])
    paths = zipped(tmp_path / "set.zip", {"1.bmp": encoded(blank[0], "BMP")}), tmp_path / "set.npz"
    assert [len(unlabelled(path).files) for path in paths] == [1, 2]
    monkeypatch.setattr(faults, "FREE_EXPANSION_BYTES", 10**5)
    for path in paths:
        with refused("over 200 times its own size"):
            unlabelled(path)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.tif").open("wb") as file:
        file.truncate(2**30 + 1)
    with refused(r"huge\.tif .* larger than 1 GiB"):
        unlabelled(tmp_path)


def test_the_originals_are_not_held_in_memory(source):
    contents = [encoded(pixels(250, 250, 3, seed=seed), "BMP") for seed in range(60)]
    path = source({f"{index % 2}/{index}.bmp": contents[index % 60] for index in range(90)})
    unlabelled(path, size=8)
    data, peak = with_peak_memory(lambda: loaded(path, size=8, holdout=0))
    assert len(data.train) == 60
    assert peak < 10 * len(contents[0])


@pytest.mark.parametrize(
    ("folders", "classes", "is_doubtful"),
    [
        ("north/a north/b south/a south/B", None, True),
        ("north/a north/b south/a south/b", "north,south", False),
        ("north/a north/b south/a south/c", None, True),
        ("north/a north/b south/a", None, True),
        ("north/images/a north/images/b south/images/a south/images/b", None, True),
        ("north/a north/b south/c south/d", None, False),
        ("north/images south/images", None, False),
    ],
)
def test_folders_that_look_like_sites_are_refused(source, folders, classes, is_doubtful):
    path = source([f"{folder}/1.png" for folder in folders.split()])
    if is_doubtful:
        with refused(r"same subfolders.*\{site\}/.*data.pattern='\{class\}/\*\*'"):
            inspected(path)
    found = inspected(path, classes=classes, pattern="{class}/**" if is_doubtful else None)
    assert found.splits["train"].classes == ("north", "south")


@pytest.mark.parametrize(
    ("table", "classes", "expected", "said"),
    [
        ("lesion_id,image_id,dx,age x,i1,nv,5 y,i2,mel,6 z,i3,mel,7", None, "nv mel mel", "rather than"),
        ("i1.png,nv i3.png,nv", None, "nv nv", "leaving out 1 image"),
        ("file,label i1.png,nv i2.png,mel i3.png,nv", "mel,nv", "nv mel nv", "rather than"),
        ("file,label i1.png,p1 gone.png,p2", None, "p1 p1 p2", None),
        ("file,label i1.png,0 gone.png,0 i3.png,1", None, "p1 p1 p2", None),
        ("file,label i1.png,P1 i3.png,p2", None, "p1 p1 p2", None),
        ("file,scanner i1.png,old i3.png,new", None, "p1 p1 p2", None),
    ],
)
@pytest.mark.parametrize("top", ["", "top/"])
def test_a_table_beside_several_folders(tmp_path, top, table, classes, expected, said):
    written(tmp_path / top, ["p1/i1.png", "p1/i2.png", "p2/i3.png"])
    (tmp_path / top / "labels.csv").write_text(table.replace(" ", "\n"))
    found = inspected(tmp_path, heard := Heard(), classes=classes)
    assert " ".join(names(found.splits["train"])) == expected
    assert said in heard.text if said else "Warning" not in heard.text


def test_a_table_does_not_merge_the_splits_of_folders(source):
    files = {"train/a/1.png": plain(9), "train/b/2.png": plain(9), "test/a/3.png": plain(8)}
    files["labels.csv"] = b"file,label\n1.png,x\n2.png,y\n3.png,x\n"
    with refused("labels.csv may hold other labels than the folders 'a', 'b'; set data.label_column=label"):
        inspected(source(files))
    assert list(inspected(source(files), label_column="label").splits) == ["train", "test"]


def test_a_table_cannot_overrule_the_stated_folders_or_a_pattern(source):
    path = source({"a/1.png": plain(1), "b/2.png": plain(2), "t.csv": b"file,label\n1.png,x\n2.png,x"})
    with refused("other labels than the folders"):
        inspected(path, classes="a,b")
    with refused("Both data.label_column and"):
        inspected(path, label_column="label", pattern="{class}/*")
