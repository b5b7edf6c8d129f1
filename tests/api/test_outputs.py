import csv
import io
from contextlib import nullcontext
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgen.api import out_files
from fedgen.api.trained import Predictions
from fedgen.config.settings import Settings
from fedgen.data.readers.npz import write_npz
from fedgen.errors import FedgenError
from fedgen.runs.folder import open_run
from tests.data.helpers import inspected
from tests.helpers import stripes


def test_names_stay_text_in_a_csv():
    classes = ("=cmd()", 'a,"b"\nc', "-1", "label")
    table = out_files.predictions_csv(
        Predictions(("@x.png", "é.png", "3.png"), classes, np.eye(4)[:3], np.arange(3), None)
    )
    rows = list(csv.reader(io.StringIO(table.decode(), newline="")))
    assert rows[0] == ["file", "label", *(f"p_{name}" for name in classes), "unfamiliar"]
    assert [row[:2] for row in rows[1:]] == [["'@x.png", "'=cmd()"], ["é.png", classes[1]], ["3.png", "-1"]]


@given(st.text("./\\%2Fa :*é\0\n", min_size=1, max_size=20) | st.sampled_from(["..", "NUL", "com1.x"]))
def test_a_class_becomes_one_visible_folder_that_still_tells_its_name(name):
    folder = out_files.folder_name(name, 0)
    assert unquote(folder) == name
    assert not set(folder) & set("/\\:*\0\n")
    assert not folder.startswith((".", "NUL", "com1"))


def test_long_class_names_stay_apart():
    first, second = (out_files.folder_name("é" * 400 + end, label) for label, end in enumerate("ab"))
    assert first != second
    assert len(first.encode()) < 255


def test_only_an_earlier_output_may_be_replaced(tmp_path):
    write_npz(tmp_path / "ours.npz", stripes(), "real")
    out_files.write_sheet(tmp_path / "ours.png", stripes())
    (tmp_path / "ours.csv").write_bytes(
        out_files.predictions_csv(Predictions((), ("a,b",), np.zeros((0, 1)), np.arange(0), None))
    )
    np.savez(tmp_path / "theirs.npz", images=[1])
    (tmp_path / "theirs.csv").write_text("file,label\n")
    (tmp_path / "theirs.png").write_text("?")
    for kind, suffix in [("real", "npz"), ("predictions", "csv"), ("sheet", "png")]:
        ours = tmp_path / f"ours.{suffix}"
        out_files.require_free(ours, kind)
        for arguments in [(tmp_path / f"theirs.{suffix}", kind), (ours, kind, ours), (tmp_path, "folder")]:
            with pytest.raises(FedgenError, match="will not overwrite"):
                out_files.require_free(*arguments)


@pytest.mark.parametrize("written", ["real", "synthetic", None])
@pytest.mark.parametrize("wanted", ["real", "synthetic"])
def test_arrays_replace_only_their_own_kind(tmp_path, written, wanted):
    write_npz(path := tmp_path / "set.npz", stripes(), written)
    with np.load(path) as arrays:
        assert sorted(arrays) == ["classes", "format", "images", "labels"]
    with nullcontext() if written == wanted else pytest.raises(FedgenError, match="will not overwrite"):
        out_files.require_free(path, wanted)


@pytest.mark.parametrize("name", ["synthetic.npz", "gallery.npz", "samples.png", "releases/a.safetensors"])
def test_a_name_is_kept_for_its_run_before_the_run_writes_it(tmp_path, name):
    with open_run(tmp_path / "run", Settings()):
        (tmp_path / "link").symlink_to("run")
    out_files.require_free(tmp_path / "run/more.npz", "real")
    for folder in ("run", "link"):
        with pytest.raises(FedgenError, match="belongs to a run"):
            out_files.require_free(tmp_path / folder / name, "real")


def test_class_folders_are_read_back_under_the_stated_classes(tmp_path):
    images = replace(stripes((1, 2, 3)), classes=("T-shirt/top", "a%2Fb", ".hidden"))
    out_files.write_class_folders(tmp_path / "set", images)
    again = inspected(tmp_path / "set", classes=images.classes).splits["train"]
    assert (again.classes, again.counts().tolist()) == (images.classes, [1, 2, 3])
