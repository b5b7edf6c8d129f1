"""A simulation in Python, with no option given."""

import numpy as np
import pytest

import fedgen
from tests.helpers import CLASSES, LIGHT, stripes

SMALL = LIGHT | {"classifier.kind": "linear", "partition.scheme": "even"}


def write(path, patient):
    data = stripes()
    twice = np.arange(603) % 600
    np.savez(
        path, images=data.images[twice], labels=data.labels[twice], classes=CLASSES, patient=patient[twice]
    )
    return SMALL | {"data.source": path}


def test_people_are_the_unit_and_warnings_reach_the_caller(tmp_path):
    settings = write(tmp_path / "scans.npz", np.arange(600) // 3)
    with pytest.warns(fedgen.FedgenWarning, match="^leaving out 3 exact copies") as raised:
        result = fedgen.run(settings, out=tmp_path / "run")
    assert {one.filename for one in raised if one.category is fedgen.FedgenWarning} == {__file__}
    assert (result.unit, result.metrics["people"]) == ("group", result.metrics["images"] // 3)
    assert any("3 exact copies" in text for text in result.notices)
    assert any("held out for scoring" in text for text in result.notices)
    assert "notices" not in (tmp_path / "run/result.json").read_text()
    with pytest.warns(fedgen.FedgenWarning, match="as the run was trained on them"):
        fedgen.evaluate(result, tmp_path / "scans.npz")


def test_records_are_the_unit_only_on_request_and_people_still_stay_together(tmp_path):
    settings = write(tmp_path / "scans.npz", np.arange(600) // 3) | {"privacy.unit": "record"}
    with pytest.warns(fedgen.FedgenWarning, match="protects each image, not each person"):
        result = fedgen.run(settings, out=tmp_path / "run")
    assert (result.unit, result.metrics["people"]) == ("record", result.metrics["images"] // 3)


def test_one_identifier_for_all_is_refused(tmp_path):
    with pytest.raises(fedgen.FedgenError, match=r"are of 1 person.*data\.group=none"):
        fedgen.run(write(tmp_path / "scans.npz", np.zeros(600, int)), out=tmp_path / "run")


def test_a_bench_passes_on_its_cells_warnings(tmp_path):
    suite = {"title": "People", "base": write(str(tmp_path / "scans.npz"), np.arange(600) // 3), "seeds": [0]}
    with pytest.warns(fedgen.FedgenWarning, match="^seed 0: leaving out 3 exact copies"):
        fedgen.bench(suite, out=tmp_path / "bench", workers=1)


def test_evaluate_renames_as_the_run_did_and_warns_of_a_class_that_it_misses(tmp_path):
    settings = write(tmp_path / "scans.npz", np.arange(600) // 3) | {"data.rename": {"top": "upper"}}
    result, test = fedgen.run(settings, out=tmp_path / "run"), stripes((20, 20, 0), seed=3)
    with pytest.warns(fedgen.FedgenWarning, match=r"barely recognises 'upper' \(found 0 of 40\)"):
        fedgen.evaluate(result, (test.images[:, ::-1], ["top"] * 40))
