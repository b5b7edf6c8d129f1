"""People that a source names are found without a setting."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgen.cli.data import command
from fedgen.config.data import DataSettings
from fedgen.data.readers.npz import write_npz
from fedgen.data.sources import load
from tests.data.dicom_files import dicom_bytes
from tests.data.helpers import Heard, inspected, labelled, levels, loaded, pixels, refused, saved, written
from tests.data.test_people import scored, training


def table(folder, heading, cells):
    written(folder, [f"{at}.png" for at in range(len(cells))])
    rows = (f"{at}.png,{'ab'[at % 2]},{cell}\n" for at, cell in enumerate(cells))
    (folder / "t.csv").write_text(f"file,label,{heading}\n{''.join(rows)}")
    return folder / "t.csv"


def scan(*frames, patient=""):
    values = np.array(frames, np.uint8)[:, None, None] * np.ones((4, 4), np.uint8)
    return dicom_bytes(values if len(frames) > 1 else values[0], patient)


@pytest.mark.parametrize(
    "heading",
    [
        "patient_id",
        "Subject ID",
        "PatientID",
        "participant",
        "MRN",
        "deid_patient_id",
        "USUBJID",
        "NHS number",
        "id_paciente",
    ],
)
def test_a_column_names_people_and_a_row_without_one_is_its_own(tmp_path, heading):
    source = table(tmp_path, heading, ["P1", "", "p1", "NA", "P2"])
    assert training(source).people.tolist() == scored(source).people.tolist() == [0, -1, 0, -2, 1]
    assert training(source, group="none").people is None


@pytest.mark.parametrize(
    "heading", ["patient_age", "Patient Gender", "patient_label", "id", "lesion", "site"]
)
def test_other_columns_name_nobody(tmp_path, heading):
    assert training(table(tmp_path, heading, ["1", "1", "2"])).people is None


@pytest.mark.parametrize("settings", [{}, {"group": "patient_id"}, {"pattern": "{class}/*"}])
@pytest.mark.parametrize(
    "rows",
    ["file,patient_id;a/0.png,x;a/1.png,y;b/2.png,x", "file,label,patient_id;0.png,a,x;1.png,a,y;2.png,b,x"],
)
def test_a_table_beside_class_folders_names_their_people(tmp_path, rows, settings):
    written(tmp_path, ["a/0.png", "a/1.png", "b/2.png"])
    (tmp_path / "metadata.csv").write_text(rows.replace(";", "\n"))
    train = training(tmp_path, **settings)
    assert (train.labels.tolist(), train.people.tolist()) == ([0, 0, 1], [0, 1, 0])


def test_an_export_keeps_nameless_files_nameless(tmp_path):
    scans = written(tmp_path / "scans", {"a/1": scan(1, patient="Ann"), "a/2": scan(2, 3), "b/3": scan(4)})
    write_npz(tmp_path / "x.npz", training(scans))
    assert training(tmp_path / "x.npz").people.tolist() == [0, -1, -1, -2]


def test_several_candidates_are_refused_with_the_setting(tmp_path):
    source = table(tmp_path, "patient_id,subject", ["1,x", "1,y", "2,y"])
    archive = labelled(tmp_path / "x.npz", [0, 1, 0], patient_id=[1, 1, 2], subject=[*"xyy"])
    for one in (source, archive):
        with refused("set data.group=patient_id or data.group=subject to choose"):
            training(one)
        assert training(one, group="subject").people.tolist() == [0, 1, 1]


def test_the_column_of_labels_is_not_taken_for_people(tmp_path):
    assert training(table(tmp_path, "person", ["x", "x", "y"]), label_column="person").people is None


@pytest.mark.parametrize("name", ["{}_patient", "subject_id_{}"])
def test_arrays_name_the_people_of_each_split(tmp_path, name):
    arrays = {"train_images": pixels(3, 8, 8), "train_labels": [0, 1, 1], name.format("train"): [7, 8, 7]}
    arrays |= {
        "test_images": pixels(3, 8, 8, seed=1),
        "test_labels": [0, 1, 0],
        name.format("test"): [9, 8, 9],
    }
    data = loaded(saved(tmp_path / "x.npz", **arrays))
    assert (data.train.people.tolist(), data.test.people.tolist()) == ([0, 1, 0], [2, 2])


def test_a_data_frame_names_people():
    frame = pd.DataFrame({"image": list(pixels(3, 8, 8)), "label": [0, 1, 1], "patient": [*"xyx"]})
    assert load(DataSettings(holdout=0), 0, data=frame).train.people.tolist() == [0, 1, 0]


def test_dicom_names_people_and_the_frames_of_a_nameless_file_are_one(tmp_path):
    files = {"a/1": scan(1, patient="Ann"), "a/2": scan(2, 3), "b/3": scan(4), "b/4": scan(5, patient="ann")}
    assert training(written(tmp_path, files)).people.tolist() == [0, -1, -1, -2, 0]
    assert training(tmp_path, group="none").people is None


def test_dicom_that_is_given_in_python_names_people():
    images = [scan(level, patient=patient) for level, patient in enumerate("xyx")]
    assert load(DataSettings(holdout=0), 0, data=(images, [0, 1, 1])).train.people.tolist() == [0, 1, 0]


def test_folders_name_people_unless_they_are_the_classes(tmp_path):
    files = ["a/patient01/1.png", "a/sub-02/2.png", "b/Patient01/3.png", "b/scans/4.png"]
    assert training(written(tmp_path / "below", files)).people.tolist() == [0, 1, 0, -1]
    assert training(written(tmp_path / "faces", ["person1/1.png", "person2/2.png"])).people is None


@given(identifiers=st.lists(st.sampled_from(["", "x", "y", "z"]), min_size=3, max_size=8))
def test_no_record_changes_whether_two_others_are_one_person(identifiers):
    def together(count):
        rows = [
            {"image": pixels(4, 4, seed=at), "label": at % 2, "patient": one}
            for at, one in enumerate(identifiers)
        ]
        people = load(DataSettings(holdout=0), 0, data=rows[:count]).train.people
        people = np.arange(count) if people is None else people
        return people[:, None] == people

    assert np.array_equal(together(len(identifiers))[:-1, :-1], together(len(identifiers) - 1))


def test_long_identifiers_in_json_lines_stay_apart(tmp_path):
    written(tmp_path, [f"{at}.png" for at in range(4)])
    rows = [
        {"file": f"{at}.png", "label": "ab"[at % 2], "patient_id": 2**60 + at if at else None}
        for at in range(4)
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert training(tmp_path / "t.jsonl").people.tolist() == [-1, 0, 1, 2]


def test_a_pattern_takes_the_shortest_person_and_the_command_shows_it(tmp_path, capsys):
    written(tmp_path / "eyes", ["a/1221_OD_f_1.png", "a/1221_OI_f_2.png", "b/1222_OD_f_1.png"])
    command(str(tmp_path / "eyes"), ["data.pattern={class}/{group}_*"], sheet=tmp_path / "sheet.png")
    printed = capsys.readouterr().out
    assert "People in the training images: 2" in printed and "'1221', '1222'" in printed


def test_found_people_stay_on_one_side_of_the_holdout(tmp_path):
    data = loaded(table(tmp_path, "patient_id", [f"P{at % 12}" for at in range(60)]))
    assert len(data.test) == 10
    assert {level % 12 for level in levels(data.train)}.isdisjoint(level % 12 for level in levels(data.test))


def test_people_of_two_exports_are_not_taken_for_the_same(tmp_path):
    for seed, name in enumerate(("train.npz", "test.npz")):
        source = saved(
            tmp_path / "x.npz", images=pixels(2, 8, 8, seed=seed), labels=[0, 1], patient=[seed + 5] * 2
        )
        write_npz(tmp_path / name, inspected(source).splits["train"])
    data = loaded(tmp_path / "train.npz", progress=(heard := Heard()), test=tmp_path / "test.npz")
    assert (data.train.people.tolist(), len(data.test), heard.text) == ([0, 0], 2, "")
