"""The guarantee for all of one person's records."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import fedgen
from fedgen.config.limits import Limits
from fedgen.data.images import ImageSet
from fedgen.diffusion import moments
from fedgen.errors import PrivacyError
from fedgen.federation.policy import Refusal
from fedgen.federation.site import Site
from fedgen.federation.transport import Code
from fedgen.privacy import mechanism, sgd
from fedgen.privacy.budget import Budget
from fedgen.privacy.plan import Plan, Split, Training
from fedgen.privacy.randomness import SecretStream
from fedgen.release import open_release
from fedgen.strategies import strategy_named
from fedgen.strategies.base import SiteWork
from tests.deployment.federation import Federation, invoke
from tests.helpers import BASELINES, CLASSES, settings_for, stripes
from tests.privacy.replay import Replay

GROUP = {"privacy.unit": "group", "data.group": "patient"}
EXTREMES = [1e3, -1e6, 1e30, float("inf"), float("nan")]


def budget(people, training=None):
    return Budget(Plan((("a", 4.0),), training, (), 1.0, 1e-5), SecretStream.guessable(0, ""), people=people)


def in_threes(data):
    """People with three images each, nearly all of one class."""
    return replace(data, people=data.labels.argsort(kind="stable").argsort() // 3)


@given(
    value=st.sampled_from(EXTREMES),
    alike=st.booleans(),
    classes=st.integers(1, 5),
    reach=st.sampled_from([None, 0.3]),
    seed=st.integers(0, 99),
)
def test_a_person_with_a_thousand_extreme_records_moves_no_sum_beyond_its_bound(
    value, alike, classes, reach, seed
):
    generator = torch.Generator().manual_seed(seed)
    rows, people = torch.randn(1060, 6, generator=generator), torch.randint(20, (1060,), generator=generator)
    labels = torch.randint(classes, (1060,), generator=generator)
    rows[:1000], people[:1000] = value * (rows[0].clone() if alike else rows[:1000]), 77

    def released(first):
        """With the same noise each time, over classes and their clusters."""
        found = {"count": [], "sum": [], "moment": []}
        for one in budget(people[first:]).records("a", rows[first:]).split_by(labels[first:], classes, 1):
            for cluster in one.split(lambda part: (part[:, 0] > 0).long(), 2, 1):
                found["count"].append(torch.tensor([cluster.count(0.3)], dtype=torch.float64))
                found["sum"].append(cluster.sum(2, 0.3, reach))
                found["moment"].append(cluster.second_moment(2, 0.3, reach).flatten())
        return {name: torch.cat(parts) for name, parts in found.items()}

    with_them, without = released(0), released(1000)
    for name, bound in {"count": 1, "sum": reach or 2, "moment": reach or 4}.items():
        assert (with_them[name] - without[name]).norm() <= bound * (1 + 1e-9)
    assert (with_them["count"] - without["count"]).sum() == pytest.approx(1)


@settings(max_examples=15)
@given(value=st.sampled_from(EXTREMES), views=st.integers(1, 2), split=st.sampled_from([None, Split(2, 0.5)]))
def test_a_person_with_a_thousand_extreme_records_moves_a_step_by_the_clip_norm(value, views, split):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), torch.randn(1009, 4)
    people = torch.cat([torch.arange(9) // 2, torch.full((1000,), 77)])
    inputs[9:] *= value

    def gradient(count):
        def losses(batch):
            return model(inputs[batch].repeat_interleave(views, 0)).square().view(len(batch), -1).mean(1)

        charged = budget(people[:count], Training("", 1, 1, 1, split=split))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(mechanism, "add_noise", lambda total, *_: total)
            list(
                sgd.noised_gradients(
                    model, losses, count, charged, clip_norm=0.5, noised_count=1, views=views
                )
            )
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    moved = (gradient(1009) - gradient(9)).norm()
    assert moved <= 0.5 * (1 + 1e-4)
    assert abs(value) > 1e3 or not abs(value) < 1e9 or moved > 0.3


@pytest.mark.parametrize("size", [1, 3])
def test_one_more_person_moves_no_other_where_the_weights_make_the_most_of_a_rows_place(size, monkeypatch):
    """As crafted weights can by rounding, this loss takes its sign from the row and the pass's size."""
    monkeypatch.setattr(mechanism, "add_noise", lambda total, *_: total)
    model = nn.Linear(1, 1, bias=False)

    def losses(rows):
        return 1e3 * model(torch.ones(len(rows), 1))[:, 0] * (torch.arange(len(rows)) * 7.0 + len(rows)).sin()

    def gradient(people, untrusted):
        charged = budget(torch.arange(size * people) // size, Training("", 1, 1, 1))
        # Each person's draws are their own, whoever else is there.
        draws = SecretStream.guessable(0, "").uniform(99)
        monkeypatch.setattr(charged.stream, "uniform", lambda count: draws[:count])
        steps = sgd.noised_gradients(
            model, losses, size * people, charged, clip_norm=1, noised_count=40, untrusted=untrusted
        )
        list(steps)
        return 40 * float(model.weight.grad)

    fixed_size, packed = (np.diff([gradient(people, one) for people in range(30, 50)]) for one in (1, None))
    assert np.abs(fixed_size).max() <= 1.001 < np.abs(packed).max()


@pytest.mark.parametrize("records", [0, 6])
def test_an_infinite_count_fails_alike_with_and_without_records(records):
    model, charged = nn.Linear(1, 1), budget(torch.arange(records), Training("", 1, 1, 1))

    def losses(rows):
        return model(torch.ones(len(rows), 1))[:, 0]

    with pytest.raises(PrivacyError, match="finite"):
        list(
            sgd.noised_gradients(
                model, losses, records, charged, clip_norm=1, noised_count=np.inf, untrusted=1
            )
        )


def test_people_are_sampled_whole_and_their_gradients_averaged(monkeypatch):
    monkeypatch.setattr(mechanism, "add_noise", lambda total, *_: total)
    model, people = nn.Linear(6, 1, bias=False), torch.tensor([5, 9, 5, 2, 9, 5])
    charged = budget(people, Training("", 0.25, 4, 1, epochs=1))

    def losses(batch):
        return model(torch.eye(6)[batch])[:, 0]

    steps = sgd.noised_gradients(model, losses, 6, charged, clip_norm=9, noised_count=4)
    found = torch.cat([model.weight.grad.clone() for _ in steps])
    assert found.sum(0).tolist() == pytest.approx([1 / 3, 1 / 2, 1 / 3, 1, 1 / 2, 1 / 3])
    assert torch.equal(found[:, [0, 0, 1]], found[:, [2, 5, 4]])


def test_unlike_records_need_less_noise_than_their_bound_and_copies_do_not():
    people, rows = (
        torch.arange(3000) // 5,
        nn.functional.normalize(torch.randn(3000, 50, generator=torch.manual_seed(0))),
    )
    unlike, copies = (
        moments.sensitivity(budget(people).records("a", one), 600, 1, 2, 1)[0] for one in (rows, rows[people])
    )
    assert (unlike, copies) == (pytest.approx(1.2 / 5**0.5, rel=0.1), 1)


@pytest.mark.parametrize("strategy", ["feddiff", "statistics"])
def test_a_person_costs_no_more_than_the_plan_in_a_whole_job(strategy):
    """Repeat a job with one more person and the first run's noised values, and add up that person's μ²."""
    data = in_threes(stripes((3600, 150, 0)))
    job = settings_for(data, GROUP | {"strategy": strategy, "denoiser.kind": "none"}).job()
    plan = strategy_named(strategy).plan(job)

    def site(images):
        charged = Budget(plan, SecretStream.guessable(0, ""), people=torch.tensor(images.people))
        return strategy_named(strategy).site(SiteWork(job, images, charged, torch.device("cpu"), print))

    replay, chance = Replay(site, data), np.random.default_rng(0)
    for patterns, classes in ((1, 1), (4, 3), (1000, 2)):
        odd = 255 * chance.integers(2, size=(patterns, 9, 8, 1), dtype=np.uint8)[np.arange(1000) % patterns]
        labels, people = (
            np.append(data.labels, np.arange(1000) % classes),
            np.append(data.people, [-1] * 1000),
        )
        second, cost = replay.on(ImageSet(np.concatenate([data.images, odd]), labels, CLASSES, people=people))
        assert 0 < cost <= sum(amount for _, amount in plan.statistics) * (1 + 1e-4)
        assert all(torch.equal(replay.first[name], second[name]) for name in second)


def write_people(path, seed=0):
    train, test = in_threes(stripes((450, 450, 450), seed=seed)), stripes((30, 30, 30), seed=99)
    arrays = {"train_images": train.images, "train_labels": train.labels, "classes": CLASSES}
    names = np.char.add("SECRET-", train.people.astype(str))
    np.savez(path, **arrays, train_patient=names, test_images=test.images, test_labels=test.labels)
    return path


@pytest.mark.parametrize("strategy", ["feddiff", "fedavg"])
def test_a_run_counts_people_states_its_unit_and_holds_no_identifier(tmp_path, strategy):
    config = BASELINES | GROUP | {"data.source": write_people(tmp_path / "data.npz"), "strategy": strategy}
    config |= {"partition.scheme": "even", "partition.clients": 2, "privacy.epsilon": 30, "local.epochs": 2}
    result = fedgen.run(config, out=tmp_path / "run")
    releases = [open_release(path) for path in (result.folder / "releases").iterdir()]
    assert sum(release.tensor("counts").sum() for release in releases) == pytest.approx(450, abs=25)
    assert (result.unit, releases[0].metadata.job.privacy.unit) == ("group", "group")
    assert result.accuracy > 0.6
    assert "all images of one person" in (result.folder / "report.html").read_text()
    assert not any(b"SECRET" in path.read_bytes() for path in result.folder.rglob("*") if path.is_file())


def test_a_level_or_column_that_does_not_name_people_is_refused(tmp_path):
    names = [f"{label}/MRN-{label}{person}/0.png" for label in "ab" for person in range(3)]
    for name in names:
        (tmp_path / "scans" / name).parent.mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / "scans" / name)
    (tmp_path / "table.csv").write_text(
        "file,label\n" + "".join(f"scans/{name},{name[0]}\n" for name in names)
    )
    for source, group, message in (
        ("scans", 1, "6 classes and only 2 people"),
        ("table.csv", "file", "column of files"),
    ):
        with pytest.raises(fedgen.FedgenError, match=message):
            fedgen.run(GROUP | {"data.source": tmp_path / source, "data.group": group}, out=tmp_path / "run")


def test_a_deployed_site_names_its_people_and_its_ledger_states_the_unit(tmp_path):
    federation = Federation(tmp_path, ["a"], {"privacy.unit": "group"})
    write_people(tmp_path / "a.npz")
    with pytest.raises(fedgen.FedgenError, match="needs to know whose"):
        federation.client("a", "data.group=none", "--release-to", tmp_path / "sent")
    assert federation.ledger("a").charges() == ()
    federation.client("a", "--require-group", "--release-to", tmp_path / "sent")
    assert [charge.cost.unit for charge in federation.ledger("a").charges()] == ["group"]
    assert "for each person" in invoke("privacy", "show", federation.ledger("a").folder)


def test_a_site_refuses_a_unit_that_it_does_not_want():
    data = in_threes(stripes())
    with pytest.raises(Refusal) as refused:
        Site("a", data, limits=Limits(max_epsilon=10, require_group=True)).cost(
            settings_for(data, {"privacy.unit": "record"}).job()
        )
    assert refused.value.code == Code.UNIT
