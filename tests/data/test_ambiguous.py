"""Sources that could be read in two ways: the message's own setting must give the right reading."""

import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import TiffImagePlugin

from fedgen.config.loading import load_settings
from fedgen.data.sources import inspect
from fedgen.errors import FedgenError
from tests.data.helpers import Heard, encoded, inspected, levels, loaded, pixels, plain, refused, written


def source(folder, files):
    """`NAME=a,b;c,d` is a text file of two lines, and any other word an image."""
    pairs = (word.partition("=")[::2] for word in files.split())
    return written(folder, {name: text.replace(";", "\n").encode() or picture(name) for name, text in pairs})


def picture(name):
    """Each name has its own, so that none is a copy."""
    return encoded(pixels(4, 4, seed=list(name.encode())))


def labels(found):
    return {
        split: " ".join(one.classes[label] for label in one.labels) for split, one in found.splits.items()
    }


@pytest.mark.parametrize(
    ("files", "how", "expected"),
    [
        ("n/a/1.png n/b/2.png s/a/3.png", "refused", {"train": "a b a"}),
        ("n/images/a/1.png n/images/b/2.png s/images/b/3.png", "refused", {"train": "a b b"}),
        ("A/1.png a/2.png b/3.png", "warned", {"train": "A a b"}),
        ("a/train/1.png a/test/2.png b/train/3.png", "refused", {"train": "a b", "test": "a"}),
        ("n/train/a/1.png n/test/a/2.png s/train/b/3.png", "refused", {"train": "a b", "test": "a"}),
        ("train_v2/a/1.png train_v2/b/2.png final_test/b/3.png", "refused", {"train": "a b", "test": "b"}),
        (
            "train/great_dane_1.png train/great_dane_2.png train/pug_1.png",
            "refused",
            {"train": "great_dane great_dane pug"},
        ),
        ("train/cat.1.jpg train/cat.2.jpg train/dog.1.jpg test1/1.jpg", "refused", {"train": "cat cat dog"}),
        ("a/x.png a/x_mask.png a/x_mask_1.png b/y.png", "refused", {"train": "a b"}),
        ("a/x.png a/mask_x.png b/y.png", "refused", {"train": "a b"}),
        ("a/images/x.png a/GT/x.png b/images/y.png", "refused", {"train": "a b"}),
        ("images/a/x.png masks/a/x.png images/b/y.png", "refused", {"train": "a b"}),
        ("train/a/1.png train/b/2.png copy/train/a/1.png", "refused", {"train": "a b"}),
        ("part1/x.png part2/y.png t.csv=file,tumour;x,1;y,0", "refused", {"train": "1 0"}),
        ("part1/x.png part2/y.png t.csv=file,label;x,a|b;y,b", "refused", {"train": "b"}),
        ("jpg/x.jpg png/x.png jpg/y.jpg png/y.png t.csv=id,label;x,a;y,b", "refused", {"train": "a b"}),
        ("a/images/x.png a/lung_masks/x.png b/images/y.png", "refused", {"train": "a b"}),
        ("a/1.png a/2.png b/3.png t.csv=file,label;1,a;2,b;3,b", "refused", {"train": "a b b"}),
        ("a/1.png a/2.png b/3.png t.csv=file,fixed;1,a;2,b;3,b", "refused", {"train": "a b b"}),
        ("a/1.png a/2.png b/3.png t.csv=file,label;1,a;2,c;3,b", "refused", {"train": "a c b"}),
        ("a/1.png a/2.png b/3.png t.csv=file,label;1,x;2,y;3,z", "refused", {"train": "x y z"}),
        ("data/a/1.png data/b/2.png figures/3.png", "refused", {"train": "a b"}),
        ("pets/a/1.png pets/b/2.png plots/3.png", "refused", {"train": "a b"}),
        ("data/train/a/1.png data/test/a/2.png img/x/3.png", "refused", {"train": "a", "test": "a"}),
        ("a/1.png a/2.png b/3.png t.csv=file,a,b;1,1,0;2,0,1;3,0,1", "refused", {"train": "a b b"}),
        ("data/raw/a/1.png data/raw/b/2.png misc/3.png", "refused", {"train": "a b"}),
        ("a/1.png b/2.png docs/logo.png", "refused", {"train": "a b"}),
        ("x.png y.png t.csv=file,label;x,1;y,2 classes.txt=a;b", "refused", {"train": "1 2"}),
        ("a/1.png b/2.png all/a/1.png all/b/2.png", "refused", {"train": "a b"}),
        ("x.png y.png t.csv=file,grade,left,right;x,2,0,1;y,3,1,0", "refused", {"train": "2 3"}),
        ("x.png y.png train.csv=id,label;x,a;y,b more.csv=id,class;x,c", "refused", {"train": "a b"}),
    ],
)
def test_the_setting_that_a_message_names_resolves_it(tmp_path, files, how, expected):
    settings, heard = {"data.source": str(source(tmp_path, files))}, Heard()
    try:
        inspect(load_settings(settings).data, heard)
        outcome, message = "warned", heard.text
    except FedgenError as error:
        outcome, message = "refused", str(error)
    setting = shlex.split(re.search(r"data\.\w+=('.*?'|\S*\w)", message)[0])
    assert (outcome, labels(inspect(load_settings(settings, setting).data))) == (how, expected)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a/1.png a/2.png b/3.png t.csv=file,label;1.png,1;3.png,0", {"train": "a a b"}),
        ("x.png y.png t.csv=file,label;x,1;y,0 synsets.txt=b;a", {"train": "a b"}),
        ("x.png y.png t.csv=file,label;x,1;y,2 label_names.csv=id,name;2,a;1,b", {"train": "b a"}),
        ('x.png y.png t.csv=file,label;x,1;y,0 class_to_idx.json={"a":1,"b":0}', {"train": "a b"}),
        ('0/x.png 1/y.png classes.json=["b","a"]', {"train": "b a"}),
        ("0/x.png 1/y.png 1/z.png labels.csv=file,label;x,0;y,1;z,1", {"train": "0 1 1"}),
        ("x.png y.png t.csv=file,label,is_valid;x,a,False;y,a,True", {"train": "a", "val": "a"}),
        ("x.png y.png t.csv=file,label,is_train;x,a,1;y,a,0", {"train": "a", "test": "a"}),
        ("x.png y.png t.csv=file,label,val,test;x,a,no,no;y,a,no,yes", {"train": "a", "test": "a"}),
        ("x.png y.png t.csv=file,bus,train;x,1,0;y,0,1", {"train": "bus train"}),
        (
            "x.png y.png z.png t.csv=file,label,split;x,a,train;y,a,test;z,a,holdout",
            {"train": "a", "val": "a", "test": "a"},
        ),
        ("p1/a/x.png p2/b/x.png p2/b/y.png t.csv=file,label;x,b;x,a;y,a", {"train": "b a a"}),
        ("a/1.png b/2.png contact-sheet.png", {"train": "a b"}),
        ("0/x.png 1/y.png classes.csv=class_name;#note;b;a class_weights.json=[1.5,2]", {"train": "b a"}),
        ("0/x.png 1/y.png 1/labels.txt=left;blurred", {"train": "0 1"}),
        ('0/x.png 1/y.png labels.json={"id2label":{"1":"a","0":"b"}}', {"train": "b a"}),
        ("0/x.png 1/y.png 1/z.png t.csv=file,label;x,b;y,a;z,a", {"train": "b a a"}),
        ("a/x.png a/y.png b/z.png t.csv=file,label,is_valid;x,a,0;y,a,1;z,b,0", {"train": "a b", "val": "a"}),
        ("train/x.png test/y.png t.csv=file,label,is_valid;x,a,0;y,a,0", {"train": "a", "test": "a"}),
        ("x.png y.png t.csv=file,label,valid;x,a,1;y,a,0", {"train": "a a"}),
        ("a/1.png b/p/2.png b/q/3.png", {"train": "a b b"}),
        ("mask/1.png no_mask/1.png", {"train": "mask no_mask"}),
        ("test1/p/1.png test2/q/2.png", {"train": "test1 test2"}),
        ("train2019/a/1.png val2019/a/2.png", {"train": "a", "val": "a"}),
        ("train/a/1.png eval/a/2.png", {"train": "a", "test": "a"}),
        ("train/a/1.png eval/a/2.png test/a/3.png", {"train": "a", "val": "a", "test": "a"}),
        ("a/1.png b/2.png runs/x/samples.png runs/x/run.json={} runs/x/config.yaml=seed:", {"train": "a b"}),
        ("a/0.png a/1.png b/2.png names.csv=0,tench;1,shark", {"train": "a a b"}),
        ('a/x.png b/y.png metadata.json={"cover":"x.png"}', {"train": "a b"}),
        ("x.png y.png z.png t.csv=file,W,Y,Z;x,1,0,0;y,0,1,0;z,0,0,1", {"train": "W Y Z"}),
        ("x.png y.png t.csv=file,mask,no_mask;x,1,0;y,0,1", {"train": "mask no_mask"}),
        ("Training/a/1.png PublicTest/a/2.png PrivateTest/a/3.png", {"train": "a", "test": "a a"}),
        ("a/x1.png b/x2.png labels.txt=cat;dog classes.csv=id,label;0,a;1,b", {"train": "a b"}),
        (
            "train/1.png valid/1.png train/_classes.csv=filename,a,b;1.png,0,1 "
            "valid/_classes.csv=filename,a,b;1.png,0,1",
            {"train": "b", "val": "b"},
        ),
        (
            "train/x.png test/y.png train.csv=id,age,label;x,1,a test.csv=id,sex;y,f "
            "sample_submission.csv=id,label;y,a",
            {"train": "a"},
        ),
        (
            "train/a/images/1.png train/b/images/2.png val/images/v.png test/images/t.png "
            "val/notes.txt=v.png,b,3,4",
            {"train": "a b", "val": "b"},
        ),
    ],
)
@pytest.mark.parametrize("archive", [None, "gztar"])
def test_sources_that_need_no_setting(tmp_path, files, expected, archive):
    path = source(tmp_path / "set", files)
    found = inspected(shutil.make_archive(path, archive, path) if archive else path, heard := Heard())
    assert labels(found) == expected
    assert "Warning" not in heard.text


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("t.csv=file,label;one.png,nv;two.png,nv;gone.png,mel", "'gone.png', which is not there"),
        ('labels.json={"one.png":"nv","two.png":"mel"}', "names images"),
        ("t.csv=file,label;1,a;2,b;3,a;4,b", "names '1', which is not there"),
    ],
)
def test_folders_are_no_fallback_for_a_table_that_is_not_understood(tmp_path, table, message):
    with refused(rf"{message}.*data.pattern='{{class}}/\*\*'"):
        loaded(source(tmp_path, f"north/one.png south/two.png {table}"))
    assert loaded(tmp_path, pattern="{class}/**").train.classes == ("north", "south")


