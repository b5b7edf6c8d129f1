"""The prior on an encoder's features."""

import math

import pytest
import torch

from fedgen.diffusion.prior import shared
from fedgen.diffusion.prior.statistics import InMemory, SiteStatistics
from fedgen.privacy import mechanism
from tests.helpers import private

SIZE, LONGEST = 32, 20.0
MEANS = 3 + 0.5 * torch.randn(3, SIZE, generator=torch.Generator().manual_seed(99))
SPREADS = torch.cat([torch.tensor([4.0, 3.0]), torch.ones(SIZE - 2)])


def rows_of(counts, seed=0):
    labels = torch.arange(3).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), SIZE, generator=torch.Generator().manual_seed(seed))
    return torch.cat([MEANS[labels] + SPREADS * noise, labels[:, None]], 1)


def pooled(sites, mu_squared):
    """`sites` has each one's true counts."""
    counts = torch.tensor(sites).float()
    measured = [
        shared.measure(private(rows_of(one, seed), mu_squared, f"site {seed}"), counts[seed], LONGEST)
        for seed, one in enumerate(sites)
    ]
    statistics = [SiteStatistics(InMemory(tensors), SIZE) for tensors in measured]
    return shared.SharedPrior(statistics, counts)


def error(prior):
    return float((prior.means - MEANS).square().mean().sqrt())


@pytest.mark.parametrize("sites", [[(600, 600, 600)] * 3, [(1800, 0, 0), (0, 1800, 0), (0, 0, 1800)]])
@pytest.mark.parametrize("mu_squared", [1.0, math.inf])
def test_the_sites_together_find_the_means_and_the_covariance(sites, mu_squared):
    prior = pooled(sites, mu_squared)
    assert error(prior) < 0.07
    assert prior.mixture(1).covariance().diagonal().sqrt() == pytest.approx(SPREADS, rel=0.2)


def test_more_sites_help_and_tiny_or_empty_ones_do_no_harm():
    one, many = (error(pooled([(150, 150, 150)] * sites, 0.1)) for sites in (1, 9))
    assert many < 0.7 * one
    assert error(pooled([(150, 150, 150)] * 9 + [(1, 0, 2), (0, 0, 0)] * 4, 0.1)) < 1.1 * many


def test_counts_that_differ_only_by_noise_are_evened_out_and_others_kept():
    counts = torch.tensor([[10.0, 30, -5, 25], [900, -10, 5, 0]])
    expected = shared.expected_counts(counts, 20)
    assert expected[0].tolist() == [15] * 4
    assert expected[1].tolist() == pytest.approx([900, 0, 5, 0], abs=2)


def test_a_record_is_charged_the_allowance_and_moves_no_sum_past_its_sensitivity(monkeypatch):
    """With the noised values of one run replayed to its neighbour, which has one wild record more."""
    rows, counts, calls, add_noise = (
        rows_of((50, 50, 0)),
        torch.tensor([52.0, 47, 3]),
        [],
        mechanism.add_noise,
    )

    def record(total, sensitivity, multiplier, stream):
        calls.append((total, sensitivity, multiplier, add_noise(total, sensitivity, multiplier, stream)))
        return calls[-1][-1]

    monkeypatch.setattr(mechanism, "add_noise", record)
    first = shared.measure(private(rows, 2.0), counts, LONGEST)
    for value in (1e6, torch.nan):
        replayed, spent = iter(calls), []

        def replay(total, sensitivity, multiplier, stream, replayed=replayed, spent=spent):
            before, *public, noised = next(replayed)
            assert [sensitivity, multiplier] == public
            spent.append(float((total - before).norm() / sensitivity / multiplier) ** 2)
            return noised

        monkeypatch.setattr(mechanism, "add_noise", replay)
        wild = torch.cat([torch.full((SIZE,), value), torch.tensor([2.0])])
        second = shared.measure(private(torch.cat([rows, wild[None]]), 2.0), counts, LONGEST)
        assert (1.99 if value > 0 else 0) <= sum(spent) <= 2.0001
        assert all(torch.equal(second[name], first[name]) for name in first)
