import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydantic import ValidationError
from pydicom import uid

from fedgen.config.data import DataSettings
from fedgen.data import faults
from tests.data.dicom_files import dicom_bytes, item, lossless_jpeg, run_lengths, write_dicom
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
    written,
)

GREY, COLOUR = pixels(8, 6), pixels(8, 6, 3)
DEEP = np.random.default_rng(0).integers(0, 4096, (8, 6)).astype(np.uint16)
CT = {"RescaleSlope": 0.5, "RescaleIntercept": -1024}
UNITS = DEEP * 0.5 - 1024


@pytest.fixture
def read(tmp_path):
    def read(content, **settings):
        return unlabelled(written(tmp_path, {"x.dcm": content}) / "x.dcm", **settings).images.squeeze()

    return read


def windowed(values, centre, width):
    """The linear function as the standard writes it."""
    return np.floor((((values - (centre - 0.5)) / (width - 1) + 0.5) * 255).clip(0, 255) + 0.5)


def stretched(values):
    return np.floor((values - values.min()) / np.ptp(values) * 255 + 0.5)


def test_the_stated_window_wins_over_the_files_own_and_that_over_the_extremes(read):
    own = dicom_bytes(DEEP, **CT, WindowCenter=[-600, 0], WindowWidth=[1500, 10])
    assert np.array_equal(read(own, window="40,400"), windowed(UNITS, 40, 400))
    assert np.array_equal(read(own, range="-160,239"), windowed(UNITS, 40, 400))
    assert np.array_equal(read(own, window="40,1"), np.where(UNITS > 39.5, 255, 0))
    assert np.array_equal(read(own), windowed(UNITS, -600, 1500))
    assert np.array_equal(read(dicom_bytes(DEEP, **CT, WindowCenter=0, WindowWidth=0)), stretched(UNITS))
    odd = dicom_bytes(DEEP, **CT, WindowCenter=40, WindowWidth=400, VOILUTFunction="OTHER")
    assert np.array_equal(read(odd), windowed(UNITS, 40, 400))
    sigmoid = dicom_bytes(DEEP, WindowCenter=2000, WindowWidth=900, VOILUTFunction="SIGMOID")
    assert np.array_equal(read(sigmoid), np.round(255 / (1 + np.exp(-4 * (DEEP - 2000.0) / 900))))
    assert not read(dicom_bytes(np.full((4, 4), 900, np.uint16))).any()


@pytest.mark.parametrize(
    "settings", [{"window": "40,400", "range": "0,9"}, {"window": "40,0"}, {"window": 4}]
)
def test_a_senseless_window_is_refused(settings):
    with pytest.raises(ValidationError, match="should"):
        DataSettings(**settings)


def test_eight_bits_stay_unless_they_are_rescaled(read):
    dim = GREY // 4
    assert np.array_equal(read(dicom_bytes(dim, RescaleSlope=1, RescaleIntercept=0)), dim)
    assert np.array_equal(read(dicom_bytes(dim, RescaleSlope=2, RescaleIntercept=0)), stretched(dim))


def test_monochrome1_is_inverted_after_the_window(read):
    content = dicom_bytes(DEEP, **CT, PhotometricInterpretation="MONOCHROME1")
    assert np.array_equal(read(content, window="40,400"), 255 - windowed(UNITS, 40, 400))


@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
def test_an_inverse_presentation_shape_inverts_once(read, kind):
    content = dicom_bytes(DEEP, PhotometricInterpretation=kind, PresentationLUTShape="INVERSE")
    assert np.array_equal(read(content), 255 - stretched(DEEP))


def test_a_voi_table_applies_where_there_is_no_window(read):
    table = np.sqrt(np.arange(2000) / 1999) * 1023 // 1
    lut = item(LUTDescriptor=[2000, 1000, 10])
    lut.add_new("LUTData", "OW", table.astype("<u2").tobytes())
    expected = np.floor(table[DEEP.clip(1000, 2999) - 1000] / 1023 * 255 + 0.5)
    assert np.array_equal(read(dicom_bytes(DEEP, VOILUTSequence=[lut])), expected)
    both = dicom_bytes(DEEP, VOILUTSequence=[lut], WindowCenter=900, WindowWidth=700)
    assert np.array_equal(read(both), windowed(DEEP, 900, 700))


