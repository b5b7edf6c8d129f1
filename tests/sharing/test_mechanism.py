"""The shared sums, measured before and after their masks."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy
import torch
from pydantic import ValidationError

from fedgen.config.limits import Limits
from fedgen.config.privacy import PrivacySettings
from fedgen.config.roster import Roster
from fedgen.config.settings import Job
from fedgen.errors import PrivacyError
from fedgen.privacy import masking, mechanism
from fedgen.privacy.audit.attack import lower_bound
from fedgen.privacy.audit.canaries import CANARIES
from fedgen.privacy.audit.roster import through_shared_sums
from fedgen.privacy.budget import Budget
from fedgen.privacy.plan import make_plan
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.records import Records
from fedgen.privacy.sharing import Block, Contribution, Noise, Sender, unmasked
from fedgen.runs.totals import with_totals
from fedgen.strategies import strategy_named
from tests.helpers import stripes
from tests.sharing.helpers import answer, job_for, key_of, roster_of

ROSTER = roster_of("abcde", honest=3)
PLAN = make_plan(PrivacySettings(epsilon=1), {"shared": 1})
# Of the Gaussian mechanism at ε=1 and δ=1e-5, from Balle and Wang's formula.
SIGMA = 3.7306
NOISE = Noise.of(PLAN, ROSTER.honest)
WIDE = {"first": Block((30_000,), 0.2), "second": Block((100, 300), 0.8)}
SMALL = {
    "counts": Block((2,), 0.1),
    "sums": Block((2, 3), 0.2),
    "joint": Block((6,), 0.3),
    "classes": Block((2, 6), 0.4),
}


def contribution(name, layout=WIDE, own=PLAN, noise=NOISE, roster=ROSTER, purpose=("run",)):
    return Contribution(layout, noise, own, Sender(name, key_of(name), roster, purpose))


def upload(name, **changes):
    return contribution(name, **changes).masked(SecretStream.guessable(0, name))


@pytest.fixture
def without_masks(monkeypatch):
    monkeypatch.setattr(masking, "masked", lambda words, *_: words)


def test_each_site_adds_its_share_of_the_noise_before_it_masks(without_masks):
    noise = upload("a").double() * NOISE.grid
    assert float(noise.std()) == pytest.approx(SIGMA / math.sqrt(3), rel=0.01)
    assert scipy.stats.kstest(noise.numpy() * math.sqrt(3) / SIGMA, "norm").pvalue > 0.001
    assert NOISE.deviation >= SIGMA and NOISE.grid <= SIGMA / 3 / 4096


def test_the_total_has_the_noise_of_all_sites():
    total = unmasked(map(upload, ROSTER.sites), WIDE, NOISE)
    for name, block in WIDE.items():
        assert float(total[name].var()) * block.share == pytest.approx(SIGMA**2 * 5 / 3, rel=0.03)


@pytest.mark.parametrize("sites", ["a", "e", "abcd"])
def test_anything_short_of_all_uploads_looks_uniform(sites):
    words = np.sum([upload(name).numpy() for name in sites], axis=0)
    for place in words.view(np.uint8).reshape(-1, 8).T:
        assert scipy.stats.chisquare(np.bincount(place, minlength=256)).pvalue > 1e-4


@pytest.mark.parametrize(
    "change",
    [
        {"purpose": ("another run",)},
        {"roster": roster_of("abcde", honest=4)},
        {"roster": roster_of("abcdef", honest=3)},
        {"noise": replace(NOISE, deviation=NOISE.deviation * 1.001)},
        {"layout": {"second": WIDE["second"], "first": WIDE["first"]}},
    ],
)
def test_masks_do_not_cancel_if_one_site_was_told_something_else(change):
    total = unmasked([upload("a", **change), *map(upload, "bcde")], WIDE, NOISE)
    assert float(total["first"].abs().median()) > 1e10


def test_a_site_masks_only_with_the_key_that_the_roster_lists():
    with pytest.raises(PrivacyError, match="does not list this key"):
        masking.masked(np.zeros(3, np.int64), "a", key_of("z"), ROSTER, b"")


def test_a_stricter_site_adds_the_missing_variance_itself(without_masks):
    stricter = make_plan(PrivacySettings(epsilon=0.5), {"shared": 1})
    total = (upload("a", own=stricter) + upload("b") + upload("c")).double() * NOISE.grid
    assert float(total.std()) == pytest.approx(7.0318, rel=0.01)


def test_the_epsilon_that_remains_is_that_of_a_sites_own_noise():
    plan = make_plan(PrivacySettings(epsilon=10), {"shared": 1})
    assert Noise.of(plan, 2).assumption(plan, roster_of("ab", 2)).colluding_epsilon == pytest.approx(
        15.5, abs=0.1
    )
    assert Noise.of(plan, 1).assumption(plan, roster_of("ab", 1)).colluding_epsilon == pytest.approx(
        10, abs=1e-3
    )


def exact(rows, labels, people=None):
    """With one noise for every call, so that differences are those of the sums."""
    part = contribution("a", SMALL)
    records = Budget(PLAN, SecretStream(), people=people).records("shared", rows).labelled(labels)
    for block, power in (("counts", 0), ("sums", 1), ("joint", 2), ("classes", 2)):
        records.contribute(part, block, power, by_label=block != "joint")
    return part.masked(SecretStream.guessable(0, "")).double() * NOISE.grid


@pytest.mark.parametrize("row", [[1e9, -2e9, 3e9], [0, 0, 50], [math.nan, 1, 1], [math.inf, 0, 0]])
def test_a_record_or_a_person_moves_all_blocks_together_by_at_most_one(row, without_masks):
    rows, labels = torch.randn(20, 3, generator=torch.manual_seed(0)), torch.arange(20) % 2
    before = exact(rows, labels)
    more = (
        torch.cat([rows, torch.tensor([row]).float().repeat(6, 1)]),
        torch.cat([labels, torch.arange(6) // 5]),
    )
    record = float((exact(more[0][:21], more[1][:21]) - before).norm())
    person = float((exact(*more, people=torch.arange(26).clamp(max=20)) - before).norm())
    assert record == pytest.approx(1 if math.isfinite(row[0]) else math.sqrt(0.1), abs=0.002)
    assert 0.2 < person <= 1.002


def test_a_block_is_filled_once_and_masked_once_and_never_leaves_otherwise():
    part = contribution("a", SMALL)
    records = Budget(PLAN, SecretStream()).records("shared", torch.ones(2, 3))
    records.contribute(part, "joint", 2, by_label=False)
    with pytest.raises(PrivacyError, match="no room left"):
        records.contribute(part, "joint", 2, by_label=False)
    with pytest.raises(PrivacyError, match="never copied"):
        pickle.dumps(part)
    part.masked(SecretStream())
    with pytest.raises(PrivacyError, match="only once"):
        part.masked(SecretStream())
    with pytest.raises(PrivacyError, match="more than their budget"):
        contribution("a", SMALL | {"more": Block((1,), 0.01)})


@pytest.mark.parametrize("counts", [(0, 0, 0), (300, 6, 0), (900, 900, 40)])
def test_a_sites_noise_is_its_full_share_whatever_its_records(counts, tmp_path, monkeypatch):
    """Also for classes that it lacks, finds rare or gives a scatter of their own."""
    job, add_noise, noises = job_for(roster_of()), mechanism.add_noise, []

    def recorded(total, *more):
        noises.append((noised := add_noise(total, *more)) - total)
        return noised

    monkeypatch.setattr(mechanism, "add_noise", recorded)
    release = answer(tmp_path, "a", job, stripes(counts))
    [planned] = [event.mu_squared for event in release.metadata.events if event.name == "shared"]
    assert noises[-1].shape == release.shapes["shared"]
    for part in noises[-1].tensor_split(8):
        assert float(part.var()) == pytest.approx(1 / planned / 3, rel=0.06)


def test_nothing_else_in_a_release_follows_from_the_shared_sums(tmp_path, monkeypatch):
    changes = {
        "privacy.reproducible": True,
        "denoiser.kind": "auto",
        "denoiser.steps": 2,
        "privacy.epsilon": 100,
    }
    job = job_for(roster_of(), changes | {"denoiser.sample_rate": 0.5})
    first = answer(tmp_path, "a", job, stripes()).tensors("")
    monkeypatch.setattr(Contribution, "add", lambda *_: None)
    second = answer(tmp_path, "a", job, stripes()).tensors("")
    assert any(name.startswith("denoiser.") for name in first)
    assert [name for name in first if not torch.equal(first[name], second[name])] == ["shared"]


def test_no_class_spends_more_than_the_prior_and_the_shared_sums_have(tmp_path, monkeypatch):
    """Classes that stay out of a block spend its share locally, so each one's μ² is added up."""
    job, spent = job_for(roster_of()), np.zeros(3)
    release, contribute = Records._release, Records.contribute

    def pay(records, mu_squared):
        if records._labels is not None and records._rows.shape[1]:
            spent[records._labels.unique().numpy()] += mu_squared

    def released(records, total, sensitivity, share):
        pay(records, records.noise_multiplier(share) ** -2)
        return release(records, total, sensitivity, share)

    def contributed(records, to, block, *more, **named):
        pay(records, to.cost(block))
        contribute(records, to, block, *more, **named)

    monkeypatch.setattr(Records, "_release", released)
    monkeypatch.setattr(Records, "contribute", contributed)
    made = answer(tmp_path, "a", job, stripes((400, 200, 20)))
    assert made.tensor("prior.origin.scattered").tolist() == [0, 1, 0]
    planned = dict(strategy_named("feddiff").plan(job).statistics)
    assert spent == pytest.approx(planned["prior"] + planned["shared"], rel=1e-6)


