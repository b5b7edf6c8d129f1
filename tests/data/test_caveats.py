"""What the user is told about data that loads, but perhaps not as they meant or as privately."""

from dataclasses import replace

import numpy as np
import pytest

from fedgen.runs.report.page import write_report
from tests.data.helpers import Heard, inspected, labelled, loaded, saved, written
from tests.runs.test_report import contents_for, with_result


@pytest.mark.parametrize(
    ("labels", "classes", "said"), [([1, 2], None, True), ([1, 2], "0,1,2", False), ([0, 1], None, False)]
)
def test_integer_labels_that_leave_a_class_empty(tmp_path, labels, classes, said):
    inspected(labelled(tmp_path / "set.npz", labels), heard := Heard(), classes=classes)
    assert ("classes without images ('0')" in heard.text) == said


@pytest.mark.parametrize(("white", "said"), [(np.uint8(1), True), (np.uint8(2), False), (True, False)])
def test_eight_bit_images_of_zeros_and_ones(tmp_path, white, said):
    images = np.stack([np.eye(8, dtype=bool)] * 2) * white
    inspected(saved(tmp_path / "set.npz", images=images, labels=[0, 1]), heard := Heard())
    assert ("only 0 and 1" in heard.text) == said


def test_the_names_in_a_site_column_are_assumed_public(tmp_path):
    table = written(tmp_path, ["1.png", "2.png"]) / "labels.csv"
    table.write_text("file,label,ward\n1.png,a,north\n2.png,b,south\n")
    stated = {"classes": "a,b", "size": 4, "channels": 1}
    assert loaded(table, **stated).assumed_public == ()
    assert loaded(table, site_column="ward", **stated).assumed_public == ("site_column",)


def page(folder, contents):
    write_report(folder / "report.html", contents)
    return " ".join((folder / "report.html").read_text(encoding="utf-8").split())


def test_the_report_limits_the_guarantee_of_a_simulation_and_of_a_person(tmp_path):
    simulated = page(tmp_path, contents_for())
    assert "share as dealt" in simulated
    assert "up to k²-fold" in simulated
    assert "share as dealt" not in page(tmp_path, replace(contents_for(), true_counts=None))


@pytest.mark.parametrize("fact", ["site_column", "size"])
def test_the_report_gives_the_remedy_that_fits_what_was_assumed(tmp_path, fact):
    text = page(tmp_path, with_result(contents_for(), assumed_public=(fact,)))
    assert ("values in the site column" in text) == (fact == "site_column")
    assert ("State the classes, size and channels" in text) == (fact == "size")
