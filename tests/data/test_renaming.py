import pytest

from fedgen.config.data import DataSettings
from fedgen.config.loading import load_settings, to_yaml
from fedgen.data.sources import inspect, load
from fedgen.errors import FedgenError
from tests.data.helpers import Heard, labelled, levels, loaded, pixels, refused, unlabelled, written
from tests.data.test_people import scored

RENAME = "data.rename={T-shirt: top, shirt: top, pants: trouser, other: null}"
LABELS = ["t-shirt", "shirt", "pants", "other", "bag"]


@pytest.fixture(params=["folders", "table", "arrays"])
def source(request, tmp_path):
    if request.param == "arrays":
        return labelled(tmp_path / "x.npz", LABELS)
    if request.param == "folders":
        return written(tmp_path, [f"{label}/{at}.png" for at, label in enumerate(LABELS)])
    written(tmp_path, [f"{at}.png" for at in range(5)])
    (tmp_path / "t.csv").write_text(
        "file,label\n" + "".join(f"{at}.png,{one}\n" for at, one in enumerate(LABELS))
    )
    return tmp_path


@pytest.mark.parametrize("stated", [(), ("data.classes=trouser,top,bag",)])
def test_labels_are_renamed_merged_and_left_out(source, stated):
    settings = load_settings({"data.source": source}, [RENAME, *stated]).data
    for images in (
        inspect(settings).splits["train"],
        scored(source, rename=settings.rename, classes=settings.classes),
    ):
        assert dict(zip(images.classes, images.counts(), strict=True)) == {"bag": 1, "top": 2, "trouser": 1}
    assert len(unlabelled(source, rename=settings.rename).images) == 5


def test_numbers_get_names_and_two_labels_can_change_places(tmp_path):
    train = load(
        DataSettings(rename={0: "zebra", 1: "ant", 2: None}), 0, data=(pixels(3, 4, 4), [1, 2, 0])
    ).train
    assert (train.classes, train.labels.tolist()) == (("zebra", "ant"), [1, 0])
    train = loaded(written(tmp_path, ["a/0.png", "b/1.png"]), rename={"a": "b", "b": "a"}).train
    assert (train.classes, levels(train), train.labels.tolist()) == (("a", "b"), [0, 1], [1, 0])


def test_the_setting_is_stored_and_read_back(tmp_path):
    settings = load_settings({"data": {"rename": {"no": "010", "a.b": None}}})
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
    assert load_settings(tmp_path / "config.yaml").data.rename == {"no": "010", "a.b": None}


@pytest.mark.parametrize("text", ["{tumor:tumour}", "{a, b: null}", "tumor"])
def test_a_slip_does_not_leave_a_label_out(text):
    with pytest.raises(FedgenError, match="a space after each colon"):
        load_settings(None, [f"data.rename={text}"])


def test_a_name_that_fits_no_label_is_pointed_out(tmp_path):
    written(tmp_path, ["a/0.png", "b/1.png"])
    loaded(tmp_path, progress=(heard := Heard()), rename={"c": "a"})
    assert "data.rename names 'c', which is not among the labels ('a', 'b')" in heard.text
    with refused("has the label 'b'.*data.rename"):
        loaded(tmp_path, classes="a,c")
