"""The guarantee's ingredients, measured through the real mechanisms.

Each `check_` function runs twice: as it is, and with the noise or the clipping removed, when it must fail.
"""

import math

import numpy as np
import pytest
import torch

from fedgen.data.images import ImageSet
from fedgen.diffusion.networks import ConvNet, UNet
from fedgen.privacy import mechanism, sgd
from fedgen.privacy.budget import Budget
from fedgen.privacy.clipping import gradients
from fedgen.privacy.plan import Plan, Training
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.records import Allowance, Records
from fedgen.strategies import strategy_named
from fedgen.strategies.base import SiteWork
from tests.helpers import make_release, settings_for, stripes
from tests.privacy.looped import clipped_and_looped
from tests.privacy.replay import Replay

FEDDIFF = strategy_named("feddiff")


def stream():
    return SecretStream.guessable(0, "test")


def records(rows, mu_squared=4.0):
    return Records(rows, Allowance(mu_squared), stream())


def network(kind=ConvNet, widths=(8, 8)):
    torch.manual_seed(0)
    model = kind(1, 1, widths, 3)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    return model


def losses_on(model, inputs):
    def losses(batch):
        output = model(inputs[batch], torch.full((len(batch),), 0.5), batch % 3)
        return (output**2).sum((1, 2, 3))

    return losses


def training_ledger(rate, steps, noise):
    return Budget(Plan((), Training("sgd", rate, steps, noise), (), 1.0, 1e-5), stream())


def check_statistics_get_their_noise():
    nothing = torch.zeros(0, 100)
    parts = records(nothing).split_by(torch.zeros(0), 3000, 1.0)
    assert np.std([part.count(0.25) for part in parts]) == pytest.approx(1, rel=0.05)
    assert records(torch.zeros(5, 10_000)).sum(3.0, 0.25).std() == pytest.approx(3, rel=0.03)
    moment = records(nothing).second_moment(3.0, 0.25)
    assert moment[*torch.triu_indices(100, 100, 1)].std() == pytest.approx(9 / math.sqrt(2), rel=0.04)
    assert moment.diag().std() == pytest.approx(9, rel=0.2)


def check_every_parameter_block_gets_its_noise_in_empty_batches():
    model = network()
    steps = sgd.noised_gradients(
        model, None, 0, training_ledger(0.1, 2000, 1.5), clip_norm=2, noised_count=50
    )
    drawn = [[parameter.grad.clone() for parameter in model.parameters()] for _ in steps]
    assert len(drawn) == 2000
    for block in zip(*drawn, strict=True):
        assert torch.stack(block).std(0).mean() == pytest.approx(1.5 * 2 / (0.1 * 50), rel=0.05)


def check_full_batches_get_the_same_noise():
    model = network()
    losses = losses_on(model, torch.randn(6, 1, 6, 6))
    steps = sgd.noised_gradients(model, losses, 6, training_ledger(1, 300, 1.5), clip_norm=2, noised_count=4)
    for block in zip(
        *[[parameter.grad.clone() for parameter in model.parameters()] for _ in steps], strict=True
    ):
        assert torch.stack(block).std(0).mean() == pytest.approx(1.5 * 2 / 4, rel=0.12)


def check_two_runs_with_one_seed_differ(folder):
    first, second = (make_release(folder / name, stripes((300, 0, 0))) for name in "ab")
    for name in ("counts", "magnitudes", "prior.all.sums", "prior.0.scatter", "denoiser.last.weight"):
        assert not torch.equal(first.tensor(name), second.tensor(name))