def test_the_server_knows_the_noise_of_a_roster_with_a_stricter_site(tmp_path):
    job = job_for(roster := roster_of("abc"))
    limits = {"a": Limits(max_epsilon=10, epsilon=2, roster=roster.fingerprint)}
    releases = {
        name: answer(tmp_path, name, job, stripes((0, 0, 0)), limits=limits.get(name)) for name in "abc"
    }
    total = with_totals(releases)["a"].total
    assert float(total.sums["classes"].std()) == pytest.approx(total.noises["classes"], rel=0.02)
    assert (
        releases["a"].metadata.sharing.colluding_epsilon
        < 2.1
        < 10
        < releases["b"].metadata.sharing.colluding_epsilon
    )


def test_a_roster_counts_each_key_once_and_no_job_changes_whom_it_trusts():
    key = key_of("a").public
    for twin in (key, {"02": "03", "03": "02"}[key[:2]] + key[2:]):
        with pytest.raises(ValidationError, match="one key twice"):
            Roster(sites={"a": key, "b": twin}, honest=1)
    with pytest.raises(ValidationError, match="more sites than it has"):
        roster_of("ab", honest=3)
    for honest in (2, 4):
        job = job_for(roster_of()).model_dump()
        job["privacy"]["honest"] = honest
        with pytest.raises(ValidationError, match="cannot change how many"):
            Job.model_validate(job)


