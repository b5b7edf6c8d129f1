import math

import pytest
from dp_accounting import dp_event
from dp_accounting.pld import PLDAccountant

from fedgen.config.privacy import PrivacySettings
from fedgen.errors import PrivacyError
from fedgen.privacy.accounting.composition import epsilon
from fedgen.privacy.accounting.events import Gaussian, PoissonSgd
from fedgen.privacy.plan import Training, make_plan

# Computed independently: Gaussian noise multipliers, DP-SGD (noise, rate, steps), δ, and bounds on ε.
REFERENCE = [
    ([1.0], None, 1e-05, 4.3771780956812245, 4.3771780956812245),
    ([4.0], None, 1e-05, 0.9263415039982295, 0.9263415039982295),
    ([0.5], None, 1e-06, 10.99715121422065, 10.99715121422065),
    (
        [10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0, 10.0],
        None,
        1e-05,
        1.1993695737531684,
        1.1993695737531684,
    ),
    ([3.0, 5.0, 20.0], None, 1e-05, 1.520267016578093, 1.520267016578093),
    ([], (1.0, 0.08533333333333333, 300), 1e-05, 10.378429937761087, 10.388487447151434),
    ([], (5.0, 0.08533333333333333, 300), 1e-05, 1.1381417161955647, 1.148148231857975),
    ([], (1.1, 0.004266666666666667, 14063), 1e-05, 2.3616847799143046, 2.381778813576912),
    ([], (0.8, 0.01, 1000), 1e-05, 3.1309926359463924, 3.141018318028976),
    ([10.0, 20.0], (1.0, 0.08533333333333333, 300), 1e-05, 10.395182459437963, 10.405240019452906),
    ([20.0, 20.0, 50.0], (6.0, 0.08533333333333333, 300), 1e-05, 0.965707298130336, 0.9757125593518374),
]


@pytest.mark.parametrize(("gaussians", "sgd", "delta", "lower", "upper"), REFERENCE)
def test_epsilon_is_sound_and_tight(gaussians, sgd, delta, lower, upper):
    events = [Gaussian(name="statistic", mu_squared=sigma**-2) for sigma in gaussians]
    if sgd:
        events.append(PoissonSgd(name="sgd", noise_multiplier=sgd[0], sample_rate=sgd[1], steps=sgd[2]))
    assert lower * (1 - 1e-9) <= epsilon(events, delta) <= upper * 1.005


def test_an_unknown_event_is_refused():
    with pytest.raises(PrivacyError, match="does not know"):
        epsilon([dp_event.LaplaceDpEvent(1.0)], 1e-5)


@pytest.mark.parametrize("target", [0.01, 1, 10, 500])
@pytest.mark.parametrize("training", [None, Training("sgd", 0.03, 150)])
def test_a_plan_uses_its_budget_and_no_more(target, training):
    plan = make_plan(PrivacySettings(epsilon=target), (("a", 0.1), ("b", 0.6)), training)
    assert 0.99 * target <= plan.epsilon <= target


def test_the_noise_that_a_plan_hands_out_meets_its_epsilon():
    plan = make_plan(
        PrivacySettings(epsilon=2, delta=1e-6, sampling="poisson"), (("a", 0.5),), Training("sgd", 0.05, 200)
    )
    step = dp_event.PoissonSampledDpEvent(0.05, dp_event.GaussianDpEvent(plan.training.noise_multiplier))
    accountant = PLDAccountant().compose(step, 200)
    accountant.compose(dp_event.GaussianDpEvent(dict(plan.statistics)["a"] ** -0.5))
    assert 1.98 <= accountant.get_epsilon(1e-6) <= 2


def test_without_privacy_a_plan_claims_nothing():
    plan = make_plan(PrivacySettings(epsilon=math.inf), (("a", 0.5),), Training("sgd", 0.05, 200))
    assert (plan.epsilon, plan.events, plan.training.noise_multiplier) == (None, (), 0)
