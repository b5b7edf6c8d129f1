"""The accounting of balanced sampling and of splitting, against independently computed values."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from fedgen.config.privacy import PrivacySettings
from fedgen.errors import FedgenError
from fedgen.privacy.accounting import allocation, renyi
from fedgen.privacy.accounting.composition import epsilon
from fedgen.privacy.accounting.events import BalancedSgd, Gaussian, PoissonSgd
from fedgen.privacy.plan import Training, calibrate, make_plan

GAUSSIANS = [Gaussian(name="statistic", mu_squared=sigma**-2) for sigma in (10, 20)]


def balanced(noise, steps, participations):
    return BalancedSgd(name="sgd", noise_multiplier=noise, steps=steps, participations=participations)


def split(noise, steps, submodels, rate=512 / 6000, shared=0):
    return PoissonSgd(
        name="sgd", noise_multiplier=noise, steps=steps, submodels=submodels, sample_rate=rate, shared=shared
    )


# At δ=1e-5: bounds on the true ε, then ε by the paper's Rényi bound and by the exact Rényi divergences.
REFERENCE = [
    ([balanced(1.0, 300, 25)], 9.24682, 9.31673, 10.651551988, 10.08736592),
    ([balanced(5.0, 300, 25)], 1.09433, 1.11340, 1.2652885009, 1.1968729932),
    ([balanced(2.0, 10, 1)], 0.62118, 0.62274, 0.99746725597, 0.72389729252),
    ([balanced(2.0, 12, 4)], 2.49357, 2.49971, 2.8608930307, 2.725044383),
    ([balanced(1.0, 300, 25), *GAUSSIANS], 9.26591, 9.33582, 10.670301988, 10.10611592),
    ([split(1.0, 1, 2, rate=1)], 3.69544, 3.69979, 4.1173518134, 4.0778917333),
    ([split(1.0, 1, 3, rate=1)], 3.30317, 3.30686, 3.7582223101, 3.6822301218),
    ([split(1.0, 1, 8, rate=1)], 2.38582, 2.38888, 2.9814699932, 2.7647565271),
    ([split(1.0, 300, 2)], 6.91525, 6.93760, 7.9503946999, 7.8221089572),
    ([split(1.0, 300, 3)], 5.43640, 5.45714, 6.1259512226, 6.0016875981),
    ([split(1.0, 300, 8)], 3.03801, 3.06345, 3.5746387579, 3.3585045065),
    ([split(3.0, 300, 3)], 1.12087, 1.13486, 1.2447267153, 1.2296856505),
    ([split(1.0, 300, 3, shared=0.5)], 7.51886, 8.43695, None, 8.4369452157),
]

# By quadrature: d, k, the noise, the order, the true divergence in each direction, and the paper's bound.
DIVERGENCES = [
    (2, 1, 1, 2, 0.6201145070, 0.5690426000, 0.6201145070),
    (2, 1, 1, 4, 1.3823242690, 1.1062969911, 1.4337808305),
    (2, 1, 2, 2, 0.1327922393, 0.1313534752, 0.1327922393),
    (2, 1, 2, 4, 0.2683758218, 0.2613276557, 0.2809298036),
    (3, 1, 1, 2, 0.4528324253, 0.4064102701, 0.4528324253),
    (3, 1, 1, 4, 1.0557656031, 0.7832377826, 1.1409324776),
    (3, 1, 2, 2, 0.0904576424, 0.0894392739, 0.0904576424),
    (3, 1, 2, 4, 0.1827665174, 0.1778412024, 0.1957644807),
    (4, 2, 1, 2, 1.1663842959, 1.1068195568, 1.1663842959),
    (4, 2, 1, 4, 2.5139080084, 2.1723577009, 2.6527063098),
    (4, 2, 2, 2, 0.2604165917, 0.2590106199, 0.2604165917),
    (4, 2, 2, 4, 0.5232939525, 0.5165526457, 0.5416619505),
]


@pytest.mark.parametrize(("events", "lower", "upper", "paper", "exact"), REFERENCE)
def test_epsilon_is_sound_and_tight_by_each_accountant(events, lower, upper, paper, exact):
    assert lower <= epsilon(events, 1e-5) <= min(1.002 * upper, 1.01 * lower)
    total = sum(renyi.divergences(event, exact=True) for event in events)
    assert renyi.to_epsilon(total, 1e-5) == pytest.approx(exact, rel=1e-9)
    assert paper is None or epsilon(events, 1e-5, "rdp") == pytest.approx(paper, rel=1e-9)


def test_plain_poisson_sampling_by_renyi():
    assert epsilon([split(1, 300, 1), *GAUSSIANS], 1e-5, "rdp") == pytest.approx(11.594073272631523, rel=1e-9)
    assert epsilon([split(0.8, 1000, 1, 0.01)], 1e-5, "rdp") == pytest.approx(3.7252402212476143, rel=1e-9)


@pytest.mark.parametrize(("total", "chosen", "noise", "order", "forward", "reverse", "paper"), DIVERGENCES)
def test_renyi_divergences_bound_both_directions(total, chosen, noise, order, forward, reverse, paper):
    assert renyi.paper_bound(total, chosen, noise**-2)[order - 2] == pytest.approx(paper, abs=1e-9)
    assert paper + 1e-9 >= max(forward, reverse)
    if chosen == 1:
        assert renyi.exact_divergences(total, noise**-2)[order - 2] == pytest.approx(forward, abs=1e-8)


def two_releases(mu, rate):
    """The likelihood ratio of one of two releases on a grid, and each point's chance without the record."""
    points = np.linspace(-14, 14, 1401)
    single, chances = np.exp(mu * points - mu**2 / 2), norm.pdf(points) * (points[1] - points[0])
    return 1 - rate + rate * np.add.outer(single, single) / 2, np.outer(chances, chances)


