import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedgen.data.images import Skipped
from fedgen.errors import FedgenError
from tests.data.helpers import (
    Heard,
    chunk,
    encoded,
    levels,
    loaded,
    pixels,
    plain,
    png,
    refused,
    unlabelled,
    written,
)

GREY, COLOUR = pixels(6, 8), pixels(6, 8, 3)
TWELVE_BIT = COLOUR.astype(np.uint16) * 16
# How an upright picture is stored under each EXIF orientation.
STORED = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}
LOSSLESS = {
    "png": ("PNG", {}),
    "TIF": ("TIFF", {}),
    "tiff": ("TIFF", {"compression": "tiff_lzw"}),
    "webp": ("WEBP", {"lossless": True}),
    "bmp": ("BMP", {}),
    "ppm": ("PPM", {}),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")

    def read(content, name="image.png", **settings):
        return unlabelled(written(folder, {name: content}) / name, **settings).images[0].squeeze()

    return read


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def deep_png(samples, colour_type, extra=b""):
    return png([row.astype(">u2").tobytes() for row in samples], samples.shape[1], 16, colour_type, extra)


def tiff(samples, order="<", packed=False, **more):
    """A 16-bit TIFF of a kind that Pillow cannot write."""
    height, width, channels = np.atleast_3d(samples).shape
    body = samples.astype(f"{order}{samples.dtype.kind}2").tobytes()
    body = zlib.compress(body) if packed else body
    tags = {256: width, 257: height, 258: 16, 259: 8 if packed else 1, 273: 8, 277: channels, 279: len(body)}
    tags[262] = more.get("photometric", 2 if channels == 3 else 1)
    tags[284] = more.get("planar", 1)
    tags[339] = 2 if samples.dtype.kind == "i" else 1
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags))
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@given(
    size=st.tuples(st.integers(4, 12), st.integers(4, 12)),
    colour=st.booleans(),
    suffix=st.sampled_from(sorted(LOSSLESS)),
    target=st.sampled_from([{}, {"size": 5}, {"size": "16x7", "channels": 1}]),
)
def test_every_lossless_format_gives_the_pixels_of_a_png(read, size, colour, suffix, target):
    clean, settings = pixels(*size, *[3] * colour), {"channels": 3} | target
    content = encoded(clean, LOSSLESS[suffix][0], **LOSSLESS[suffix][1])
    assert np.array_equal(read(content, f"image.{suffix}", **settings), read(encoded(clean), **settings))
    assert np.array_equal(read(content, f"image.{suffix}", channels=1 + 2 * colour), clean)


@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied(read, orientation):
    stored = STORED[orientation]
    for suffix in ("png", "TIF", "tiff", "webp"):
        format, options = LOSSLESS[suffix]
        content = encoded(stored(COLOUR), format, exif=exif(orientation), **options)
        assert np.array_equal(read(content, f"image.{suffix}"), COLOUR)
    blocks = GREY.repeat(8, axis=0).repeat(8, axis=1)
    photo = encoded(stored(blocks), "JPEG", exif=exif(orientation), quality=100)
    assert np.abs(read(photo, "IMG.JPG") - blocks.astype(int)).max() <= 1
    late = deep_png(stored(GREY) * np.uint16(257), 0)[:-12] + chunk(b"eXIf", exif(orientation)[6:])
    assert np.array_equal(read(late + chunk(b"IEND", b"")), GREY)


def test_a_large_jpeg_is_reduced_like_its_pixels(read):
    photo = Image.fromarray(COLOUR).resize((1400, 1100), Image.Resampling.BICUBIC)
    quick = read(encoded(photo, "JPEG", quality=98), "image.jpg", size=32)
    assert np.abs(quick.astype(int) - read(encoded(photo, "BMP"), "image.bmp", size=32)).max() <= 2


