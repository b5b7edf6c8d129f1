"""Sites that differ in their style and in their cases."""

import math
from functools import partial

import pytest
import torch

from fedgen.classifier.discriminant import set_discriminant
from fedgen.diffusion.prior.estimate import Estimate
from fedgen.diffusion.prior.measuring import Measurement
from fedgen.diffusion.prior.released import SiteMoments
from fedgen.privacy.checkpoint import unprefixed
from tests.diffusion.test_tied_prior import CODEC, MEANS, SIZE, SPREADS
from tests.helpers import private

STYLES = 1.5 * torch.randn(3, SIZE, generator=torch.Generator().manual_seed(5))
SKEWED = torch.tensor([[400, 40, 40], [40, 400, 40], [40, 40, 400]])


def styled(counts, styles=STYLES, seed=0):
    """Rows, labels and sites, for so many records at each site (sites×classes)."""
    cells = torch.arange(counts.numel()).repeat_interleave(counts.flatten())
    sites, labels = cells // 3, cells % 3
    noise = torch.randn(len(cells), SIZE, generator=torch.Generator().manual_seed(seed))
    return MEANS[labels] + styles[sites] + SPREADS * noise, labels, sites


def estimate(rows, labels, sites, mu_squared, components=0, even=False):
    moments = []
    for site in range(int(sites.max()) + 1):
        own = sites == site
        sizes = labels[own].bincount(minlength=3).float()
        held = {label: size for label, size in enumerate(sizes.tolist()) if size}
        measurement = Measurement(CODEC, sizes, held, int(own.sum()), components, torch.manual_seed(0))
        tensors = measurement.tensors(private(rows[own], mu_squared, f"site {site}").labelled(labels[own]))
        moments.append(SiteMoments(partial(unprefixed, values=tensors), sizes))
    modelled = torch.stack([one.counts for one in moments]) > 0
    found = Estimate(CODEC, moments, modelled, tied=not components, even=even)
    return [found.mixture(len(moments), label) for label in range(3)]


DEALS = {
    "all at one": lambda labels, sites: 0 * sites,
    "by style": lambda labels, sites: sites,
    "by class": lambda labels, sites: labels,
    "in turn": lambda labels, sites: torch.arange(len(sites)) % 7,
    "one record apart, and an empty site": lambda labels, sites: 2 * (torch.arange(len(sites)) > 0),
}


@pytest.mark.parametrize("deal", DEALS)
@pytest.mark.parametrize(("separable", "components"), [(True, 0), (False, 0), (False, 1)])
def test_without_noise_a_class_has_its_records_moments_however_they_are_dealt(
    monkeypatch, deal, separable, components
):
    monkeypatch.setattr(CODEC, "separable", separable)
    rows, labels, sites = styled(SKEWED)
    means = torch.stack([rows[labels == label].mean(0) for label in range(3)])
    mixtures = estimate(rows, labels, DEALS[deal](labels, sites), math.inf, components)
    for label, mixture in enumerate(mixtures):
        offsets = (rows - means[labels])[labels == label if components else slice(None)]
        assert torch.allclose(mixture.mean, means[label], atol=1e-4)
        assert torch.allclose(mixture.covariance(), offsets.T @ offsets / len(offsets), atol=1e-3)


def accuracy(mixtures, counts, styles=STYLES):
    layer = torch.nn.Linear(SIZE, 3)
    means = torch.stack([one.mean for one in mixtures])
    set_discriminant(layer, means, mixtures[0].covariance() + 0.05 * torch.eye(SIZE), torch.ones(3))
    rows, labels, _ = styled(counts, styles, seed=1)
    return float((layer(rows).argmax(1) == labels).float().mean())


@pytest.mark.parametrize("mu_squared", [4.0, math.inf])
def test_a_class_is_recognised_at_the_sites_where_it_is_rare(mu_squared):
    rare = 300 * (SKEWED < 100)
    pooled, even = (
        accuracy(estimate(*styled(SKEWED), mu_squared, even=even), rare) for even in (False, True)
    )
    assert pooled > 0.7
    assert even > max(0.88, pooled)


@pytest.mark.parametrize("counts", [[[600, 600, 0], [0, 0, 600]], [[600, 0, 0], [0, 600, 0], [0, 0, 600]]])
def test_sites_that_only_have_other_classes_are_given_no_style(counts):
    mixtures = estimate(*styled(torch.tensor(counts), 0 * STYLES), 4.0, even=True)
    assert (torch.stack([one.mean for one in mixtures]) - MEANS).square().mean().sqrt() < 0.1


def test_a_rare_class_spends_nothing_on_the_scatter_and_so_has_less_noise():
    rows, labels, _ = styled(SKEWED[:1])
    sizes = SKEWED[0].float()
    measurement = Measurement(CODEC, sizes, dict(enumerate(sizes.tolist())), 480, 0, torch.manual_seed(0))
    tensors = measurement.tensors(private(rows, 4.0).labelled(labels))
    common, *rare = tensors["prior.all.noise"].tolist()
    assert max(rare) < 0.85 * common
    assert tensors["prior.joint.scatter_noise_and_count"][1] == 400


def test_several_samples_have_exactly_the_mean_and_on_average_the_spread():
    mixture = estimate(*styled(SKEWED), math.inf)[0]
    chance = torch.manual_seed(0)
    threes = torch.stack([mixture.sample(3, chance) for _ in range(1000)])
    assert torch.allclose(threes.mean(1), mixture.mean, atol=1e-4)
    assert threes[:, 0].var(0) == pytest.approx(mixture.covariance().diagonal(), rel=0.2)