def test_the_fingerprint_covers_the_names_the_keys_and_the_trust_but_no_order():
    sites = ROSTER.sites
    others = [
        Roster(sites=sites, honest=4),
        Roster(sites=sites | {"a": key_of("z").public}, honest=3),
        Roster(sites={name.upper(): key for name, key in sites.items()}, honest=3),
    ]
    assert len({one.fingerprint for one in (ROSTER, *others)}) == 4
    assert Roster(sites=dict(reversed(sites.items())), honest=3).fingerprint == ROSTER.fingerprint


@pytest.mark.parametrize("fault", [None, "noise", "clipping"])
def test_the_audit_finds_a_fault_in_each_kind_of_block(fault, monkeypatch):
    if fault == "noise":
        monkeypatch.setattr(Noise, "variance_at", lambda noise, _: (noise.deviation / noise.honest) ** 2 / 16)
    elif fault:
        monkeypatch.setattr(mechanism, "clip", lambda rows, _: rows.clamp(max=9))
    stream = SecretStream.guessable(0, "")
    there = stream.uniform(CANARIES) < 0.5
    views = through_shared_sums(there.nonzero().flatten(), PLAN, 2, False, stream)
    refuted = [lower_bound(view, there, 1e-5, 0.01) > 1 for view in views]
    assert refuted == [fault == "noise", *[bool(fault)] * 3]


def test_the_sums_of_this_version_keep_their_layout_and_noise():
    """If these change, sites would pay for sums that do not add up, unless `Roster.version` rises too."""
    job, strategy = job_for(ROSTER), strategy_named("feddiff")
    layout = {name: (block.shape, round(block.share, 6)) for name, block in strategy.shared(job).items()}
    assert (ROSTER.version, Noise.of(strategy.plan(job), 3).deviation, layout) == (
        1,
        0.6296,
        {
            "counts": ((3,), 0.04),
            "sums": ((3, 333), 0.21),
            "joint": ((55278,), 0.25),
            "classes": ((3, 55278), 0.5),
        },
    )
