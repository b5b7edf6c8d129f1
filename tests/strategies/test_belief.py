"""One site edits its release, and the others' classes survive."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch

from fedgen.classifier.training import probabilities
from fedgen.codecs import codec_of
from fedgen.data.images import EncoderFeatures
from fedgen.errors import ReleaseError
from fedgen.progress import silent
from fedgen.runs.aggregate import AtServer, train_classifier
from fedgen.runs.checks import checked_release
from fedgen.strategies import belief, strategy_named
from fedgen.strategies.base import ServerWork, count_noise
from fedgen.strategies.feddiff.priors import Prior
from fedgen.strategies.weighting import claimed_counts, plan_of, remainder
from tests.helpers import BASELINES, NO_DENOISER, make_release, settings_for, stripes

CPU = torch.device("cpu")
COMMON = BASELINES | {"privacy.reproducible": True, "privacy.epsilon": 3, **NO_DENOISER}
JOBS = {
    "dct": {"prior.dimensions": 16},
    "encoder": {
        "codec.kind": "encoder",
        "codec.weights": "sha256:" + 64 * "0",
        "codec.resolution": 16,
        "codec.features": 72,
        "codec.pictures": 0,
        "privacy.epsilon": 1,
    },
    "statistics": {"strategy": "statistics"},
    "fedavg": {"strategy": "fedavg", "classifier.kind": "mlp"},
    "ensemble": {"strategy": "ensemble", "classifier.kind": "cnn"},
}
JOBS["tight"] = JOBS["encoder"] | {"privacy.epsilon": 100}
EVEN = ((200, 200, 200),) * 6
TEST = stripes((30, 30, 30), seed=99)


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    @cache
    def of(job, sites=EVEN):
        folder = tmp_path_factory.mktemp(job)
        settings = settings_for(TEST, COMMON | JOBS[job])
        releases = []
        for seed, counts in enumerate(sites):
            data = stripes(counts, seed=seed)
            if settings.codec.is_encoder:
                values = data.images.reshape(len(data), -1).astype(np.float16)
                data = replace(data, features=EncoderFeatures(values, settings.codec.encoding))
            releases.append(make_release(folder / str(seed), data, COMMON | JOBS[job], f"site{seed}"))
        return ServerWork(settings, releases, CPU, silent)

    return of


def lying(work, path, changes, **metadata):
    """The first site changes each tensor whose name ends in a key, and its release passes the checks."""
    first, *others = work.releases
    tensors = first.tensors("")
    for ending, change in changes.items():
        tensors |= {name: change(value) for name, value in tensors.items() if name.endswith(ending)}
    stated = first.metadata.model_copy(update=metadata)
    safetensors.torch.save_file(tensors, path / "edited", {"fedgen": stated.model_dump_json()})
    return replace(work, releases=[checked_release(path / "edited", stated.site, stated.job), *others])


def times(*factors):
    return lambda value: value * torch.tensor(factors)


def mixture(work, label, site=1):
    job = work.settings.job()
    return Prior(job, codec_of(job)).pooled(work)[1](site, label)


def confidence(work):
    """The probability that the classifier gives to each test image's class."""
    strategy = strategy_named(work.settings.strategy)
    synthesis = strategy.synthesise(work) if strategy.synthesise else None
    model, _ = train_classifier(work, synthesis, strategy.codec(work.settings.job()), AtServer())
    return probabilities(model, TEST.images, CPU, silent)[np.arange(len(TEST)), TEST.labels]


HUGE = {"scatter": times(1e4), "sums": times(1e4), "centre": times(1e4)}
NO_NOISE = {"noise": times(0), "noise_and_count": times(0, 1)}
HUGE_COUNT = {"counts": times(1e4), "sums": times(1e4), "noise_and_count": times(1e-4, 1e4)}


@pytest.mark.parametrize("job", ["dct", "encoder"])
@pytest.mark.parametrize("claims", [{}, NO_NOISE, HUGE_COUNT])
def test_huge_moments_leave_the_other_sites_classes_as_they_were(federation, tmp_path, job, claims):
    work = federation(job)
    without = replace(work, releases=work.releases[1:])
    expected = mixture(without, 1, site=0)
    found = mixture(lying(work, tmp_path, claims | HUGE), 1)
    assert (found.mean - expected.mean).norm() < 0.1 * expected.mean.norm()
    assert float(found.covariance().trace() / expected.covariance().trace()) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(("claims", "cap"), [(NO_NOISE, 1), (HUGE_COUNT, 5), (HUGE_COUNT, 1)])
