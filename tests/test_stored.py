"""What each released format stored still opens, and still means the same.

A zip in `stored/` is never made again; a new format adds one. It has two runs on `stripes`, a site's ledger,
and in `expected.npz` some images, each run's logits for them, and the mean and the deviation of each class's
samples. It has no kit, as those hold keys and expire.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fedgen
from fedgen.api.trained import sample
from fedgen.data.npz import read_npz
from fedgen.federation.site import Site
from fedgen.privacy.account import Account, total
from fedgen.progress import silent
from fedgen.release import open_release
from tests.deployment.federation import invoke
from tests.helpers import CLASSES, stripes


@pytest.fixture(params=["format-1.zip"])
def stored(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / request.param, tmp_path)
    return tmp_path


@pytest.fixture
def expected(stored):
    with np.load(stored / "expected.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize("run", ["run", "run-with-bundle"])
def test_a_stored_classifier_gives_the_same_logits(stored, expected, run):
    model, images = fedgen.load(stored / run), torch.tensor(expected["images"]).permute(0, 3, 1, 2) / 255
    assert model.classes == CLASSES
    np.testing.assert_allclose(model(images).detach(), expected[f"{run}.logits"], atol=1e-3)


@pytest.mark.parametrize(("run", "count", "grey_levels"), [("run", 2000, 3), ("run-with-bundle", 300, 0.3)])
def test_a_stored_release_gives_samples_like_those_it_gave(stored, expected, run, count, grey_levels):
    drawn = sample(stored / run, count, 1, silent, refined=0.5)
    by_class = (drawn.images[drawn.labels == label] for label in range(len(CLASSES)))
    moments = np.array([(images.mean(0), images.std(0)) for images in by_class])
    assert np.abs(moments - expected[f"{run}.samples"]).mean() < grey_levels


def test_a_stored_run_is_aggregated_anew(stored):
    server = "sampling.count=300", "classifier.kind=linear", "classifier.epochs=1"
    invoke("aggregate", stored / "run", *server, "--out", stored / "anew")
    assert read_npz(stored / "anew/synthetic.npz").counts().all()
    assert read_npz(stored / "run/synthetic.npz").classes == CLASSES


def test_a_stored_ledger_and_release_show_what_they_spent(stored):
    (charge,) = Account(stored / "site").charges()
    assert total([charge.cost]) == pytest.approx((10, 1e-5), rel=1e-3)
    for path in ("site", "run/releases/client-0.safetensors"):
        assert "In all: ε=10, δ=1e-05" in invoke("privacy", "show", stored / path)


def test_a_stored_job_is_still_the_one_that_the_ledger_paid_for(stored):
    """Otherwise a site that upgrades in mid-job would be charged for it again."""
    (charge,) = Account(stored / "site").charges()
    job = open_release(stored / "run/releases/client-0.safetensors").metadata.job
    assert Site("a", stripes()).order(charge.order.job, job).settings == charge.order.settings
