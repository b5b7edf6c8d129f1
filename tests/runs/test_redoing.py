"""A finished run whose server's half is redone has a whole result at every moment."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from torch import nn

import fedgen
from fedgen import metrics
from fedgen.api.aggregate import aggregate_files
from fedgen.classifier.storage import onnx_facts, read_card
from fedgen.classifier.training import Trainer
from fedgen.progress import Step, silent
from fedgen.runs import draft
from fedgen.runs.folder import read_run
from fedgen.runs.status import status
from tests.helpers import NO_DENOISER, QUICK, SMALL_PRIOR, stripes

SERVER = {"sampling.count": 150, "classifier.epochs": 1}
OLD = QUICK | SMALL_PRIOR | SERVER | {**NO_DENOISER, "partition.scheme": "even"}
NEW = OLD | {"sampling.count": 90}
TRAIN = stripes((90, 90, 90))


def run(config, out, tested=5, **options):
    test = stripes((tested,) * 3, seed=7)
    data = TRAIN.images, TRAIN.labels
    return fedgen.run(config, out=out, data=data, test=(test.images, test.labels), **options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDGEN_STATE", str(folder / "state"))
        run(OLD, folder / "run")
    return folder


@pytest.fixture
def out(finished, tmp_path, monkeypatch):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("FEDGEN_STATE", str(tmp_path / "state"))
    return tmp_path / "run"


def present(path):
    """All that the run's readers take for its result."""
    found = read_run(path)
    paths = (found.result, found.report, found.classifier, *found.companions, found.synthetic, found.picture)
    return found.settings, found.state.sites, [one.exists() and hash(one.read_bytes()) for one in paths]


def names(path):
    return sorted(one.relative_to(path) for one in path.rglob("*") if one.name != ".lock")


@contextmanager
def interrupted(owner=Trainer, name="on_latents"):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupt)
        yield


def without_sampling(event):
    assert not (isinstance(event, Step) and event.task == "Sampling")


def as_if_killed(out, command):
    """A copy of the folder before each renaming or deletion, which is what kill -9 would leave then."""
    copies = []

    def copying_first(change):
        def call(*arguments, **options):
            copies.append(shutil.copytree(out, out.with_name(f"killed-{len(copies)}")))
            return change(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        command()
    return copies


def test_a_kill_at_any_moment_leaves_the_old_result_or_the_new(out):
    old, listed = present(out), names(out)
    copies = as_if_killed(out, lambda: run(NEW, out))
    new, left = present(out), [present(one) for one in copies]
    swap = left.index(new)
    assert left == [old] * swap + [new] * (len(left) - swap)
    assert (swap > 0, names(out)) == (True, listed)

    mixed = [one for one in copies if not (one / "result.json").exists()]
    assert len(fedgen.sample(mixed[len(mixed) // 2], 3)) == len(
        fedgen.predict(mixed[0], TRAIN.images[:3]).labels
    )
    carried_on = [(copies[swap - 1], OLD, old), (mixed[len(mixed) // 2], NEW, new), (copies[-2], NEW, new)]
    for copy, config, wanted in carried_on:
        run(config, copy, progress=without_sampling)
        assert (present(copy), names(copy)) == (wanted, listed)


def test_a_swap_never_leaves_an_onnx_graph_without_its_own_data(tmp_path):
    out, pair = tmp_path / "run", ("classifier.onnx", "classifier.onnx.data")
    for folder in (out, draft.place(out)):
        folder.mkdir()
        for name in pair:
            (folder / name).write_text(folder.name)
    for left in (*as_if_killed(out, lambda: draft.swap_in(out)), out):
        graph, data = (left / name for name in pair)
        assert not graph.exists() or graph.read_text() == data.read_text()
    assert (out / pair[0]).read_text() == draft.place(out).name


def test_an_interrupted_change_keeps_the_classifier_and_carries_on_with_its_samples(out):
    old = present(out)
    with interrupted():
        run(NEW, out)
    assert (present(out), status(out)["stage"]) == (old, "aggregating")
    samples = json.loads((out / "result.json").read_text())["samples"]
    assert run(NEW, out, progress=without_sampling).samples < samples
    assert status(out)["stage"] == "finished"


def test_other_test_images_are_scored_after_a_failure_with_the_same_classifier(out):
    old, classifier = present(out), (out / "classifier.safetensors").read_bytes()
    with interrupted(metrics, "score"):
        run(OLD, out, tested=2)
    assert present(out) == old
    assert run(OLD, out, tested=2, progress=without_sampling).metrics["images"] == 6
    assert (out / "classifier.safetensors").read_bytes() == classifier


def test_an_own_classifier_is_replaced_only_by_one_that_was_trained(out):
    first = nn.Sequential(nn.Flatten(), nn.Linear(72, 3))
    second = nn.Sequential(nn.Flatten(), nn.Linear(72, 4), nn.Linear(4, 3))
    run(OLD, out, classifier=first)
    old, classifier = present(out), (out / "classifier.safetensors").read_bytes()
    with interrupted(name="on_images"):
        run(OLD, out, classifier=second)
    assert present(out) == old
    run(OLD, out, classifier=first, progress=without_sampling)
    assert (out / "classifier.safetensors").read_bytes() == classifier
    assert len(fedgen.load(run(OLD, out, classifier=second), classifier=second)) == 3


def test_a_late_site_changes_nothing_until_its_result_is_finished(finished, tmp_path):
    out, releases = tmp_path / "run", sorted(finished.glob("run/releases/*"))

    def sites_of(count):
        return len(aggregate_files(releases[:count], SERVER, (), out, silent).clients)

    sites_of(2)
    old = present(out)
    with interrupted():
        sites_of(3)
    assert (present(out), len(fedgen.sample(out, 3))) == (old, 3)
    assert (sites_of(2), present(out)) == (2, old)
    assert sites_of(3) == 3
    assert present(out)[2][2] != old[2][2]


def test_a_kept_classifier_follows_a_coordinators_new_reading(finished, tmp_path):
    aggregate_files([finished / "run"], SERVER, (), tmp_path, silent)
    aggregate_files([finished / "run"], SERVER, ["data.window=40,400"], tmp_path, without_sampling)
    assert read_card(tmp_path / "classifier.safetensors").reading.window == (40, 400)
    assert json.loads(onnx_facts(tmp_path / "classifier.onnx")["reading"])["window"] == [40, 400]
