import numpy as np
import pytest

import fedgen
from fedgen.data.images import ImageSet
from fedgen.quality.leakage import leakage, memorisation
from tests.helpers import LIGHT, stripes, write_stripes


def test_the_score_is_the_nearest_distance_over_half_the_mean_of_fifty():
    training = np.arange(10, 110, dtype=np.uint8).reshape(-1, 1, 1, 1)
    assert memorisation(np.zeros((1, 1, 1, 1), np.uint8), training) == pytest.approx([10 / (34.5 / 2)])


def test_copies_are_found_and_fresh_images_are_not():
    members, unseen, fresh = (stripes((900, 900, 900), seed=seed) for seed in range(3))
    copied = ImageSet(members.images ^ 1, members.labels, members.classes)
    leaking, sound = leakage(copied, members, unseen, 0), leakage(fresh, members, unseen, 0)
    assert (leaking.copies, leaking.membership_auroc, leaking.members_found) == (1, 1, 1)
    assert sound.copies == sound.unseen_copies == 0
    assert sound.membership_auroc == pytest.approx(0.5, abs=0.04)
    assert sound.members_found < 0.03


@pytest.mark.parametrize("unseen", [None, stripes((1, 0, 0))])
def test_without_unseen_images_there_is_no_membership_test(unseen):
    found = leakage(stripes(seed=1), stripes((3, 3, 3)), unseen, 0)
    assert (found.samples, found.members, found.membership_auroc) == (600, 0, None)


def test_a_simulation_adds_both_to_its_result_and_report(tmp_path):
    config = LIGHT | {"data.source": write_stripes(tmp_path / "data.npz"), "report.leakage": True}
    result = fedgen.run(config | {"classifier.epochs": 1}, out=tmp_path / "run")
    assert (result.leakage["private"], result.leakage["members"]) == (False, 45)
    page = (result.folder / "report.html").read_text()
    assert f"{result.leakage['membership_auroc']:.3f}" in page.partition('id="leakage"')[2]
