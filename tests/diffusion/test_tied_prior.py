"""The prior on separable latents, where all classes have one covariance."""

import math
from functools import partial

import pytest
import torch

from fedgen.codecs.base import VectorCodec
from fedgen.diffusion.prior.estimate import Estimate
from fedgen.diffusion.prior.measuring import Measurement
from fedgen.diffusion.prior.released import SiteMoments, expected_counts
from fedgen.privacy import mechanism
from fedgen.privacy.checkpoint import unprefixed
from tests.helpers import private

SIZE = 32
MEANS = 3 + 0.5 * torch.randn(3, SIZE, generator=torch.Generator().manual_seed(99))
SPREADS = torch.cat([torch.tensor([4.0, 3.0]), torch.ones(SIZE - 2)])


class Separable(VectorCodec):
    separable = True
    longest = 20.0
    groups = torch.zeros(SIZE, dtype=torch.long)
    spread = torch.ones(SIZE)


CODEC = Separable((8, 8), 1, (SIZE,), "test")


def rows_of(counts, seed=0):
    labels = torch.arange(3).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), SIZE, generator=torch.Generator().manual_seed(seed))
    return MEANS[labels] + SPREADS * noise, labels


def measured(rows, labels, counts, mu_squared, stream="site", components=0):
    held = {label: count for label, count in enumerate(counts) if count > 10}
    sizes = torch.tensor(counts).float()
    measurement = Measurement(CODEC, sizes, held, sum(held.values()), components, torch.manual_seed(0))
    return measurement.tensors(private(rows, mu_squared, stream).labelled(labels))


def pooled(sites, mu_squared):
    """`sites` has each one's true counts."""
    moments = []
    for seed, counts in enumerate(sites):
        tensors = measured(*rows_of(counts, seed), counts, mu_squared, f"site {seed}")
        moments.append(SiteMoments(partial(unprefixed, values=tensors), torch.tensor(counts)))
    return Estimate(CODEC, moments, torch.tensor(sites) > 10, tied=True, even=False)


def error(prior):
    means = torch.stack([prior.mixture(0, label).mean for label in range(3)])
    return float((means - MEANS).square().mean().sqrt())


@pytest.mark.parametrize("sites", [[(600, 600, 600)] * 3, [(1800, 0, 0), (0, 1800, 0), (0, 0, 1800)]])
@pytest.mark.parametrize("mu_squared", [1.0, math.inf])
def test_the_sites_together_find_the_means_and_the_covariance(sites, mu_squared):
    prior = pooled(sites, mu_squared)
    assert error(prior) < 0.07
    assert prior.mixture(0, 1).covariance().diagonal().sqrt() == pytest.approx(SPREADS, rel=0.2)


def test_more_sites_help_and_tiny_or_empty_ones_do_no_harm():
    one, many = (error(pooled([(150, 150, 150)] * sites, 0.1)) for sites in (1, 9))
    assert many < 0.7 * one
    assert error(pooled([(150, 150, 150)] * 9 + [(1, 0, 2), (0, 0, 0)] * 4, 0.1)) < 1.1 * many


def test_counts_that_differ_only_by_noise_are_evened_out_and_others_kept():
    counts = torch.tensor([[10.0, 30, -5, 25], [900, -10, 5, 0]])
    expected = expected_counts(counts, 20)
    assert expected[0].tolist() == [15] * 4
    assert expected[1].tolist() == pytest.approx([900, 0, 5, 0], abs=2)


@pytest.mark.parametrize(("size", "components"), [(50, 0), (50, 2), (5000, 2)])
@pytest.mark.parametrize("label", [0, 2])
@pytest.mark.parametrize("separable", [True, False])
def test_a_record_is_charged_the_allowance_and_moves_no_sum_past_its_sensitivity(
    monkeypatch, size, components, label, separable
):
    """With the noised values of one run replayed to its neighbour, which has one wild record more."""
    monkeypatch.setattr(CODEC, "separable", separable)
    rows, labels = rows_of((size, size, 0))
    counts = (size + 2.0, size - 3.0, 3.0)
    calls = []
    add_noise = mechanism.add_noise

    def record(total, sensitivity, multiplier, stream):
        calls.append((total, sensitivity, multiplier, add_noise(total, sensitivity, multiplier, stream)))
        return calls[-1][-1].clone()

    monkeypatch.setattr(mechanism, "add_noise", record)
    first = measured(rows, labels, counts, 2.0, components=components)
    for value in (1e6, torch.nan):
        replayed = iter(calls)
        spent = []

        def replay(total, sensitivity, multiplier, stream, replayed=replayed, spent=spent):
            before, *public, noised = next(replayed)
            assert [sensitivity, multiplier] == public
            spent.append(float((total - before).norm() / sensitivity / multiplier) ** 2)
            return noised.clone()

        monkeypatch.setattr(mechanism, "add_noise", replay)
        wild = torch.cat([rows, torch.full((1, SIZE), value)])
        second = measured(
            wild, torch.cat([labels, torch.tensor([label])]), counts, 2.0, components=components
        )
        assert (1.99 if value > 0 else 0) <= sum(spent) <= 2.0001
        assert all(torch.equal(second[name], first[name]) for name in first)