@given(
    junk=st.binary(max_size=40), start=st.sampled_from([b"", b"II*\0\x08\0\0\0", b"MM\0*\0\0\0\x08\0\x01"])
)
def test_broken_metadata_does_not_spoil_the_pixels(read, junk, start):
    faults = chunk(b"eXIf", start + junk) + chunk(b"iCCP", junk) + chunk(b"pHYs", junk[:3])
    faults += chunk(b"tEXt", b"a\0b")[:-4] + bytes(4)
    assert np.array_equal(read(png([row.tobytes() for row in GREY], 8, 8, 0, faults)), GREY)
    photo, segments = encoded(COLOUR, "JPEG"), b""
    for marker, body in [
        (0xE1, b"Exif\0\0" + start),
        (0xE2, b"ICC_PROFILE\0"),
        (0xED, b"Photoshop 3.0\x008BIM"),
    ]:
        segments += struct.pack(">BBH", 0xFF, marker, 2 + len(body + junk)) + body + junk
    assert np.array_equal(read(photo[:2] + segments + photo[2:], "a.jpg"), read(photo, "a.jpg"))


@pytest.mark.parametrize(
    ("content", "bounds", "expected"),
    [
        (encoded(GREY * np.uint16(257)), None, GREY),
        (encoded(GREY * np.uint16(257), "PPM"), None, GREY),
        (deep_png(COLOUR * np.uint16(256), 2), None, COLOUR),
        (encoded(TWELVE_BIT[..., 0]), "0,4095", COLOUR[..., 0]),
        (deep_png(TWELVE_BIT, 2), "0,4095", COLOUR),
        (deep_png(np.dstack([TWELVE_BIT, np.full((6, 8), 65535)]), 6), "0,4095", COLOUR),
        (deep_png(np.dstack([TWELVE_BIT[..., 0], np.full((6, 8), 65535)]), 4), "0,4095", COLOUR[..., 0]),
        (tiff(TWELVE_BIT), "0,4095", COLOUR),
        (tiff(TWELVE_BIT, ">", packed=True), "0,4095", COLOUR),
        (tiff(TWELVE_BIT[..., 0], ">"), "0,4095", COLOUR[..., 0]),
        (tiff(TWELVE_BIT[..., 0], ">", packed=True), "0,4095", COLOUR[..., 0]),
        (tiff(GREY * np.uint16(257), photometric=0), None, 255 - GREY),
        (tiff((GREY.astype(np.int16) - 128) * 256), None, GREY),
        (tiff(GREY.astype(np.int16) - 100), "-50,205", (GREY.astype(int) - 50).clip(0)),
        (encoded((GREY / 255).astype(np.float32), "TIFF"), None, GREY),
        (encoded(GREY), "0,4095", GREY),
    ],
    ids=lambda value: "",
)
def test_deep_images_are_scaled_by_their_range(read, content, bounds, expected):
    assert np.array_equal(read(content, range=bounds), expected)


def test_twelve_bit_data_needs_its_range_and_is_never_stretched(tmp_path):
    written(tmp_path, {"dark.png": encoded(np.full((4, 4), 4095, np.uint16))})
    with refused("reach only 4,095; set data.range=0,4095"):
        unlabelled(tmp_path)
    assert [levels(unlabelled(tmp_path, range=one)) for one in ("0,4095", "0,65535")] == [[255], [15]]
    written(tmp_path, {"light.png": encoded(np.full((4, 4), 4096, np.uint16))})
    assert levels(unlabelled(tmp_path, heard := Heard())) == [15, 16]
    assert not heard.text


def test_palette_cmyk_and_bilevel(read):
    indexed = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    indexed.putpalette(COLOUR.tobytes())
    assert np.array_equal(read(encoded(indexed)), COLOUR)
    assert np.array_equal(read(encoded(indexed, "GIF"), "image.gif"), COLOUR)
    assert np.array_equal(read(encoded(Image.fromarray(COLOUR).convert("CMYK"), "TIFF"), "a.tif"), COLOUR)
    red = read(encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), "a.jpg")
    assert np.abs(red - np.array([255, 0, 0])).max() <= 2
    assert np.array_equal(read(encoded(GREY > 127)), (GREY > 127) * 255)