def check_the_whole_release_is_noised(folder):
    """With the records' own draws repeated, only the mechanisms' noise can tell two runs apart."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SecretStream, "noise", lambda _, *shape: torch.randn(shape, dtype=torch.float64))
        changes = {"privacy.reproducible": True, "prior.dimensions": 8}
        first, second = (make_release(folder / name, stripes((300, 0, 0)), changes) for name in "ab")
    same = [name for name in first.shapes if torch.equal(first.tensor(name), second.tensor(name))]
    # The mask follows from the noised counts.
    assert set(same) <= {"modelled", "prior.0.weights"}


def check_one_huge_record_moves_a_statistic_by_its_bound():
    rows = torch.randn(50, 7)
    for value in (1e6, 1e30, math.inf, math.nan):
        more = torch.cat([rows, torch.full((1, 7), value)])
        assert (records(more).sum(2.0, 1) - records(rows).sum(2.0, 1)).norm() <= 2 + 1e-9
        assert (records(more).second_moment(2.0, 1) - records(rows).second_moment(2.0, 1)).norm() <= 4 + 1e-9


def check_one_huge_record_moves_a_gradient_by_its_bound():
    for model, scale in [(network(), 1), (network(), 1e4), (network(UNet), 1)]:
        for parameter in model.parameters():
            parameter.data *= scale
        for value in (1e3, 1e30, math.inf, math.nan):
            inputs = torch.cat([torch.randn(5, 1, 6, 6), torch.full((1, 1, 6, 6), value)])
            with gradients.clipped_sums(model, losses_on(model, inputs), 0.5) as batch_sum:
                pairs = zip(batch_sum(torch.arange(6)), batch_sum(torch.arange(5)), strict=True)
                assert torch.cat([(a - b).flatten() for a, b in pairs]).norm() <= 0.5 * (1 + 1e-4)


def check_a_record_costs_no_more_than_the_plan_in_a_whole_job():
    """Repeat a job with one more record and the first run's noised values, and add up that record's μ²."""
    data = stripes((4000, 150, 0))
    job = settings_for(data, {"denoiser.kind": "none", "privacy.epsilon": 5}).job()
    plan = FEDDIFF.plan(job)

    def site(images):
        return FEDDIFF.site(SiteWork(job, images, Budget(plan, stream()), torch.device("cpu"), lambda _: 0))

    replay = Replay(site, data)
    first = replay.first
    assert len(first["prior.0.weights"]) > 1
    odd = (np.indices(data.images.shape[1:]).sum(0) % 2 * 255).astype(np.uint8)
    # In front, it moves every other record to another place in its pass.
    for label, place in ((0, 0), (1, len(data)), (2, len(data))):
        images = ImageSet(
            np.insert(data.images, place, odd, axis=0), np.insert(data.labels, place, label), data.classes
        )
        second, cost = replay.on(images)
        assert 0 < cost <= sum(amount for _, amount in plan.statistics) * (1 + 1e-4)
        # All that is released is a function of the noised values alone.
        assert all(torch.equal(first[name], second[name]) for name in first)


NOISE = [
    check_statistics_get_their_noise,
    check_every_parameter_block_gets_its_noise_in_empty_batches,
    check_full_batches_get_the_same_noise,
    check_two_runs_with_one_seed_differ,
    check_the_whole_release_is_noised,
]
CLIPPING = [
    check_one_huge_record_moves_a_statistic_by_its_bound,
    check_one_huge_record_moves_a_gradient_by_its_bound,
    check_a_record_costs_no_more_than_the_plan_in_a_whole_job,
]


def call(check, folder):
    check(*[folder][: check.__code__.co_argcount])


@pytest.mark.parametrize("check", NOISE + CLIPPING)
def test_it_holds(check, tmp_path):
    call(check, tmp_path)


@pytest.mark.parametrize("check", NOISE)
def test_it_fails_without_noise(check, tmp_path, monkeypatch):
    monkeypatch.setattr(mechanism, "add_noise", lambda total, *_: total.double())
    with pytest.raises(AssertionError):
        call(check, tmp_path)


@pytest.mark.parametrize("check", NOISE[:3])
def test_it_fails_with_a_fifth_too_little_noise(check, tmp_path, monkeypatch):
    real = mechanism.add_noise
    monkeypatch.setattr(mechanism, "add_noise", lambda total, bound, *rest: real(total, 0.8 * bound, *rest))
    with pytest.raises(AssertionError):
        call(check, tmp_path)


@pytest.mark.parametrize("check", CLIPPING)
def test_it_fails_without_clipping(check, tmp_path, monkeypatch):
    real = mechanism.clip_factors
    monkeypatch.setattr(mechanism, "clip_factors", lambda norms, _: real(norms, math.inf))
    with pytest.raises(AssertionError):
        call(check, tmp_path)


def test_neighbouring_and_empty_sites_send_the_same_metadata(tmp_path):
    sets = [stripes((100, 100, 0)), stripes((100, 100, 1)), stripes((0, 0, 0))]
    releases = [make_release(tmp_path / str(index), data) for index, data in enumerate(sets)]
    assert releases[0].metadata == releases[1].metadata == releases[2].metadata
    assert (releases[2].tensor("counts") != 0).all()


def test_batches_are_poisson_at_the_rate_that_is_accounted():
    model, sizes, members = network(), [], torch.zeros(40)
    real = losses_on(model, torch.randn(40, 1, 4, 4))

    def losses(batch):
        sizes[-1] += len(batch)
        members[batch] += 1
        return real(batch)

    sizes.append(0)
    for _ in sgd.noised_gradients(
        model, losses, 40, training_ledger(0.2, 500, 1), clip_norm=1, noised_count=9
    ):
        sizes.append(0)
    assert np.mean(sizes[:-1]) == pytest.approx(40 * 0.2, rel=0.05)
    assert np.var(sizes[:-1]) == pytest.approx(40 * 0.2 * 0.8, rel=0.2)
    assert ((members - 100).abs() < 40).all()


@pytest.mark.parametrize("kind", [ConvNet, UNet])
def test_clipped_sums_equal_a_loop_over_records(kind):
    model = network(kind).double()
    found, expected = clipped_and_looped(model, losses_on(model, torch.randn(5, 1, 6, 6).double()), 5)
    assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("size", [0, 1, 65])
def test_no_batch_size_makes_the_smallest_unet_fail(size):
    model = network(UNet, (8, 8, 8))
    with gradients.clipped_sums(model, losses_on(model, torch.randn(size, 1, 4, 4)), 1) as batch_sum:
        assert torch.cat([block.flatten() for block in batch_sum(torch.arange(size))]).norm() <= size * 1.001