def test_the_next_decoder_is_tried_when_the_first_fails(read):
    path = Path(pydicom.__file__).parent / "data/test_files/GDCMJ2K_TextGBR.dcm"
    assert np.array_equal(
        read(path.read_bytes(), size=400), pydicom.pixels.pixel_array(path, decoding_plugin="gdcm")
    )


def test_a_window_that_misses_every_value_is_pointed_out(read):
    assert not read(dicom_bytes(DEEP), window="9000,10", progress=(heard := Heard())).any()
    assert "1 of the images come out blank" in heard.text


def test_signed_values_are_extended_from_their_stored_bits(read):
    signed = DEEP.astype(np.int16) - 2048
    for content in (dicom_bytes(signed), dicom_bytes(signed & 0xFFF, BitsStored=12)):
        assert np.array_equal(read(content, window="0,3000"), windowed(signed, 0, 3000))


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_a_modality_table_replaces_the_values(read, syntax):
    table = np.arange(100) ** 2
    lut = item(LUTDescriptor=[100, 50, 16])
    lut.add_new("LUTData", "OW", table.astype("<u2" if syntax.is_little_endian else ">u2").tobytes())
    content = dicom_bytes(GREY.astype(np.uint16), syntax=syntax, ModalityLUTSequence=[lut])
    expected = (GREY.astype(int).clip(50, 149) - 50) ** 2
    assert np.array_equal(read(content, window="5000,9000"), windowed(expected, 5000, 9000))


def test_each_frame_of_an_enhanced_file_has_its_own_scale(read):
    scales = [item(RescaleSlope=slope, RescaleIntercept=-1000) for slope in (1, 2)]
    content = dicom_bytes(
        np.stack([DEEP, DEEP]),
        PerFrameFunctionalGroupsSequence=[item(PixelValueTransformationSequence=[one]) for one in scales],
        SharedFunctionalGroupsSequence=[item(FrameVOILUTSequence=[item(WindowCenter=9, WindowWidth=3000)])],
    )
    assert np.array_equal(read(content), [windowed(DEEP * slope - 1000, 9, 3000) for slope in (1.0, 2.0)])


def test_colour_comes_out_as_rgb(read):
    assert np.array_equal(read(dicom_bytes(COLOUR), window="40,400"), COLOUR)
    planes = COLOUR.transpose(2, 0, 1).tobytes()
    assert np.array_equal(read(dicom_bytes(COLOUR, PlanarConfiguration=1, PixelData=planes)), COLOUR)
    assert np.array_equal(read(dicom_bytes(COLOUR.astype(np.uint16) * 16, BitsStored=12)), COLOUR)
    matrix = [[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]]
    ybr = (COLOUR @ np.transpose(matrix) + [0, 128, 128]).round().astype(np.uint8)
    assert np.allclose(read(dicom_bytes(ybr, PhotometricInterpretation="YBR_FULL")), COLOUR * 1.0, atol=2)
    palette, tags = pixels(256, 3), {"PhotometricInterpretation": "PALETTE COLOR"}
    for name, entries in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{name}PaletteColorLookupTableData"] = (entries.astype("<u2") * 257).tobytes()
    assert np.array_equal(read(dicom_bytes(GREY, **tags)), palette[GREY])


