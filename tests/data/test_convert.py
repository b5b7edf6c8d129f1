import numpy as np
import pytest

from fedgen.config.data import DataSettings
from fedgen.data.pixels.decoding import form_of
from fedgen.data.sources import load
from fedgen.progress import Step
from tests.data.helpers import Heard, encoded, labelled, loaded, pixels, plain, refused, unlabelled, written


def convert(images, size, channels):
    settings = DataSettings(classes="a,b", size=size, channels=channels, holdout=0)
    return load(settings, 0, data=(images, np.zeros(len(images), np.uint8))).train


def test_size_is_height_then_width(tmp_path):
    steps = []
    data = loaded(
        labelled(tmp_path / "set.npz", [0, 1]), progress=steps.append, size="6x10", channels=3, holdout=0
    )
    assert data.train.images.shape == (2, 6, 10, 3)
    assert steps == [Step("Reading training images", 0, 2), Step("Reading training images", 2, 2)]


def test_resizing_keeps_the_picture_upright():
    images = np.zeros((1, 16, 16, 1), np.uint8)
    images[0, :8, 8:] = 255
    resized = convert(images, (6, 10), 1).images[0, :, :, 0]
    assert [resized[0, 0], resized[0, -1], resized[-1, 0], resized[-1, -1]] == [0, 255, 0, 0]


def test_reducing_is_antialiased():
    stripes = np.zeros((1, 63, 63, 1), np.uint8)
    stripes[:, ::2] = 255
    assert np.abs(convert(stripes, (7, 7), 1).images[:] - 127.5).max() < 8


def test_grey_is_luma_and_colour_repeats_grey():
    green = np.zeros((1, 4, 4, 3), np.uint8)
    green[..., 1] = 255
    assert (convert(green, (4, 4), 1).images[:] == round(0.587 * 255)).all()
    grey = pixels(2, 4, 4, 1)
    assert np.array_equal(convert(grey, (4, 4), 3).images, grey.repeat(3, axis=3))


def test_an_image_converts_the_same_whatever_its_neighbours():
    dark = pixels(1, 9, 9, 3) // 16
    among_others = np.concatenate([pixels(3, 9, 9, 3), dark])
    alone, together = (convert(images, (5, 5), 1).images for images in (dark, among_others))
    assert np.array_equal(alone[0], together[-1])


@pytest.mark.parametrize(
    ("shapes", "expected", "notice"),
    [
        ([(8, 6), (8, 6)], (8, 6, 1), ""),
        ([(9, 9, 3), (8, 6), (8, 6)], (8, 6, 3), "come in 2 sizes, most often 8×6, and are read at 8×6"),
        ([(5, 5), (8, 6), (6, 8)], (8, 6, 1), "come in 3 sizes"),
        ([(300, 400)], (96, 128, 1), "are 300×400, and are read at 96×128"),
        ([(2, 900)], (4, 128, 1), "are 2×900"),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_the_inferred_form_does_not_depend_on_order(tmp_path, shapes, expected, notice, step):
    heard = Heard()
    written(tmp_path, {f"{index}.png": plain(0, *shape) for index, shape in enumerate(shapes[::step])})
    assert unlabelled(tmp_path, heard).images.shape[1:] == expected
    assert notice in heard.text if notice else not heard.text


@pytest.mark.parametrize("options", [{}, {"lossless": True}])
def test_a_webp_files_form_is_read_from_its_header(options):
    assert form_of(encoded(pixels(300, 7), "WEBP", **options)) == ((300, 7), 3)


def test_large_arrays_are_reduced_unless_a_size_is_stated(tmp_path):
    path = labelled(tmp_path / "set.npz", [0, 1], size=(256, 200))
    assert (loaded(path).train.size, loaded(path, size="256x200").train.size) == ((128, 100), (256, 200))


def test_a_size_beyond_the_disk_is_refused():
    many = np.broadcast_to(np.uint8(0), (4 * 10**6, 4, 4, 1))
    with refused("lower data.size"):
        convert(many, (4096, 4096), 3)
