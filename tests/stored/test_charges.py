"""What a charge of an earlier format pays for. Its hash is one that no job of today has."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from fedgen.config.limits import Limits
from fedgen.federation.policy import Refusal
from fedgen.federation.site import Site
from fedgen.privacy.ledger import MOST_FAILURES, Ledger
from fedgen.release import open_release
from tests.helpers import BASELINES, settings_for, stripes

DATA = stripes((60, 60, 60))
FEDAVG = BASELINES | {"strategy": "fedavg", "classifier.kind": "linear", "privacy.unit": "record"}


def job_with(changes=()):
    return settings_for(DATA, FEDAVG | dict(changes)).job()


@pytest.fixture
def site(tmp_path):
    return Site("a", DATA, Ledger(tmp_path))


def age(ledger, **changes):
    """Rewrite its only charge as an earlier format would have made it."""
    [charge] = ledger.charges()
    order = charge.order.model_copy(update={"settings": "0" * 64})
    ledger.stored(charge.order).parent.rename(ledger.stored(order).parent)
    old = charge.model_copy(update={"order": order, **changes}).model_dump(exclude={"job_format"})
    ledger.path.write_text(json.dumps({"format": 1, "id": ledger.read().id, "charges": [old]}))


def fail(site, job):
    def compute(checkpoint):
        checkpoint.once("counts", lambda: {"": torch.full((3,), 1000.0)})
        raise RuntimeError

    with pytest.raises(RuntimeError):
        site.ledger.release_once(site.order("job", job), site.cost(job), site.fingerprint, compute)


@pytest.mark.parametrize("changes", [{}, {"local.epochs": 2}, {"privacy.epsilon": 5, "privacy.delta": 1e-6}])
def test_an_unused_charge_covers_a_guarantee_that_is_no_weaker(site, changes):
    fail(site, job_with())
    age(site.ledger)
    [before] = site.ledger.charges()
    release = open_release(site.stored_answer("job", job_with(changes)))
    [after] = site.ledger.charges()
    assert (after.time, after.failures, after.released) == (before.time, 1, 1)
    assert (after.cost.events, after.cost.epsilon) == (release.metadata.events, release.metadata.epsilon)
    assert release.tensor("counts").max() < 150
    assert not list(site.ledger.folder.rglob("checkpoint*"))


@pytest.mark.parametrize(
    "changes",
    [
        {"privacy.epsilon": 10.2},
        {"privacy.epsilon": "inf"},
        {"privacy.delta": 2e-5},
        {"privacy.unit": "group"},
        {"privacy.reproducible": True},
    ],
)
def test_an_unused_charge_does_not_cover_a_weaker_guarantee(site, changes):
    fail(site, job_with())
    age(site.ledger)
    site.answer("job", job_with(changes))
    assert len(site.ledger.charges()) == 2


def test_an_unused_charge_never_passes_the_owners_limit(site):
    fail(site, job_with())
    age(site.ledger)
    limited = Site("a", DATA, site.ledger, limits=Limits(max_epsilon=10, allow_strategy=("fedavg",)))
    with pytest.raises(Refusal, match="--max-epsilon 10"):
        limited.answer("job", job_with({"privacy.epsilon": 10.05}))


@pytest.mark.parametrize(
    ("job_id", "changes"), [("other", {}), ("job", {"failures": MOST_FAILURES}), ("job", {"released": 1})]
)
def test_a_charge_that_is_used_up_or_another_jobs_covers_nothing(site, job_id, changes):
    fail(site, job_with())
    age(site.ledger, **changes)
    site.answer(job_id, job_with())
    assert len(site.ledger.charges()) == 2


def test_a_charge_covers_another_job_only_once(site):
    fail(site, job_with())
    age(site.ledger)
    fail(site, job_with({"local.epochs": 2}))
    assert len(site.ledger.charges()) == 1
    site.answer("job", job_with({"local.epochs": 1}))
    assert len(site.ledger.charges()) == 2


@pytest.mark.parametrize("released", [0, 1])
def test_a_stored_release_answers_its_own_job_and_no_other(site, released):
    first = site.answer("job", job_with())
    age(site.ledger, released=released)
    assert site.answer("job", job_with()) == first
    assert len(site.ledger.charges()) == 1
    assert site.answer("job", job_with({"local.epochs": 2})) != first
    assert len(site.ledger.charges()) == 2


def test_a_job_of_many_rounds_carries_on_and_cannot_go_back(site):
    job = job_with({"fedavg.rounds": 3})
    tensors = safetensors.torch.load(site.answer("job", job))
    age(site.ledger)
    tensors["counts.a"] = tensors.pop("counts")
    start = safetensors.torch.save(tensors)
    site.answer("job", job, 2, start)
    with pytest.raises(Refusal, match="goes back"):
        site.answer("job", job)
    site.answer("job", job, 3, start)
    [charge] = site.ledger.charges()
    assert charge.is_finished


@pytest.mark.parametrize(("kit", "asked"), [("auto", "record"), ("record", "auto")])
@pytest.mark.parametrize("has_an_id", [False, True])
def test_an_unused_charge_does_not_tell_whether_a_record_has_an_id(tmp_path, kit, asked, has_an_id):
    people = np.where(np.arange(len(DATA)) == 0, 0, -1 - np.arange(len(DATA)))
    agreed = job_with({"privacy.unit": kit})
    limits = Limits(allow_strategy=("fedavg",), max_epsilon=100)
    data = replace(DATA, people=people) if has_an_id else DATA
    site = Site("a", data, Ledger(tmp_path), limits=limits, agreed=agreed.privacy)
    fail(site, agreed)
    age(site.ledger)
    with pytest.raises(Refusal, match="where the kit has"):
        site.answer("job", job_with({"privacy.unit": asked}))
