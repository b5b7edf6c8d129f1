"""An exact copy counts once, and is never scored on."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedgen.config.data import DataSettings
from fedgen.data.copies import repeated
from fedgen.data.sources import load
from tests.data.helpers import Heard, encoded, levels, loaded, pixels, plain, written
from tests.data.test_found_people import scan
from tests.data.test_people import scored, training


def test_copies_under_other_names_and_formats_count_once(tmp_path):
    files = {f"{'ab'[at % 2]}/{at}.png": plain(at % 10) for at in range(50)}
    written(tmp_path, files | {"a/x.bmp": encoded(np.zeros((4, 4), np.uint8), "BMP")})
    data = loaded(tmp_path, progress=(heard := Heard()))
    assert sorted(levels(data.train) + levels(data.test)) == list(range(10))
    assert "leaving out 41 exact copies" in heard.text
    assert len(scored(tmp_path)) == 10
    assert len(training(tmp_path, copies="keep")) == 51


def test_images_that_differ_in_label_or_person_or_only_before_resizing_all_stay(tmp_path):
    almost = np.full((64, 64), 9, np.uint8)
    almost[0, 0] = 10
    files = {"a/p/1.png": plain(9, 64, 64), "a/p/2.png": encoded(almost)}
    files |= dict.fromkeys(["a/q/3.png", "b/p/4.png", "b/p/5.png"], plain(9, 64, 64))
    train = training(written(tmp_path, files), group=2, size=4)
    assert train.files == ("a/p/1.png", "a/p/2.png", "a/q/3.png", "b/p/4.png")
    assert (train.images[:] == 9).all()
    loaded(tmp_path, progress=(heard := Heard()), group=2, holdout=0)
    assert "2 of the 5 images have another one's pixels, but not its label or person" in heard.text


def test_a_nameless_file_of_frames_is_a_copy_only_as_a_whole(tmp_path):
    written(tmp_path, {"a/1": scan(1), "a/2": scan(1, 2, 2), "a/3": scan(1, 2, 2), "b/4": scan(3)})
    assert training(tmp_path).files == ("a/1", "a/2#1", "a/2#2", "b/4")


@given(
    units=st.lists(
        st.tuples(st.booleans(), st.lists(st.integers(0, 2), min_size=1, max_size=3)), min_size=1, max_size=6
    )
)
def test_one_more_unit_changes_no_other(units):
    def left(units):
        records = [record for _, own in units for record in own]
        people = np.array(
            [at if named else -1 - at for at, (named, own) in enumerate(units) for _ in own], int
        )
        kept = ~repeated(records, people)
        return Counter(tuple(sorted(np.array(records)[kept & (people == one)])) for one in set(people[kept]))

    with_it, without = left(units), left(units[1:])
    assert not without - with_it and (with_it - without).total() <= 1


def test_a_copy_in_the_test_images_is_left_out_there(tmp_path):
    written(
        tmp_path,
        {
            "train/a/1.png": plain(1),
            "train/b/2.png": plain(2),
            "test/a/3.png": plain(1),
            "test/b/4.png": plain(4),
        },
    )
    for source, settings in ((tmp_path, {}), (tmp_path / "train", {"test": tmp_path / "test"})):
        data = loaded(source, progress=(heard := Heard()), **settings)
        assert (levels(data.train), levels(data.test)) == ([1, 2], [4])
        assert "1 of the 2 images for scoring, as they are exact copies" in heard.text


def test_the_training_images_as_test_images_give_a_holdout():
    pair = pixels(20, 4, 4), [0, 1] * 10
    data = load(DataSettings(), 0, data=pair, test=pair)
    assert (len(data.train), len(data.test), data.evaluation) == (16, 4, "held_out")


def test_sites_keep_an_image_that_they_share_but_it_is_not_scored():
    pair = pixels(20, 4, 4), [0, 1] * 10
    data = load(DataSettings(), 0, data={"north": pair, "south": pair})
    assert [len(share) for share in data.sites.values()] == [16, 16]
    assert {one.tobytes() for one in data.train.images}.isdisjoint(
        one.tobytes() for one in (data.test.images if data.test else ())
    )


def test_scoring_a_source_leaves_out_the_copies_and_people_of_its_training_split(tmp_path):
    files = {"train/a/1": scan(1, patient="x"), "train/b/2.png": plain(2), "train/b/damaged.png": b""}
    files |= {"test/a/3": scan(3, patient="x"), "test/b/4.png": plain(2), "test/b/5": scan(5, patient="y")}
    assert levels(scored(written(tmp_path, files))) == [5]
