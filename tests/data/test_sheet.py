import numpy as np
import pytest

from fedgen.contact_sheet import contact_sheet
from fedgen.data.images import ImageSet
from tests.data.helpers import plain, written
from tests.helpers import command


def coloured(labels, classes, size=(8, 8)):
    """Each image is one colour that tells its label and that black text on white cannot have."""
    labels = np.array(labels, np.int64)
    images = np.zeros((len(labels), *size, 3), np.uint8)
    images[..., 0], images[..., 1] = 255, labels[:, None, None]
    return ImageSet(images, labels, tuple(classes))


def places(sheet, label):
    return np.nonzero((np.asarray(sheet) == (255, label, 0)).all(axis=2))


def test_each_class_has_a_row_with_its_name_at_the_left():
    sheet = contact_sheet(coloured([2, 0] + [2] * 9, ["first", "empty", "last"]), per_class=4)
    (first_y, first_x), (last_y, last_x) = places(sheet, 0), places(sheet, 2)
    assert len(last_y) == 4 * len(first_y)
    assert first_x.min() == last_x.min()
    ink = (np.asarray(sheet)[:, : first_x.min()] < 128).any(axis=(1, 2))
    for top, bottom in [(0, first_y.max()), (first_y.max(), last_y.min()), (last_y.min(), last_y.max())]:
        assert ink[top:bottom].any()


@pytest.mark.parametrize(("size", "tile"), [((4, 4), (64, 64)), ((28, 14), (56, 28)), ((256, 512), (32, 64))])
def test_images_are_scaled_and_keep_their_shape(size, tile):
    rows, columns = places(contact_sheet(coloured([0], "ab", size)), 0)
    assert (np.ptp(rows) + 1, np.ptp(columns) + 1) == tile


@pytest.mark.parametrize("count", [200, 10_000])
def test_many_classes_and_long_names_give_a_sensible_size(count):
    sheet = contact_sheet(coloured(range(200), [f"猫\n{number} " * 20 for number in range(count)]))
    assert max(sheet.size) < 3000
    colours = {colour: area for area, colour in sheet.getcolors(1000)}
    assert {colours.get((255, label, 0)) for label in range(200)} == {32 * 32}


@pytest.mark.parametrize(
    "names", [("кот", "пёс"), ("γάτα", "λύκο"), ("猫", "犬"), ("\U000f0000", "\U000f0001")]
)
def test_names_in_any_script_can_be_told_apart(names):
    first, second = (contact_sheet(coloured([], [name, "a much longer name"])) for name in names)
    assert first.tobytes() != second.tobytes()


def test_grey_images_and_no_images():
    grey = ImageSet(np.full((1, 8, 8, 1), 77, np.uint8), np.zeros(1, np.int64), ("a", "b"))
    assert (np.asarray(contact_sheet(grey)) == 77).all(axis=2).sum() >= 64 * 64
    assert contact_sheet(grey.subset(np.arange(0))).size == contact_sheet(grey).size


def test_a_few_skipped_files_are_shown_and_the_others_counted(tmp_path):
    written(
        tmp_path / "set",
        {"a/1.png": plain(1), "b/2.png": plain(2)} | {f"b/x{at}.png": b"" for at in range(9)},
    )
    shown = command(
        "data", tmp_path / "set", "data.unreadable=skip", "--sheet", tmp_path / "sheet.png"
    ).stdout
    assert shown.count("is empty") == 5 and "And 4 more" in shown
