from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fedgen
from fedgen.api.simulation.preparing import prepare
from fedgen.data.readers.npz import read_npz
from fedgen.progress import Notice
from fedgen.release import open_release
from fedgen.strategies import strategy_named
from fedgen.strategies.base import count_noise, present
from fedgen.strategies.weighting import claimed_counts, remainder
from tests.deployment.federation import invoke
from tests.helpers import BASELINES, NO_DENOISER, QUICK, settings_for, stripes, words, write_stripes

SHORT = BASELINES | {
    **NO_DENOISER,
    "partition.clients": 1,
    "privacy.reproducible": True,
    "fmf.drop": 0,
}


@pytest.mark.parametrize(
    ("counts", "balance", "drawn"),
    [
        ((500, 50, 50), None, (200, 200, 200)),
        ((500, 50, 50), False, (500, 50, 50)),
        ((150, 200, 250), None, (150, 200, 250)),
        ((150, 200, 250), True, (200, 200, 200)),
    ],
)
def test_the_server_balances_its_samples_where_the_noised_counts_are_uneven(tmp_path, counts, balance, drawn):
    config = SHORT | {
        "data.source": write_stripes(tmp_path / "data.npz", counts=counts),
        "classifier.epochs": 1,
    }
    printed = invoke(
        "run",
        *words(config | {"sampling.balance": "null" if balance is None else balance}),
        "--out",
        tmp_path / "run",
    )
    assert read_npz(tmp_path / "run/synthetic.npz").counts() == pytest.approx(drawn, abs=12)
    page = (tmp_path / "run/report.html").read_text()
    leads = page.index("<h2>Balanced accuracy") < page.index("<h2>Accuracy")
    assert leads == ("Balanced accuracy: " in printed) == (counts[0] == 500)


@pytest.mark.parametrize("strategy", ["statistics", "central"])
def test_strategies_without_samples_are_balanced_too(tmp_path, strategy):
    """The classes overlap, so that their sizes decide many images."""
    chance, labels = np.random.default_rng(0), (np.arange(2400) % 12 == 0).astype(np.int64)
    images = (
        100
        + 25 * labels[:, None, None]
        + chance.normal(0, 18, (2400, 1, 1))
        + chance.normal(0, 1, (2400, 8, 8))
    ).astype(np.uint8)
    config = SHORT | {
        "strategy": strategy,
        "classifier.kind": "linear",
        "privacy.epsilon": "inf",
        "local.epochs": 8,
        "local.learning_rate": 0.01,
    }
    plain, balanced = (
        fedgen.run(config | {"sampling.balance": one}, data=(images, labels), out=tmp_path / str(one))
        for one in (False, None)
    )
    assert balanced.uneven
    assert balanced.metrics["balanced_accuracy"] > plain.metrics["balanced_accuracy"] + 0.05


def test_a_dry_run_warns_of_classes_that_are_too_small_or_spread_too_thinly():
    labels = {"a": [0] * 99 + [1] * 24 + [2] * 5, **{name: [0] * 99 + [1] * 9 for name in "bcd"}}
    notices = []
    chance = np.random.default_rng(0)
    prepare(
        {"data.holdout": 0},
        notices.append,
        data={k: (chance.integers(0, 256, (len(v), 8, 8), np.uint8), np.array(v)) for k, v in labels.items()},
    )
    said = " ".join(event.text for event in notices if isinstance(event, Notice))
    assert "no site has that many of '2'" in said
    assert "most of '1' lies at sites with fewer" in said
    assert "'0'" not in said


def test_a_class_that_is_too_small_at_every_site_counts_where_the_sites_together_have_enough(tmp_path):
    sites = {f"clinic-{seed}": stripes((300, 300, 35), seed=seed) for seed in range(20)}
    test = stripes((50, 50, 50), seed=99)
    private = {"privacy.epsilon": 1, "privacy.reproducible": True}
    result = fedgen.run(
        QUICK | private | {**NO_DENOISER, "report.site_scores": False},
        data={name: (data.images, data.labels) for name, data in sites.items()},
        test=(test.images, test.labels),
        out=tmp_path / "run",
    )
    assert not any(2 in open_release(path).modelled for path in tmp_path.glob("run/releases/*"))
    assert not result.unlearned
    assert result.accuracy > 0.95


@pytest.mark.parametrize(
    ("first", "kept"),
    [
        (1.5, [False, False, False]),
        (2.5, [True, True, True]),
        (3.5, [True, True, False]),
        (40, [False, True, False]),
    ],
)
def test_beside_a_class_that_is_learned_a_fainter_one_is_kept(first, kept):
    """Counts are in units of their noise, at each of four sites. Their sum has twice that noise."""
    job = settings_for(stripes(), {"privacy.epsilon": 1}).job()
    plan = strategy_named("feddiff").plan(job)
    counts = count_noise(plan) * torch.tensor([first, 1.5, 1])
    release = SimpleNamespace(
        tensor=lambda _: counts,
        total=None,
        modelled=present(counts, plan),
        metadata=SimpleNamespace(job=job, epsilon=plan.epsilon),
    )
    work = SimpleNamespace(releases=[release] * 4)
    assert (remainder(work, claimed_counts(job, work.releases)) > 0).tolist() == kept
