"""A deployed site's images: no class list makes reading fail, and no record changes another."""

import numpy as np
import pytest

from fedgen.config.data import DataSettings
from fedgen.data.pixels import pillow
from fedgen.federation.site_images import read_site_images
from tests.data.helpers import Heard, encoded, labelled, pixels, written
from tests.data.test_ambiguous import source


def read(folder, classes="cat,dog", **settings):
    settings = {"source": str(folder), "classes": classes, "size": 4, "channels": 1} | settings
    found = read_site_images(DataSettings(**settings), heard := Heard())
    images = found.images
    labels = {file: images.classes[label] for file, label in zip(images.files, images.labels, strict=True)}
    return labels, heard.text, found.findings.weakness


@pytest.mark.parametrize(
    ("files", "extra", "group", "expected"),
    [
        ("cat/1.png dog/2.png", "rare/3.png", None, "cat dog"),
        ("cat/p/1.png cat/q/2.png", "rare/r/3.png", None, "cat cat"),
        ("cat/p/1.png cat/q/2.png", "rare/r/3.png", "2", "cat cat"),
        ("cat/1.png dog/2.png", "test/cat/3.png", None, "cat dog"),
        ("train/cat/1.png test/dog/2.png", "train/rare/3.png", None, "cat"),
        ("north/cat/1.png south/dog/2.png", "north/rare/3.png", None, "cat dog"),
        ("0/1.png 1/2.png classes.txt=cat;dog", "7/3.png", None, "cat dog"),
        ("data/cat/1.png data/dog/2.png", "figures/3.png", None, "cat dog"),
        ("p/cat/1.png q/dog/2.png", "test/cat/3.png", "1", "cat dog"),
        ("p/cat/1.png q/dog/2.png", "train/rare/3.png", "1", "cat dog"),
        ("p/cat/1.png q/dog/2.png", "cat/rare/3.png", "1", "cat dog"),
        (
            "x.png y.png z.png t.csv=file,label;x,cat;y,dog",
            "t.csv=file,label;x,cat;y,dog;z,dog.",
            None,
            "cat dog",
        ),
        (
            "n/x.png s/y.png s/z.png t.csv=file,label;x.png,cat;y,cat",
            "t.csv=file,label;x.png,cat;y,cat;z,rare",
            None,
            "cat cat",
        ),
    ],
)
def test_a_record_that_does_not_fit_is_left_out_and_changes_nothing_else(
    tmp_path, files, extra, group, expected
):
    before, *_ = read(source(tmp_path, files), group=group)
    after, told, _ = read(source(tmp_path, extra), group=group)
    assert " ".join(before.values()) == expected
    assert after == before
    assert "Warning" in told


@pytest.mark.parametrize("layout", ["patient{}/cat/{}.png", "cat/patient{}/{}.png"])
def test_a_persons_folder_is_found_wherever_the_class_turns_out_to_be(tmp_path, layout):
    source(tmp_path, " ".join(layout.format(at // 2, at) for at in range(4)))
    found = read_site_images(DataSettings(source=tmp_path, classes="cat,dog", size=4, channels=1), Heard())
    assert (found.images.labels.tolist(), found.images.people.tolist()) == ([0] * 4, [0, 0, 1, 1])


def test_one_renamed_record_does_not_change_how_the_others_are_matched(tmp_path):
    def kept(labels):
        settings = {"classes": "cat,dog", "size": 4, "channels": 1, "rename": {2: "dog"}}
        return len(
            read_site_images(
                DataSettings(source=labelled(tmp_path / "x.npz", labels), **settings), Heard()
            ).images
        )

    assert kept([0, 1, 0, 1, 2]) == kept([0, 1, 0, 1]) + 1


@pytest.mark.parametrize(
    ("format", "side", "scales"), [("JPEG", 168, [672]), ("PNG", 1024, [672]), ("JPEG", 1024, [672, 512])]
)
def test_an_image_is_decoded_again_only_if_the_kits_size_could_change_its_contrast(
    tmp_path, monkeypatch, format, side, scales
):
    asked = []
    opened = pillow.opened
    monkeypatch.setattr(
        pillow, "opened", lambda content, least: asked.append(least) or opened(content, least)
    )
    read(written(tmp_path, {f"cat/1.{format}": encoded(np.zeros((side, side), np.uint8), format)}), size=168)
    assert asked == scales


def test_classes_may_be_spelt_like_splits_or_differ_only_in_case(tmp_path):
    source(tmp_path, "valid/p/1.png A/q/2.png a/r/3.png a%2Fb/s/4.png")
    assert sorted(read(tmp_path, "valid,A,a,a/b")[0].values()) == ["A", "a", "a/b", "valid"]


@pytest.mark.parametrize(("classes", "size"), [("cat,dog", 4), ("owl,fox", 4), ("cat,dog", 64)])
def test_a_kit_cannot_aim_the_check_for_weak_data(tmp_path, classes, size):
    def weakness(name, images):
        written(tmp_path / name, {f"cat/{at}.png": encoded(one) for at, one in enumerate(images)})
        return read(tmp_path / name, classes, size=size)[2]

    sound = pixels(16, 128, 128)
    assert weakness("sound", sound) is None
    assert "only 15 training images" in weakness("few", sound[1:])
    assert "16 of the 16 images" in weakness("dark", sound.astype(np.uint16) * 16)