@pytest.mark.parametrize(
    ("syntax", "code"),
    [
        (uid.ImplicitVRLittleEndian, None),
        (uid.ExplicitVRBigEndian, None),
        (uid.DeflatedExplicitVRLittleEndian, None),
        (uid.RLELossless, run_lengths),
        (uid.JPEGLosslessSV1, lossless_jpeg),
        (uid.JPEG2000Lossless, lambda frame: encoded(frame, "JPEG2000", no_jp2=True)),
    ],
)
def test_lossless_forms_give_the_same_pixels(read, syntax, code):
    frames = np.stack([DEEP, DEEP[::-1]])
    content = dicom_bytes(frames, syntax=syntax, frames=code and list(map(code, frames)), **CT)
    assert np.array_equal(read(content, window="0,2000"), windowed(frames * 0.5 - 1024, 0, 2000))


def test_jpeg_ls(read, tmp_path):
    import gdcm

    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    smooth = np.add.outer(np.arange(32), np.arange(32) * 3).astype(np.uint16) * 8
    reader.SetFileName(str(write_dicom(tmp_path / "plain", smooth)))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLSLossless))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(packed := tmp_path / "packed"))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert pydicom.dcmread(packed).file_meta.TransferSyntaxUID == uid.JPEGLSLossless
    assert np.array_equal(read(packed.read_bytes(), window="500,900"), windowed(smooth, 500, 900))


def test_baseline_jpeg_in_colour(read):
    orange = np.full((16, 16, 3), (230, 120, 20), np.uint8)
    tags = {"frames": [encoded(orange, "JPEG", quality=95)], "PhotometricInterpretation": "YBR_FULL_422"}
    assert np.allclose(read(dicom_bytes(orange, syntax=uid.JPEGBaseline8Bit, **tags)), orange * 1.0, atol=3)


def test_a_file_without_a_preamble_is_read(read):
    content = dicom_bytes(GREY, syntax=uid.ImplicitVRLittleEndian)
    assert np.array_equal(read(content[content.index(b"\x08\0\x16\0") :]), GREY)


def flat(*shown, **tags):
    frames = np.array([np.full((4, 4), level, np.uint8) for level in shown])
    return dicom_bytes(frames if len(shown) > 1 else frames[0], **tags)


@pytest.mark.parametrize("form", ["folder", "zip", "table"])
@pytest.mark.parametrize("group", ["PatientID", None])
def test_frames_are_images_of_their_patient_and_other_objects_are_ignored(tmp_path, form, group):
    files = {
        "a/1.2.840.99": flat(1, 2, patient_id="Ann"),
        "a/IM2": flat(3, patient_id="Bo"),
        "a/mask.dcm": flat(9, SOPClassUID=uid.SegmentationStorage),
        "b/report.dcm": dicom_bytes(None, SOPClassUID=uid.BasicTextSRStorage),
        "b/x.DCM": flat(4, patient_id=" ANN"),
    }
    source = written(tmp_path / "scans", files | {"DICOMDIR": bytes(128) + b"DICM"})
    if form == "zip":
        source = shutil.make_archive(tmp_path / "scans", "zip", source)
    elif form == "table":
        (source := source / "t.csv").write_text(
            "file,label\n" + "".join(f"{one},{one[0]}\n" for one in files)
        )
    train = inspected(source, heard := Heard(), group=group).splits["train"]
    assert train.files == ("a/1.2.840.99#1", "a/1.2.840.99#2", "a/IM2", "b/x.DCM")
    assert (levels(train), train.labels.tolist()) == ([1, 2, 3, 4], [0, 0, 0, 1])
    assert train.people.tolist() == [0, 0, 1, 0]
    assert f"Ignoring {2 if form == 'table' else 3} files" in heard.text


def test_a_tables_own_column_wins_over_the_tag(tmp_path):
    table = b"file,label,PatientID\n1,a,x\n2,b,y\n"
    written(tmp_path, {"1.dcm": flat(1), "2.dcm": flat(2), "t.csv": table})
    assert loaded(tmp_path / "t.csv", group="PatientID").train.people.tolist() == [0, 1]