@pytest.mark.parametrize(
    ("background", "shown"), [("black", 0), ("White", 255), (128, 128), ("#ff8000", (255, 128, 0))]
)
def test_transparent_pixels_show_the_background(read, background, shown):
    alpha = pixels(6, 8, 1, seed=1)
    blended = read(encoded(np.dstack([COLOUR, alpha])), background=background)
    assert np.abs(blended - (COLOUR * (alpha / 255) + np.array(shown) * (1 - alpha / 255))).max() <= 0.51
    keyed = [
        png([b"\x01\x11"] * 4, 4, 4, 3, chunk(b"PLTE", b"\x09" * 3 + b"\x11" * 3) + chunk(b"tRNS", b"\0")),
        png([b"\x71\x11"] * 4, 4, 4, 0, chunk(b"tRNS", b"\0\x07")),
        deep_png(np.tile([0x1101, 0x1111, 0x1111, 0x1111], (4, 1)), 0, chunk(b"tRNS", b"\x11\x01")),
        deep_png(
            np.tile([[0x1101], [0x1111], [0x1111], [0x1111]], (4, 1, 3)), 2, chunk(b"tRNS", b"\x11\x01" * 3)
        ),
    ]
    for content in keyed:
        image = read(content, background=background, channels=3)
        assert (image[:, 0] == shown).all()
        assert (image[:, 1:] == 0x11).all()


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_only_the_first_frame_is_read_and_the_user_is_told(read, format):
    content = encoded(GREY, format, save_all=True, append_images=[Image.fromarray(255 - GREY)], lossless=True)
    assert np.array_equal(read(content, progress=(heard := Heard()), channels=1), GREY)
    assert "first page or frame is read from 1 file" in heard.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.png", b"", "is empty"),
        ("x.jpg", b"<html>Not found</html>", "is not a PNG, JPEG"),
        ("x.png", encoded(COLOUR)[:-40], "is cut off or damaged"),
        ("x.jpg", encoded(pixels(64, 64, 3), "JPEG")[:-400], "is cut off or damaged"),
        ("x.png", encoded(COLOUR, "PCX"), "is not a PNG, JPEG"),
        ("x.HEIC", bytes(40), "is a .heic file"),
        ("x.svs", encoded(COLOUR, "TIFF"), "is a .svs file"),
        ("1.2.840.1", bytes(128) + b"DICM", "is cut off"),
        ("x.png", png([b""] * 1000, 160_000, 8, 0), "has more than 150,000,000 pixels"),
        ("x.png", png([b""] * 1000, 10**9, 8, 0), "has more than 150,000,000 pixels"),
        ("x.tif", encoded(np.full((4, 4), 9, np.float32), "TIFF"), "holds the float32 value 9"),
        ("x.tif", tiff(TWELVE_BIT, planar=2), "keeps 16-bit colour in separate planes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_image_is_named_or_skipped(tmp_path, name, content, cause):
    written(tmp_path, {"a/1.png": plain(1), f"a/{name}": content, "b/2.png": plain(2)})
    with refused(f"a/{name} in {tmp_path} {cause}.*data.unreadable=skip"):
        loaded(tmp_path)
    data = loaded(tmp_path, progress=(heard := Heard()), unreadable="skip")
    assert (levels(data.train), data.train.labels.tolist()) == ([1, 2], [0, 1])
    assert data.train.files == ("a/1.png", "b/2.png")
    assert data.skipped == (Skipped(f"a/{name}", data.skipped[0].cause),)
    assert f"a/{name}, {cause}" in heard.text


def test_skipping_everything_is_refused(tmp_path):
    with refused(r"None of the training images .*a/1\.png is empty"):
        loaded(written(tmp_path, {"a/1.png": b"", "b/1.png": b""}), unreadable="skip")


def test_no_damaged_byte_of_a_png_gives_other_pixels(read):
    content, refusals = encoded(GREY), 0
    for position in range(len(content)):
        changed = bytearray(content)
        changed[position] ^= 1 << position % 8
        try:
            assert np.array_equal(read(bytes(changed)), GREY)
        except FedgenError:
            refusals += 1
    assert refusals >= len(content) - len(chunk(b"IEND", b""))


@pytest.mark.parametrize("format", ["JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM"])
@given(place=st.floats(0, 1), junk=st.binary(min_size=1, max_size=2), cut=st.booleans())
def test_damage_gives_an_image_or_a_sentence(read, format, place, junk, cut):
    content = encoded(COLOUR, format)
    at = int(place * len(content))
    try:
        image = read(content[:at] + junk + (b"" if cut else content[at + len(junk) :]), size=5, channels=3)
    except FedgenError as error:
        assert "image.png" in str(error)
    else:
        assert image.shape == (5, 5, 3)