def test_each_sites_folder_has_its_own_class_list(tmp_path):
    source(tmp_path, "n/0/1.png n/1/2.png n/classes.txt=a;b s/0/3.png s/classes.txt=b;a")
    assert labels(inspected(tmp_path, pattern="{site}/{class}/*")) == {"train": "a b b"}


def test_the_table_of_a_split_names_that_splits_images(tmp_path):
    written(tmp_path, ["train/1.png", "test/1.png"])
    found = inspected(source(tmp_path, "train.csv=file,label;1.png,a test.csv=file,label;1.png,a"))
    assert {split: levels(one) for split, one in found.splits.items()} == {"train": [0], "test": [1]}
    with refused("train.csv, line 2, opens a quote"):
        inspected(source(tmp_path, 'train.csv=file,label;"1.png,a'))


def test_a_stray_cell_costs_a_one_hot_table_only_its_row(tmp_path):
    rows = ";".join(f"{at},{at % 2},{1 - at % 2},x" for at in range(20))
    source(tmp_path, " ".join(f"{at}.png" for at in range(21)) + f" t.csv=id,a,b,scanner;{rows};20,0,-1,y")
    found = inspected(tmp_path, label_column="one-hot", unreadable="skip")
    assert labels(found) == {"train": " ".join(["b a"] * 10)}


