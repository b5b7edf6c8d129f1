import csv
import io
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgen.api import outputs
from fedgen.data.npz import write_npz
from fedgen.errors import FedgenError
from tests.helpers import stripes


def test_names_stay_text_in_a_csv():
    classes = ("=cmd()", 'a,"b"\nc', "-1", "label")
    table = outputs.predictions_csv(["@x.png", "é.png", "3.png"], classes, np.eye(4)[:3])
    rows = list(csv.reader(io.StringIO(table.decode(), newline="")))
    assert rows[0] == ["file", "label", *(f"p_{name}" for name in classes)]
    assert [row[:2] for row in rows[1:]] == [["'@x.png", "'=cmd()"], ["é.png", classes[1]], ["3.png", "-1"]]


@given(st.text("./\\%2Fa :*é\0\n", min_size=1, max_size=20) | st.sampled_from(["..", "NUL", "com1.x"]))
def test_a_class_becomes_one_visible_folder_that_still_tells_its_name(name):
    folder = outputs.folder_name(name, 0)
    assert unquote(folder) == name
    assert not set(folder) & set("/\\:*\0\n")
    assert not folder.startswith((".", "NUL", "com1"))


def test_long_class_names_stay_apart():
    first, second = (outputs.folder_name("é" * 400 + end, label) for label, end in enumerate("ab"))
    assert first != second
    assert len(first.encode()) < 255


def test_only_an_earlier_output_may_be_replaced(tmp_path):
    write_npz(tmp_path / "ours.npz", stripes())
    outputs.write_sheet(tmp_path / "ours.png", stripes())
    (tmp_path / "ours.csv").write_bytes(outputs.predictions_csv([], ["a,b"], np.zeros((0, 1))))
    np.savez(tmp_path / "theirs.npz", images=[1])
    (tmp_path / "theirs.csv").write_text("file,label\n")
    (tmp_path / "theirs.png").write_text("?")
    for kind, suffix in [("npz", "npz"), ("predictions", "csv"), ("sheet", "png")]:
        ours = tmp_path / f"ours.{suffix}"
        outputs.require_free(ours, kind)
        for arguments in [(tmp_path / f"theirs.{suffix}", kind), (ours, kind, ours), (tmp_path, "folder")]:
            with pytest.raises(FedgenError, match="will not overwrite"):
                outputs.require_free(*arguments)
