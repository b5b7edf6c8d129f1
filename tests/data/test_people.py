from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedgen.cli.data import command
from fedgen.config.data import DataSettings
from fedgen.config.partition import PartitionSettings
from fedgen.data.partition import hold_out_by_class, partition
from fedgen.data.readers import npz
from fedgen.data.sources import load, read_for_scoring, read_for_training
from tests.data.helpers import (
    Heard,
    labelled,
    levels,
    loaded,
    pixels,
    plain,
    refused,
    saved,
    unlabelled,
    written,
)


def training(source, **settings):
    return read_for_training(DataSettings(source=source, **settings))


def scored(source, **settings):
    return read_for_scoring(DataSettings(source=source, **settings))[0]


@pytest.mark.parametrize("top", ["", "train/", "all/train/"])
@pytest.mark.parametrize(
    ("level", "pattern"), [(1, "{who}/{label}"), (2, "{label}/{who}/study"), (3, "{label}/2020/{who}")]
)
def test_a_folder_level_gives_people_across_classes(tmp_path, top, level, pattern):
    rows = [("a", "José  M"), ("a", "bo"), ("b", "JOSE\u0301 M"), ("b", "cy")]
    written(tmp_path, [f"{top}{pattern.format(label=label, who=who)}/1.png" for label, who in rows])
    train = training(tmp_path, group=level)
    order = np.argsort(levels(train))
    first, second, third, fourth = train.people[order]
    assert first == third and len({first, second, fourth}) == 3
    assert (train.classes, train.labels[order].tolist()) == (("a", "b"), [0, 0, 1, 1])


def test_a_lone_person_is_no_wrapper(tmp_path):
    train = training(written(tmp_path, ["p/a/1.png", "p/b/1.png"]), group=1)
    assert (train.classes, train.people.tolist()) == (("a", "b"), [0, 0])


@pytest.mark.parametrize("folder", ["r/b", "b", "b/more"])
def test_scoring_finds_the_classes_with_or_without_people_above_them(tmp_path, folder):
    names = ["train/p/a/1.png", "train/q/b/1.png", f"test/{folder}/1.png"]
    written(tmp_path, {name: plain(100 + at) for at, name in enumerate(names)})
    data = loaded(tmp_path, progress=(heard := Heard()), group=1)
    assert data.test.labels.tolist() == scored(tmp_path, group=1).labels.tolist() == [1]
    assert "Warning" not in heard.text


def test_a_person_on_both_sides_is_not_scored_or_named(tmp_path):
    written(tmp_path, ["train/a/Ann/1.png", "train/b/Bo/1.png", "test/a/ann/2.png", "test/b/3.png"])
    for settings in ({}, {"test": tmp_path / "test"}):
        assert (
            loaded(tmp_path, progress=(heard := Heard()), group=2, **settings)
            .test.files[0]
            .endswith("b/3.png")
        )
        assert (
            "1 of the 2 images for scoring, as they show 1 person" in heard.text and "Ann" not in heard.text
        )


def test_an_image_without_a_person_is_named_or_skipped(tmp_path):
    written(tmp_path, {"a/0.png": plain(0), "a/p/1.png": b"", "a/p/2.png": plain(2), "b/q/3.png": plain(3)})
    with refused(r"a/0\.png in .* has no person.*data.unreadable=skip"):
        training(tmp_path, group=2)
    data = loaded(tmp_path, group=2, unreadable="skip")
    assert (levels(data.train), data.train.labels.tolist()) == ([2, 3], [0, 1])
    assert (data.train.files, data.train.people.tolist()) == (("a/p/2.png", "b/q/3.png"), [0, 1])
    assert {one.file for one in data.skipped} == {"a/0.png", "a/p/1.png"}


@pytest.mark.parametrize("group", ["1", "2", "patient", "PatientID"])
def test_only_training_needs_people(tmp_path, group):
    for source in (written(tmp_path / "f", ["a/1.png", "b/2.png"]), labelled(tmp_path / "x.npz", [0, 1])):
        with refused(f"data.group={group} finds no people"):
            training(source, group=group)
        assert scored(source, group=group).labels.tolist() == [0, 1]
        assert len(unlabelled(source, group=group).images) == 2