def test_a_pattern_gives_every_fact_and_leaves_out_the_rest(tmp_path):
    files = "n/Training/a/p1_1.png n/Training/b/p1_2.png s/Training/a/p2_1.png s/holdout/b/p3_1.png"
    path = source(tmp_path, f"{files} s/spare/a/p4_1.png s/Training/a/p2_1_seg.png")
    found = inspected(path, heard := Heard(), pattern="{site}/{split}/{class}/{group}_*,!*_seg.png")
    assert labels(found) == {"train": "a b a", "test": "b"}
    assert found.splits["train"].people.tolist() == [0, 0, 1]
    assert {name: share.tolist() for name, share in found.sites.items()} == {"n": [0, 1], "s": [2]}
    assert "Leaving out 2 images" in heard.text and "pattern" in found.assumed_public
    with refused("data.pattern fits no image"):
        loaded(path, pattern="{class}/*")


def test_images_that_come_out_blank_are_pointed_out(tmp_path):
    stroke = np.dstack([np.zeros((4, 4, 3), np.uint8), np.eye(4, dtype=np.uint8) * 255])
    written(tmp_path, {"a/1.png": encoded(stroke), "b/2.png": plain(0)})
    for background, warned in [("black", True), ("white", False)]:
        inspected(tmp_path, heard := Heard(), background=background)
        assert ("1 of the training images come out blank" in heard.text) == warned


def bands(count):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 4, 257: 4, 258: (8,) * count, 262: 1, 273: 0, 277: count, 279: 16 * count})
    return b"II*\0\x08\0\0\0" + tags.tobytes(8) + bytes(16 * count)


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("x.h5", b"", "HDF5"),
        ("a/x.nii.gz", b"", "NIfTI"),
        ("x.mat", b"", "MATLAB"),
        ("x.pkl", b"", "pickle"),
        ("a/x.heic", b"", "HEIC"),
        ("a/x.tif", bands(13), "multispectral TIFF of 13 bands"),
        ("x.csv", b"label,p\n" + b"1,0,255" * 99, "CSV file of pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_named_with_the_way_in(tmp_path, name, content, format):
    with refused(f"{format}.*as arrays, in Python or in an .npz"):
        inspected(written(tmp_path, {name: content}))