@settings(max_examples=12)
@given(mu=st.floats(0.2, 2), rate=st.sampled_from([0.05, 0.5, 1]), loss=st.floats(-1, 2))
def test_both_directions_are_bounded_closely_at_every_epsilon(mu, rate, loss):
    ratio, chances = two_releases(mu, rate)
    ours, factor = allocation.one_of(2, mu).subsampled(rate), math.exp(loss)
    for curve in (lambda x: (x - factor).clip(0), lambda x: (1 - factor * x).clip(0)):
        true, bound = (
            (curve(ratio) * chances).sum(),
            (curve(ours.values) * ours.chances).sum() + ours.infinite,
        )
        assert true * (1 - 1e-3) - 1e-12 <= bound <= true * 1.02 + 1e-4
    for order in (2, 4):
        exact = renyi.divergences(split(1 / mu, 1, 2, rate), exact=True)[order - 2]
        assert math.log((ratio ** (1 - order) * chances).sum()) / (order - 1) <= exact


def test_the_renyi_figure_for_balanced_sampling_holds_for_epochs_where_the_papers_does_not():
    event = balanced(1.2, 400, 200)
    paper, exact = (renyi.to_epsilon(renyi.divergences(event, one), 1e-5) for one in (False, True))
    assert paper < exact == epsilon([event], 1e-5, "rdp")


@pytest.mark.parametrize(
    ("event", "accountant", "target", "noise"),
    [
        (lambda noise: split(noise, 300, 1), "pld", 10, 1.0205),
        (lambda noise: split(noise, 300, 1), "rdp", 1, 6.125),
        (lambda noise: balanced(noise, 300, 25), "pld", 10, 0.9593),
        (lambda noise: balanced(noise, 300, 25), "pld", 1, 5.4283),
        (lambda noise: balanced(noise, 300, 25), "rdp", 10, 1.0381),
        (lambda noise: split(noise, 300, 3), "pld", 1, 3.3107),
        (lambda noise: split(noise, 300, 8), "rdp", 10, 0.6616),
    ],
)
def test_calibration(event, accountant, target, noise):
    assert calibrate(event, (), target, 1e-5, accountant) == pytest.approx(noise, rel=3e-3)


def planned(rate=0.1, rounds=1, **privacy):
    return make_plan(PrivacySettings(epsilon=2, **privacy), (("a", 0.3),), Training("sgd", rate, 30), rounds)


def test_sampling_is_balanced_by_default_where_whole_epochs_fit():
    assert planned().events[-1] == balanced(planned().training.noise_multiplier, 30, 3)
    assert planned().training.noise_multiplier < planned(sampling="poisson").training.noise_multiplier
    assert (planned(rounds=4).events[-1].steps, planned(rounds=4).events[-1].participations) == (120, 12)
    assert [planned(rate).training.epochs for rate in (0.01, 0.05, 0.11)] == [None, None, 3]
    with pytest.raises(FedgenError, match="needs a whole pass"):
        planned(0.01, sampling="balanced")


def test_splitting_gets_credit_with_poisson_sampling_alone():
    poisson, dropout = planned(sampling="poisson"), planned(dropout=True)
    assert dropout.events == planned(submodels=2).events
    assert (dropout.events[-1].submodels, dropout.events[-1].shared) == (2, 0.25)
    assert dropout.training.noise_multiplier < poisson.training.noise_multiplier
    assert planned(sampling="balanced", submodels=4).events == planned().events


def test_a_plan_by_renyi_meets_its_epsilon_with_more_noise():
    plan = planned(accountant="rdp")
    assert epsilon(plan.events, 1e-5) < 1.98 < plan.epsilon <= 2
    assert 1.98 < make_plan(PrivacySettings(epsilon=2, accountant="rdp"), (("a", 1.0),)).epsilon <= 2
