"""A fixed number of classes for each client, the user's own function, and the real Flower Datasets."""

from pathlib import Path

import datasets
import numpy as np
import pytest
from flwr_datasets import partitioner as flower
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

import fedgen
from fedgen.api.simulation.preparing import prepare
from fedgen.config.loading import load_settings
from fedgen.config.partition import PartitionSettings
from fedgen.data.partition import partition
from tests.benchmarks.helpers import TINY
from tests.helpers import CLASSES, stripes, write_stripes

LABELS = np.arange(120) % 3


def dealt(own, people=None, **settings):
    return partition(LABELS, 3, PartitionSettings(scheme="_own", **settings), 0, people, own)


@given(st.integers(1, 12), st.integers(2, 9), st.integers(1, 9), st.integers(0, 99))
def test_each_client_has_so_many_classes_and_shares_each_evenly(clients, classes, each, seed):
    assume(each <= classes <= clients * each)
    labels = np.arange(24 * classes) % classes
    parts = partition(
        labels, classes, PartitionSettings(scheme="classes", classes=each, clients=clients), seed
    )
    counts = np.stack([np.bincount(labels[part], minlength=classes) for part in parts])
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    assert ((counts > 0).sum(1) == each).all()
    assert np.ptp((counts > 0).sum(0)) <= 1
    assert all(np.ptp(column[column > 0]) <= 1 for column in counts.T)


def test_classes_that_cannot_be_dealt_so_are_refused():
    with pytest.raises(fedgen.FedgenError, match="from 2 to 3, not 1"):
        partition(LABELS, 3, PartitionSettings(scheme="classes", classes=1, clients=2), 0)
    with pytest.raises(fedgen.FedgenError, match=r"needs partition\.scheme=classes"):
        load_settings({"partition.classes": 2})


def test_a_function_deals_by_its_seed_and_keeps_people_whole():
    def at_random(labels, clients, rng):
        return rng.integers(clients, size=len(labels))

    people = np.arange(120) // 4
    first, again = (dealt(at_random, people, clients=5) for _ in range(2))
    assert all(map(np.array_equal, first, again))
    assert sum(len(set(people[part])) for part in first) == 30


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda labels, clients, rng: labels + 1, "to client 3"),
        (lambda labels, clients, rng: labels - 1, "to client -1"),
        (lambda labels, clients, rng: labels / 2, "gave float64"),
        (lambda labels, clients, rng: np.split(labels, 3), r"shape \(3, 40\) for 120 records"),
        (lambda labels: labels, "failed.*TypeError"),
    ],
)
def test_a_faulty_function_is_refused(function, cause):
    with pytest.raises(fedgen.FedgenError, match=cause):
        dealt(function, clients=3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: flower.IidPartitioner(4),
        lambda: flower.DirichletPartitioner(4, "label", 1.0, min_partition_size=1),
        lambda: flower.PathologicalPartitioner(4, "label", 2),
        lambda: flower.ShardPartitioner(4, "label", num_shards_per_partition=1, shard_size=20),
        lambda: flower.NaturalIdPartitioner("label"),
    ],
)
def test_a_partitioner_gives_the_shares_that_it_gives_of_shuffled_rows(make):
    alone, own = make(), make()
    order = np.random.default_rng([0, 1]).permutation(120)
    alone.dataset = datasets.Dataset.from_dict({"label": LABELS[order], "at": order})
    wanted = [sorted(alone.load_partition(at)["at"]) for at in range(alone.num_partitions)]
    for _ in range(2):
        assert [part.tolist() for part in dealt(own)] == wanted


def test_runs_of_rows_mix_the_classes():
    labels = np.sort(LABELS)
    shares = partition(labels, 3, PartitionSettings(scheme="_own"), 0, None, flower.IidPartitioner(3))
    assert all(np.bincount(labels[share], minlength=3).min() > 6 for share in shares)


def test_a_partitioner_that_does_not_fit_is_refused():
    class Twice(flower.IidPartitioner):
        def load_partition(self, partition_id):
            return super().load_partition(0)

    for own, settings, cause in (
        (Twice(2), {}, "more than once"),
        (flower.IidPartitioner(2), {"clients": 3}, "makes 2 partitions"),
        (flower.NaturalIdPartitioner("writer"), {}, 'partition_by="label"'),
    ):
        with pytest.raises(fedgen.FedgenError, match=cause):
            dealt(own, **settings)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return TINY | {"data.source": str(write_stripes(tmp_path / "data.npz")), "partition.clients": 3}


def test_both_can_be_named_in_the_working_folder(config):
    Path("splits.py").write_text(
        "from flwr_datasets.partitioner import ShardPartitioner\n"
        "SHARDS = ShardPartitioner(3, 'label', num_shards_per_partition=1, shard_size=100)\n"
        "def byLabel(labels, clients, rng): return labels % clients\n"
    )
    counts = prepare(config | {"partition.scheme": "splits:byLabel"}).counts()
    assert np.array_equal(list(counts.values()), 200 * np.eye(3))
    prepare(config | {"partition.scheme": "splits:SHARDS"}, (notices := []).append)
    assert "300 of the 600 images to no client" in str(notices)


def test_another_function_is_another_run(config):
    first, again, other = (
        fedgen.run(config, partition=lambda labels, clients, rng, by=by: (labels + by) % clients).folder
        for by in (0, 0, 1)
    )
    assert first == again != other


def test_flowers_partitions_of_images_are_sites(config):
    images, own = (
        stripes(),
        flower.PathologicalPartitioner(3, "label", 2, class_assignment_mode="deterministic"),
    )
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(CLASSES)))
    columns = {"image": [Image.fromarray(one[..., 0]) for one in images.images], "label": images.labels}
    own.dataset = datasets.Dataset.from_dict(columns, features)
    config = TINY | {"sampling.count": 600, "classifier.epochs": 3, "report.site_scores": False}
    result = fedgen.run(config, data={f"site-{at}": own.load_partition(at) for at in range(3)})
    assert [len(client.unmodelled) for client in result.clients] == [1, 1, 1]
    assert fedgen.load(result).classes == CLASSES
    assert fedgen.evaluate(result, own.dataset).accuracy > 0.8
