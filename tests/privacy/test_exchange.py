"""A site may give up its training for a Gaussian release. That must never weaken the plan's guarantee."""

import pytest
import torch

from fedgen.config.loading import any_job, load_settings
from fedgen.errors import PrivacyError
from fedgen.privacy.accounting import composition
from fedgen.privacy.accounting.events import Gaussian
from fedgen.privacy.budget import Budget
from fedgen.privacy.randomness import SecretStream
from fedgen.strategies import feddiff


def plan_of(**changes):
    return feddiff.plan(any_job(load_settings({f"privacy.{key}": value for key, value in changes.items()})))


@pytest.mark.parametrize("epsilon", [1, 10])
def test_the_gaussian_lies_below_the_trainings_whole_privacy_curve(epsilon):
    for training in plan_of(epsilon=epsilon).trainings.values():
        instead = Gaussian(name="instead", mu_squared=training.gaussian_worth)
        for delta in (1e-2, 1e-3, 1e-5, 1e-8):
            trained = composition.epsilon([training.event(training.noise_multiplier)], delta)
            assert composition.epsilon([instead], delta) <= trained


@pytest.mark.parametrize("sampling", ["auto", "poisson"])
def test_a_ledger_gives_either_the_trainings_or_their_worth(sampling):
    plan = plan_of(sampling=sampling)
    budget, planned = Budget(plan, SecretStream()), dict(plan.statistics)
    budget.forgo_training("prior")
    budget.forgo_training("prior")
    spent = planned | {"prior": budget.records("prior", torch.zeros(0, 1)).noise_multiplier() ** -2}
    assert (spent["prior"] > 1.05 * planned["prior"]) == (sampling == "auto")
    assert composition.epsilon([Gaussian(name="all", mu_squared=sum(spent.values()))], plan.delta) <= 10
    for name in plan.trainings:
        with pytest.raises(PrivacyError):
            budget.training(name)


def test_a_training_that_was_done_is_worth_nothing():
    plan = plan_of()
    budget = Budget(plan, SecretStream())
    for name in plan.trainings:
        budget.training(name)
    budget.forgo_training("prior")
    found = budget.records("prior", torch.zeros(0, 1)).noise_multiplier() ** -2
    assert found == pytest.approx(dict(plan.statistics)["prior"])