def test_a_site_that_swaps_its_classes_weighs_at_most_the_cap(federation, tmp_path, claims, cap):
    """The cap is a multiple of the next site's weight. Sites of this size all have about the same."""
    work = federation("encoder", ((600, 600, 600),) * 6)
    sampling = work.settings.sampling.model_copy(update={"cap": cap})
    work = replace(work, settings=work.settings.model_copy(update={"sampling": sampling}))
    scale = claims.get("sums", times(1))
    swapped = lying(work, tmp_path, claims | {"sums": lambda sums: scale(sums.flip(0))})
    first, last = (mixture(work, label).mean for label in (0, 2))
    moved = (mixture(swapped, 0).mean - first).norm() / (last - first).norm()
    assert moved < cap / (cap + 5) + 0.1


@pytest.mark.parametrize("sites", [EVEN, ((1, 0, 0), (600, 0, 0), (0, 600, 0), (0, 0, 600))])
@pytest.mark.parametrize("count", [1e-6, 100.0])
def test_wild_means_within_a_claimed_noise_move_nothing(federation, tmp_path, sites, count):
    work = federation("encoder", sites)
    noise = 1e3 * count
    claims = {
        "counts": lambda counts: torch.full_like(counts, count),
        "modelled": lambda modelled: torch.full_like(modelled, count > 1),
        "magnitudes": lambda rows: rows if count > 1 else rows[:0],
        "all.noise": lambda noises: torch.full_like(noises, noise),
        "sums": lambda sums: 1.2 * noise * torch.randn(sums.shape, generator=torch.manual_seed(0)).sign(),
    }
    expected = mixture(replace(work, releases=work.releases[1:]), 1, site=0)
    found = mixture(lying(work, tmp_path, claims), 1)
    assert (found.mean - expected.mean).norm() < 0.1 * expected.mean.norm()
    assert float(found.covariance().trace() / expected.covariance().trace()) == pytest.approx(1, abs=0.3)


def test_noise_in_the_other_sites_counts_is_no_witness_against_a_class_s_only_holder(federation, tmp_path):
    work = federation("tight", ((200, 200, 0), (0, 0, 200), (200, 200, 0)))
    noise = count_noise(plan_of(work.releases[0]))
    first, last = (mixture(work, label).mean for label in (0, 2))
    means = []
    for count in (-noise, 2 * noise):
        unlucky = lying(work, tmp_path, {"counts": lambda counts, n=count: torch.tensor([*counts[:2], n])})
        means.append(mixture(unlucky, 2).mean)
    assert (means[0] - means[1]).norm() < 0.03 * (last - first).norm()


def test_a_site_that_states_a_huge_noise_on_its_counts_is_still_capped(federation, tmp_path):
    work = federation("encoder", ((600, 600, 600),) * 6)
    events = [one.model_copy(update={"mu_squared": 1e-12}) for one in work.releases[0].metadata.events[:1]]
    claims = {"counts": times(100), "sums": lambda sums: 100 * sums.flip(0)}
    swapped = lying(work, tmp_path, claims, epsilon=0.5, events=tuple(events))
    first, last = (mixture(work, label).mean for label in (0, 2))
    assert (mixture(swapped, 0).mean - first).norm() < 0.6 * (last - first).norm()


def test_one_far_row_among_several_sites_is_drawn_in_and_the_others_stay():
    rows = torch.randn(5, 100, generator=torch.manual_seed(0))
    rows[0] += 50
    bounded = belief.within_reach(rows)
    assert torch.allclose(bounded[1:], rows[1:], atol=1e-6)
    assert bounded[0].norm() < 3 * rows[1].norm()
    assert torch.equal(belief.within_reach(rows[:2]), rows[:2])


def test_a_much_larger_site_keeps_its_weight_where_the_others_agree(federation):
    work = federation("encoder", ((4000, 4000, 4000), (25, 25, 25), (25, 25, 25)))
    alone = replace(work, releases=work.releases[:1])
    first, last = (mixture(alone, label, site=0).mean for label in (0, 2))
    assert (mixture(work, 0).mean - first).norm() < 0.005 * (last - first).norm()


