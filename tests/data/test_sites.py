import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgen.config.data import DataSettings
from fedgen.data.sources import inspect, load
from tests.data.helpers import labelled, levels, loaded, plain, refused, written


def flat(level, labels):
    return np.full((len(labels), 4, 4), level, np.uint8), labels


def by_site(data):
    return {name: levels(data.train.subset(indices)) for name, indices in data.sites.items()}


def test_one_source_per_site(tmp_path):
    tenth = written(tmp_path / "site10", {"train/dog/1.png": plain(1), "test/cat/1.png": plain(2)})
    second = written(
        tmp_path / "site2", {"Dog/0.png": b"", "Dog/1.png": plain(3), "cat/1.png": plain(4, 9, 9)}
    )
    settings = DataSettings(sites=[tenth, second], unreadable="skip")
    data = load(settings, 0)
    assert list(by_site(data).items()) == [("site2", [4, 3]), ("site10", [1])]
    assert (data.train.classes, data.train.labels.tolist()) == (("cat", "Dog"), [0, 1, 1])
    assert (data.test.files, data.skipped[0].file) == (("site10/test/cat/1.png",), "site2/Dog/0.png")
    assert inspect(settings).sites["site10"].tolist() == [2]


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["St Mary's.npz", "Zürich.npz"], ["St-Mary-s", "Zurich"]),
        (["north/data.npz", "south/data.npz"], ["north", "south"]),
        (["north/a.npz", "north/b.npz", "south/a.npz"], ["north-a", "north-b", "south-a"]),
        (["北京.npz", "上海.npz"], ["site-1", "site-2"]),
    ],
)
def test_sites_are_named_after_their_paths(tmp_path, paths, names):
    for path in paths:
        (tmp_path / path).parent.mkdir(exist_ok=True)
        labelled(tmp_path / path, [0, 1])
    assert list(load(DataSettings(sites=[tmp_path / path for path in paths]), 0).sites) == names


@given(
    st.lists(st.text("aA1-. /ü北", max_size=3) | st.text(min_size=64), min_size=1, max_size=6, unique=True)
)
def test_any_names_give_distinct_safe_sites_that_keep_their_images(names):
    mapping = {name: flat(level, [0, 1]) for level, name in enumerate(names)}
    sites = by_site(load(DataSettings(holdout=0), 0, data=mapping))
    assert all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name) for name in sites)
    assert len({name.lower() for name in sites}) == len(names)
    assert sorted(sites.values()) == [[level] * 2 for level in range(len(names))]
    assert sites == by_site(load(DataSettings(holdout=0), 0, data=dict(reversed(mapping.items()))))


@given(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=4), seed=st.integers(0, 99))
def test_holding_out_takes_the_same_share_from_every_site(sizes, seed):
    mapping = {f"s{level}": flat(level, ["a", "b"] * 5 * size) for level, size in enumerate(sizes)}
    data = load(DataSettings(copies="keep"), seed, data=mapping)
    assert by_site(data) == {f"s{level}": [level] * 8 * size for level, size in enumerate(sizes)}
    assert data.test.counts().tolist() == [sum(sizes)] * 2


def test_a_site_column(tmp_path):
    written(tmp_path, ["0.png", "1.png", "2.png", "3.png"])
    rows = ["0.png,a,Ward 10,train", "1.png,b,Ward 2,train", "2.png,a,Ward 2,test", "3.png,a,ward 2,train"]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,ward,split", *rows]))
    data = loaded(tmp_path / "labels.csv", site_column="ward")
    assert list(by_site(data).items()) == [("Ward-2", [1, 3]), ("Ward-10", [0])]
    assert data.test.files == ("2.png",)
    assert loaded(tmp_path / "labels.csv").sites is None


def test_contradictory_sites_are_refused(tmp_path):
    path = labelled(tmp_path / "set.npz", [0, 1])
    with refused("not a table"):
        loaded(path, site_column="ward")
    with refused(r"Both data\.source and data\.sites"):
        loaded(path, sites=[path])
    with refused("more than once"):
        load(DataSettings(sites=[path, path]), 0)
    with refused("site b has no training images"):
        load(DataSettings(), 0, data={"a": path, "b": flat(0, [])})
    mixed = {"a": path, "b": flat(0, ["cat", "dog"])}
    with refused("others only number them"):
        load(DataSettings(), 0, data=mixed)
    assert load(DataSettings(classes="dog,cat"), 0, data=mixed).train.labels.tolist() == [0, 1, 1, 0]