def test_a_column_gives_people_and_is_not_taken_for_labels(tmp_path):
    table = written(tmp_path, ["1.png", "2.png", "3.png"]) / "t.csv"
    table.write_text("file,Who,kind\n1.png,7,a\n2.png,8,a\n3.png, 7.0,b\n")
    for group in ("who", 2):
        assert training(table, group=group).people.tolist() == [0, 1, 0]
    assert scored(table, group="who").classes == ("a", "b")
    assert len(scored(table, group="other", label_column="kind")) == 3
    with refused("no column 'other'; set data.group"):
        training(table, group="other")
    with refused("column of files or labels"):
        training(table, group=1)
    with refused("is a folder level, but the labels"):
        training(tmp_path, group=2)
    table.write_text("file,who,label\n1.png,7,a\n2.png,NA,b\n")
    with refused(r"2\.png in .* has no person in 'who'"):
        training(table, group="who")
    table.write_text("file,who,label\n1.png,7,a\n1.png,8,a\n")
    with refused("another person.* than line 2"):
        training(table, group="who")


def test_parquet_and_arrays_need_people_only_in_the_training_split(tmp_path):
    train, test = (
        {"image": [plain(first + at) for at in range(3)], "kind": ["a", "b", "b"]} for first in (0, 3)
    )
    pq.write_table(pa.table(train | {"who": ["x", "y", " X"]}), tmp_path / "train.parquet")
    pq.write_table(pa.table(test), tmp_path / "test.parquet")
    arrays = {f"{split}_images": pixels(3, 8, 8, seed=len(split)) for split in ("train", "test")}
    archive = saved(
        tmp_path / "x.npz", **arrays, train_labels=[0, 1, 1], test_labels=[0, 1, 1], train_who=[9, 4, 9]
    )
    for source in (tmp_path, archive):
        data = loaded(source, group="who")
        assert (data.train.people.tolist(), len(data.test)) == ([0, 1, 0], 3)
    with refused("does not list the people of 2 images"):
        training(labelled(tmp_path / "y.npz", [0, 1], who=[1]), group="who")


def test_people_of_different_sources_differ(tmp_path):
    sites = [labelled(tmp_path / f"{name}.npz", [0, 1], who=["x", "x"]) for name in "ns"]
    assert load(DataSettings(sites=sites, group="who", holdout=0), 0).train.people.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("settings", [{"holdout": 0.25}, {"validation": 0.25}])
@pytest.mark.parametrize("scheme", ["even", "by_client", "by_class"])
def test_every_division_keeps_a_person_together(tmp_path, scheme, settings):
    rng = np.random.default_rng(0)
    source = labelled(tmp_path / "x.npz", rng.integers(0, 3, 200), who=rng.permutation(200) // 5)
    data = loaded(source, group="who", **settings)
    shares = data.shares(PartitionSettings(scheme=scheme, clients=3, alpha=5), 0).values()
    parts = [data.test.people, *(data.train.people[share] for share in shares)]
    assert sum(len(set(part)) for part in parts) == 40 and sum(map(len, parts)) == 200
    assert 45 <= len(data.test) <= 55 and all(map(len, parts))


def test_people_are_dealt_by_their_most_common_class():
    usual, settings = np.arange(30) % 3, PartitionSettings(scheme="by_class", clients=5, alpha=1e-6)
    labels = np.stack([(usual + 1) % 3, usual, usual], axis=1).ravel()
    dealt = partition(labels, 3, settings, 0, np.arange(90) // 3 * 7)
    assert [sorted(set(share // 3)) for share in dealt] == [
        list(one) for one in partition(usual, 3, settings, 0)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_holding_out_people_leaves_every_class_in_training(seed):
    people, labels = np.array([0, 0, 1, 2, 2, 3]), np.array([0, 2, 0, 1, 2, 1])
    kept, held = hold_out_by_class(labels, np.zeros(6, np.int64), 0.5, seed, people)
    assert set(labels[kept]) == {0, 1, 2} and len(held)


def test_the_command_counts_people_and_exports_their_numbers(tmp_path, capsys):
    source = labelled(tmp_path / "x.npz", [0, 1, 1], who=["Ann", "Bo", "Ann"])
    command(str(source), ["data.group=who"], export=tmp_path / "out.npz", sheet=tmp_path / "sheet.png")
    assert "People in the training images: 2; most images of one: 2" in capsys.readouterr().out
    exported = npz.read_npz(tmp_path / "out.npz")
    assert exported.people.tolist() == [0, 1, 0]
    assert exported.fingerprint() != replace(exported, people=None).fingerprint()
