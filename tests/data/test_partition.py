import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fedgen.config.partition import PartitionSettings
from fedgen.data.partition import partition

SCHEMES = ["by_client", "by_class", "even"]
LABELS = np.repeat(np.arange(10), 600)
any_labels = st.lists(st.integers(0, 11), max_size=300).map(lambda labels: np.array(labels, np.int64))
any_seed = st.integers(0, 2**32 - 1)


def table(labels, seed=0, **settings):
    """Counts by client and class."""
    n_classes = labels.max() + 1
    parts = partition(labels, n_classes, PartitionSettings(**settings), seed)
    return np.array([np.bincount(labels[part], minlength=n_classes) for part in parts])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheme", SCHEMES)
@given(any_labels, st.integers(1, 2000), st.floats(-6, 6), any_seed)
@example(LABELS, 10_000, -6, 0)
@example(LABELS, 1, -6, 0)
@example(LABELS, 1000, 6, 0)
def test_every_record_goes_to_exactly_one_client(scheme, labels, clients, exponent, seed):
    parts = partition(labels, 12, PartitionSettings(clients=clients, alpha=10**exponent, scheme=scheme), seed)
    assert len(parts) == clients
    assert {part.dtype for part in parts} == {np.dtype(np.int64)}
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(len(labels)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_seed_decides_the_partition(scheme):
    def parts(seed):
        return [part.tolist() for part in partition(LABELS, 10, PartitionSettings(scheme=scheme), seed)]

    assert parts(1) == parts(1)
    assert parts(1) != parts(2)


@given(any_labels, st.integers(1, 50), any_seed)
def test_even_clients_differ_by_at_most_one_record(labels, clients, seed):
    sizes = [
        len(part) for part in partition(labels, 12, PartitionSettings(clients=clients, scheme="even"), seed)
    ]
    assert max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("scheme", ["by_client", "by_class"])
@given(seed=any_seed)
def test_a_huge_alpha_divides_every_class_equally(scheme, seed):
    assert np.abs(table(LABELS, seed, alpha=1e6, scheme=scheme) - 60).max() <= 1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_client_gets_a_random_draw_and_not_a_run_of_records(scheme):
    first, _ = partition(np.zeros(1000, int), 1, PartitionSettings(clients=2, alpha=1e6, scheme=scheme), 0)
    assert 200 < (first < 500).sum() < 300
    assert 200 < (first % 2).sum() < 300


@pytest.mark.parametrize("scheme", ["by_client", "by_class"])
@pytest.mark.parametrize("alpha", [0.05, 1])
def test_skew_matches_a_direct_dirichlet_draw(scheme, alpha):
    rng = np.random.default_rng(0)
    if scheme == "by_client":
        shares = rng.dirichlet([alpha] * 10, (5000, 5))
        shares /= shares.sum(axis=1, keepdims=True)
    else:
        shares = rng.dirichlet([alpha] * 5, (5000, 10)).transpose(0, 2, 1)
    ours = np.array([table(LABELS[::3], seed, clients=5, alpha=alpha, scheme=scheme) for seed in range(200)])
    assert np.var(ours / 200) == pytest.approx(np.var(shares), rel=0.05)
    assert np.std(ours.sum(axis=2) / 200) == pytest.approx(np.std(shares.sum(axis=2)), rel=0.1)


def test_at_tiny_alpha_only_by_class_leaves_clients_empty():
    def empty(scheme):
        return np.mean(
            [table(LABELS, seed, alpha=1e-6, scheme=scheme).sum(axis=1) == 0 for seed in range(60)]
        )

    assert empty("by_client") == 0
    assert empty("by_class") == pytest.approx(0.9**10, abs=0.05)


def test_classes_that_no_client_favours_go_whole_to_any_client():
    counts = table(np.repeat(np.arange(300), 10), clients=3, alpha=1e-6)
    assert (counts.max(axis=0) == 10).mean() > 0.98
    assert counts.sum(axis=1).min() > 700


def test_rounding_favours_no_client():
    counts = table(np.arange(1000), clients=10, alpha=1e6)
    assert counts.sum(axis=1).min() > 60


def test_a_label_beyond_the_class_count_is_a_bug():
    with pytest.raises(ValueError, match="between 0 and 8"):
        partition(LABELS, 9, PartitionSettings(), 0)