@pytest.mark.parametrize(
    ("changes", "error"),
    [({"sums": times(1e4)}, 0.4), ({"noise": times(1e4)}, 0.4), ({"counts": times(1, 1, -1e6)}, 1)],
)
def test_a_class_that_only_the_sites_together_have_survives(federation, tmp_path, changes, error):
    work = federation("dct", ((100, 100, 22),) * 8)
    expected, other = (mixture(work, 2, site=8).mean, mixture(work, 0).mean)
    found = mixture(lying(work, tmp_path, changes), 2, site=8).mean
    assert (found - expected).norm() < error * (other - expected).norm()


def test_a_site_that_claims_endless_noise_hides_no_class_of_the_others(federation, tmp_path):
    work = federation("dct", ((100, 100, 22),) * 8)
    events = tuple(one.model_copy(update={"mu_squared": 1e-9}) for one in work.releases[0].metadata.events)
    edited = lying(work, tmp_path, {}, epsilon=0.01, events=events)
    assert remainder(edited, claimed_counts(work.settings.job(), edited.releases))[2] > 100


@pytest.mark.parametrize(
    ("job", "changes"),
    [
        ("statistics", {"scatter": lambda scatter: 1e9 * scatter.sign()}),
        ("statistics", {"noise": times(1e5)}),
        ("fedavg", {"weight": times(-1e4)}),
        ("ensemble", {"weight": lambda weight: 1e9 * weight.sign()}),
    ],
)
def test_huge_values_with_an_honest_count_spoil_no_classifier(federation, tmp_path, job, changes):
    assert confidence(lying(federation(job, EVEN[:3]), tmp_path, changes)).mean() > 0.55


def test_one_sites_samples_do_not_dwarf_the_others(federation, tmp_path):
    work = lying(federation("dct", ((300, 0, 0), (0, 300, 0), (0, 0, 300))), tmp_path, HUGE)
    assert confidence(work)[TEST.labels > 0].min() > 0.5


def test_a_site_cannot_put_the_weight_of_all_classes_into_one():
    def claims(site):
        if site == 2:
            return {0: belief.Claim(0, torch.full((50,), 3.0), 5000, 0)}
        return {label: belief.Claim(label, torch.zeros(50), 100, 0) for label in range(10)}

    assert belief.ceilings(claims, 3, 5) == [{}, {}, {0: pytest.approx(500)}]


def test_one_of_two_sites_cannot_take_the_covariance_away(federation, tmp_path):
    work = federation("statistics", ((300, 300, 300),) * 2)
    lie = {
        "joint.scatter": torch.zeros_like,
        "joint.scatter_noise_and_count": lambda _: torch.tensor([0.0, 1]),
    }
    job = work.settings.job()
    prior = Prior(job, codec_of(job), tied=True)
    honest, edited = (prior.pooled(one)[1](0, 0).covariance() for one in (work, lying(work, tmp_path, lie)))
    assert edited.trace() > 0.5 * honest.trace()


def test_a_class_that_nobody_has_leaves_the_discriminant_whole(federation, tmp_path):
    unlucky = {"counts": lambda counts: torch.cat([counts[:2], torch.tensor([-9.0])])}
    work = lying(federation("statistics", ((300, 300, 0),)), tmp_path, unlucky)
    model, _ = train_classifier(work, None, codec_of(work.settings.job()), AtServer())
    held = TEST.where(TEST.labels < 2)
    assert (probabilities(model, held.images, CPU, silent).argmax(1) == held.labels).mean() > 0.95


@pytest.mark.parametrize("shape", [(), (20_000, 0)])
def test_a_release_that_claims_the_first_format_is_checked_before_it_is_converted(
    federation, tmp_path, shape
):
    stated = federation("statistics").releases[0].metadata.model_copy(update={"format": 1})
    safetensors.torch.save_file(
        {"counts": torch.zeros(shape)}, tmp_path / "old", {"fedgen": stated.model_dump_json()}
    )
    with pytest.raises(ReleaseError, match="'counts' does not fit"):
        checked_release(tmp_path / "old", stated.site, stated.job)


def test_an_earlier_release_without_pictures_is_taken(federation, tmp_path):
    release = federation("encoder").releases[0]
    tensors = release.tensors("") | {f"magnitudes.{label}": torch.zeros(0) for label in release.modelled}
    del tensors["modelled"]
    stated = release.metadata.model_copy(update={"format": 1})
    safetensors.torch.save_file(tensors, tmp_path / "old", {"fedgen": stated.model_dump_json()})
    assert checked_release(tmp_path / "old", stated.site, stated.job).modelled == [0, 1, 2]
