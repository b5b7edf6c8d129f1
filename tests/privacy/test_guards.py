import json
import pickle
import stat

import pytest
import torch
from scipy import stats
from torch import nn

from fedgen.config.privacy import PrivacySettings
from fedgen.errors import PrivacyError
from fedgen.privacy.budget import Budget
from fedgen.privacy.clipping.gradients import refuse_unsafe
from fedgen.privacy.ledger import Busy, Cost, Ledger, Order
from fedgen.privacy.plan import Training, make_plan
from fedgen.privacy.randomness import SecretStream

PLAN = make_plan(PrivacySettings(epsilon=2), (("counts", 0.5),), Training("sgd", 0.1, 10))


def test_each_entry_of_the_plan_is_spent_once_and_nothing_else():
    budget = Budget(PLAN, SecretStream())
    budget.records("counts", torch.zeros(3, 1))
    budget.training()
    for name in ("counts", "other"):
        with pytest.raises(PrivacyError, match=f"no budget left for '{name}'"):
            budget.records(name, torch.zeros(3, 1))
    with pytest.raises(PrivacyError, match="no budget left for training"):
        budget.training()


def test_an_allowance_is_shared_by_views_and_cannot_be_overdrawn():
    records = Budget(PLAN, SecretStream()).records("counts", torch.zeros(3, 1))
    records.map(torch.neg).count(0.3)
    part, _ = records.split(lambda rows: rows[:, 0].long(), 2, 0.3)
    records.portion(0.3)
    assert part.noise_multiplier() == pytest.approx(records.noise_multiplier(0.3))
    for share in (0.2, 0, -1, float("nan")):
        with pytest.raises(PrivacyError, match=r"10\.0% left"):
            records.count(share)


def test_a_function_that_merges_records_is_refused():
    records = Budget(PLAN, SecretStream()).records("counts", torch.zeros(3, 1))
    with pytest.raises(PrivacyError, match="one result for each record"):
        records.map(lambda rows: rows.sum(0, keepdim=True))


@pytest.mark.parametrize(
    "layer",
    [nn.BatchNorm2d(2), nn.BatchNorm2d(2, affine=False), nn.InstanceNorm2d(2, track_running_stats=True)],
)
def test_layers_that_mix_records_are_refused(layer):
    with pytest.raises(PrivacyError, match="statistics of the batch"):
        refuse_unsafe(nn.Sequential(nn.Conv2d(1, 2, 1), layer))


def test_half_precision_is_refused():
    with pytest.raises(PrivacyError, match="float32"):
        refuse_unsafe(nn.Linear(2, 2).half())


@pytest.mark.parametrize(("draw", "law"), [("noise", "norm"), ("normal", "norm"), ("uniform", "uniform")])
def test_the_stream_follows_its_distribution(draw, law):
    values = getattr(SecretStream.guessable(0, "test"), draw)(200_000)
    assert stats.kstest(values, law).pvalue > 0.01


def test_the_stream_ignores_torchs_seed_and_cannot_be_sent():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(SecretStream().noise(4))
    assert not torch.equal(*draws)
    with pytest.raises(PrivacyError):
        pickle.dumps(SecretStream())


ORDER = Order(federation="", site="a", job="job", settings="")
COST = Cost(strategy="feddiff", unit="record", private=True, epsilon=2, delta=1e-5, events=PLAN.events)


def crash(_):
    raise RuntimeError


def test_a_job_is_charged_first_computed_once_and_resent(tmp_path):
    ledger = Ledger(tmp_path / "site")
    with pytest.raises(RuntimeError):
        ledger.release_once(ORDER, COST, "data", crash)
    assert [charge.cost for charge in ledger.charges()] == [COST]
    assert ledger.release_once(ORDER, COST, "data", lambda _: b"first").read_bytes() == b"first"
    assert Ledger(ledger.folder).release_once(ORDER, COST, "data", crash).read_bytes() == b"first"
    assert len(ledger.charges()) == 1
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in ledger.folder.rglob("*"))


def test_other_data_or_another_job_is_a_new_charge_and_a_new_start(tmp_path, monkeypatch):
    def save_and_crash(checkpoint):
        checkpoint.offer("part", lambda: {"value": torch.ones(1)})
        raise RuntimeError

    def saved(checkpoint):
        return b"resumed" if checkpoint.get("part") else b"new"

    monkeypatch.setattr("fedgen.privacy.checkpoint._SHORTEST_INTERVAL", 0)
    ledger, other = Ledger(tmp_path), ORDER.model_copy(update={"job": "other"})
    for order, fingerprint, start in [(ORDER, "other data", b"new"), (other, "data", b"resumed")]:
        with pytest.raises(RuntimeError):
            ledger.release_once(order, COST, "data", save_and_crash)
        assert ledger.release_once(order, COST, fingerprint, saved).read_bytes() == start
    assert [charge.released for charge in ledger.charges()] == [False, True, True]


def test_two_processes_cannot_both_take_the_last_of_a_budget_or_work_on_one_job(tmp_path):
    def only_one(earlier, _):
        if earlier:
            raise PrivacyError("spent")

    def meanwhile(_):
        with pytest.raises(PrivacyError, match="spent"):
            Ledger(tmp_path).release_once(ORDER.model_copy(update={"job": "2"}), COST, "", crash, only_one)
        with pytest.raises(Busy):
            Ledger(tmp_path).release_once(ORDER, COST, "", crash)
        return b"done"

    assert Ledger(tmp_path).release_once(ORDER, COST, "", meanwhile, only_one).read_bytes() == b"done"


@pytest.mark.parametrize("content", ["{", json.dumps({"format": 2, "charges": []}), '{"format": 1}'])
def test_nothing_runs_on_a_ledger_that_cannot_be_read(tmp_path, content):
    (tmp_path / "ledger.json").write_text(content)
    with pytest.raises(PrivacyError, match=r"ledger\.json"):
        Ledger(tmp_path).release_once(ORDER, COST, "data", crash)
