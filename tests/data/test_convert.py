import numpy as np

from fedgen.data.convert import convert
from fedgen.data.images import ImageSet
from fedgen.progress import Step
from tests.data.helpers import labelled, loaded, pixels, refused


def unlabelled(images):
    return ImageSet(images, np.broadcast_to(np.int64(0), len(images)), ("a", "b"))


def test_size_is_height_then_width(tmp_path):
    steps = []
    data = loaded(labelled(tmp_path / "set.npz", [0, 1]), progress=steps.append, size="6x10", channels=3)
    assert data.train.images.shape == (2, 6, 10, 3)
    assert steps == [Step("Converting training images", 2, 2)]


def test_resizing_keeps_the_picture_upright():
    images = np.zeros((1, 16, 16, 1), np.uint8)
    images[0, :8, 8:] = 255
    resized = convert(unlabelled(images), (6, 10), 1).images[0, :, :, 0]
    assert [resized[0, 0], resized[0, -1], resized[-1, 0], resized[-1, -1]] == [0, 255, 0, 0]


def test_reducing_is_antialiased():
    stripes = np.zeros((1, 63, 63, 1), np.uint8)
    stripes[:, ::2] = 255
    assert np.abs(convert(unlabelled(stripes), (7, 7), 1).images - 127.5).max() < 8


def test_grey_is_luma_and_colour_repeats_grey():
    green = np.zeros((1, 4, 4, 3), np.uint8)
    green[..., 1] = 255
    assert (convert(unlabelled(green), (4, 4), 1).images == round(0.587 * 255)).all()
    grey = pixels(2, 4, 4, 1)
    assert np.array_equal(convert(unlabelled(grey), (4, 4), 3).images, grey.repeat(3, axis=3))


def test_an_image_converts_the_same_whatever_its_neighbours():
    dark = pixels(1, 9, 9, 3) // 16
    among_others = np.concatenate([pixels(3, 9, 9, 3), dark])
    alone, together = (convert(unlabelled(images), (5, 5), 1).images for images in (dark, among_others))
    assert np.array_equal(alone[0], together[-1])


def test_a_size_beyond_memory_is_refused():
    many = np.broadcast_to(np.uint8(0), (10**10, 4, 4, 1))
    with refused("lower data.size"):
        convert(unlabelled(many), (4096, 4096), 3)