CODE = lossless_jpeg(DEEP)
LOSSLESS = {"syntax": uid.JPEGLosslessSV1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (dicom_bytes(DEEP)[:-9], "is cut off or damaged"),
        (dicom_bytes(DEEP)[:330], "is cut off"),
        (dicom_bytes(DEEP, NumberOfFrames=2**31 - 1), "is cut off or damaged"),
        (dicom_bytes(DEEP, frames=[CODE[:-30]], **LOSSLESS), "is cut off or damaged"),
        (dicom_bytes(DEEP, Rows=20_000, Columns=20_000), "has more than 150,000,000 pixels"),
        (dicom_bytes(DEEP, syntax=uid.MPEG2MPML, frames=[b"00"]), "is compressed as MPEG2"),
        (dicom_bytes(DEEP, syntax=uid.JPEGExtended12Bit, frames=[CODE]), "is compressed as 12-bit JPEG"),
        (dicom_bytes(GREY, SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage), "is a DICOM file of a whole"),
        (dicom_bytes(GREY, patient_id=None), "has no PatientID"),
        (plain(3), "has no PatientID"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_named_or_skipped(tmp_path, content, cause):
    written(tmp_path, {"a/1.dcm": flat(1), "a/x.dcm": content, "b/2.dcm": flat(2)})
    with refused(f"a/x.dcm in {tmp_path} {cause}.*data.unreadable=skip"):
        loaded(tmp_path, group="PatientID")
    data = loaded(tmp_path, group="PatientID", unreadable="skip")
    assert (levels(data.train), [one.file for one in data.skipped]) == ([1, 2], ["a/x.dcm"])


def test_a_frame_that_aborts_its_decoder_is_only_unreadable(tmp_path):
    codes = {"1.dcm": CODE[:6] + bytes([40]) + CODE[7:], "2.dcm": CODE}
    written(tmp_path, {name: dicom_bytes(DEEP, frames=[code], **LOSSLESS) for name, code in codes.items()})
    found = unlabelled(tmp_path, unreadable="skip")
    assert found.files == ("2.dcm",)
    assert np.array_equal(found.images.squeeze(), stretched(DEEP))


def test_a_deflated_file_is_limited_by_its_inflated_size(read, monkeypatch):
    monkeypatch.setattr(faults, "MAX_FILE_BYTES", 5000)
    with refused("is larger than"):
        read(dicom_bytes(np.zeros((99, 99), np.uint8), syntax=uid.DeflatedExplicitVRLittleEndian))


def test_no_tag_reaches_a_log(read, caplog):
    content = dicom_bytes(GREY, SpecificCharacterSet="ISO_IR 100").replace(b"ISO_IR 100", b"Ann Secret")
    with caplog.at_level(logging.DEBUG):
        assert np.array_equal(read(content), GREY)
    assert "Secret" not in caplog.text


def test_a_missing_extra_is_never_skipped(tmp_path, monkeypatch):
    written(tmp_path, {"a/1.png": plain(1), "b/2.png": plain(2), "b/3": flat(3)})
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with refused("needs pydicom; install fedgen's dicom extra"):
        loaded(tmp_path, unreadable="skip")


@pytest.mark.parametrize(
    ("name", "advice"),
    [("x.nii.gz", "slices"), ("x.nrrd", "slices"), ("x.mrxs", "tiles"), ("x.SCN", "tiles")],
)
def test_volumes_and_slides_are_refused_with_advice(tmp_path, name, advice):
    written(tmp_path, {f"a/{name}": bytes(9), "b/1.png": plain(1)})
    for source in (tmp_path, tmp_path / "a", tmp_path / "a" / name):
        with refused(f"{name}.*{advice}.*CLASS/PERSON/ folders and set data.group=2"):
            loaded(source)


def test_pydicom_is_imported_only_for_dicom_and_despite_a_module_named_dl(tmp_path):
    written(tmp_path, {"png/a/1.png": plain(1), "png/b/2": plain(2), "dcm/a/1": flat(1), "dl.py": b""})
    program = (
        "import sys; from fedgen.data import sources; from fedgen.config.data import DataSettings;"
        "sources.inspect(DataSettings(source='png')); assert 'pydicom' not in sys.modules;"
        "sources.inspect(DataSettings(source='dcm'))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
