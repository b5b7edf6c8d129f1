"""With no option given, a site protects its people, and pays only for the job that its owner read."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

import fedgen
from fedgen import FedgenError
from fedgen.classifier.storage import onnx_facts
from fedgen.data.readers.npz import write_npz
from fedgen.federation.kits import read_server_kit
from fedgen.federation.transport import Code, Hub, Task
from fedgen.release import open_release
from tests.data.helpers import encoded, written
from tests.deployment.federation import Federation, invoke
from tests.helpers import CLASSES, NO_DENOISER, SMALL_PRIOR, stripes

JOB = SMALL_PRIOR | {**NO_DENOISER, "classifier.kind": "linear", "classifier.epochs": 1}
FOR_RECORDS = JOB | {"privacy.unit": "record"}


def hold(federation, name, patient=None, classes=CLASSES):
    data = stripes()
    people = {} if patient is None else {"patient_id": patient}
    np.savez(
        federation.root / f"{name}.npz", images=data.images, labels=data.labels, classes=classes, **people
    )


def release(federation, name, *more, cap=10):
    return federation.client(name, "--release-to", federation.root / f"{name}.release", *more, cap=cap)


def ask(federation, tmp_path, job_id, *more, **privacy):
    """What the site raises, and the codes that the server gets, when it sends the kit's job with changes."""
    kit = read_server_kit(federation.kits / "server")
    job = kit.settings.job().model_dump()
    with Hub(kit, tmp_path / "spool", max_upload=10**7) as hub:
        hub.tasks.post("a", Task(job_id, json.dumps(job | {"privacy": job["privacy"] | privacy}).encode()))
        with pytest.raises(FedgenError) as caught:
            federation.client("a", *more, cap=100)
        return str(caught.value), [answer.content for answer in hub.tasks.take(0.2)]


def test_only_a_sites_ledger_says_whether_it_found_people(tmp_path):
    federation = Federation(tmp_path, "abc", JOB)
    hold(federation, "a", np.arange(600) // 5)
    hold(federation, "b")
    hold(federation, "c", [f"P{at // 5}" if at % 2 else "" for at in range(600)])
    assert "600 images of 120 people" in release(federation, "a", "--check")
    assert "none are named" in release(federation, "b", "--check")
    for name in "abc":
        release(federation, name)
    assert [federation.ledger(name).charges()[0].cost.unit for name in "abc"] == ["group", "record", "auto"]
    releases = [open_release(tmp_path / f"{name}.release") for name in "abc"]
    [stated] = {one.metadata.model_copy(update={"site": "x"}).model_dump_json() for one in releases}
    assert json.loads(stated)["job"]["privacy"]["unit"] == "auto"
    assert [one.tensor("counts").sum().item() for one in releases] == pytest.approx([120, 600, 420], abs=35)
    assert "for each person" in invoke("privacy", "show", federation.ledger("a").folder)


def test_one_identifier_for_all_is_too_little_data(tmp_path):
    federation = Federation(tmp_path, "a", JOB)
    hold(federation, "a", ["anonymous"] * 600)
    with pytest.raises(FedgenError, match="600 training images of only 1 person"):
        release(federation, "a")
    assert "for each record" in release(federation, "a", "data.group=none")


def test_a_job_for_people_needs_every_images_person(tmp_path):
    federation = Federation(tmp_path, "a", JOB)
    hold(federation, "a", ["", *map(str, range(599))])
    with pytest.raises(FedgenError, match="--require-group needs to know whose each image is"):
        release(federation, "a", "--require-group")
    hold(federation, "a", np.arange(600) // 2)
    assert "for each person" in release(federation, "a", "--require-group")


def test_a_job_for_records_stops_at_people_unless_the_owner_says_that_they_are_none(tmp_path):
    federation = Federation(tmp_path, "a", FOR_RECORDS)
    hold(federation, "a", np.arange(600) // 5)
    for flags in ((), ("--check",)):
        with pytest.raises(FedgenError, match="this site's data names people"):
            release(federation, "a", *flags)
    assert federation.ledger("a").charges() == ()
    assert "Charged" in release(federation, "a", "data.group=none")
    # Having paid for these images, it connects, as it may have that release to send.
    said, codes = ask(federation, tmp_path, "another", epsilon=5)
    assert ("names people" in said, codes, len(federation.ledger("a").charges())) == (True, [], 1)


def test_a_job_that_is_weaker_than_the_kits_is_refused_whatever_the_ledger_allows(tmp_path):
    federation = Federation(tmp_path, "a", JOB)
    changes = {"epsilon": 11, "delta": 2e-5, "unit": "record", "reproducible": True}
    for key, value in changes.items():
        said, codes = ask(federation, tmp_path, key, "--allow-non-private", **{key: value})
        assert f"it has privacy.{key}=" in said and "where the kit has" in said
        assert codes == [Code.UNIT if key == "unit" else Code.BAD_JOB]
    assert "where the kit has" in ask(federation, tmp_path, "check", "--check", epsilon=11)[0]
    assert federation.ledger("a").charges() == ()
    with (
        federation.serving("privacy.epsilon=11") as outcome,
        pytest.raises(FedgenError, match="would refuse"),
    ):
        outcome.result(60)


def test_labels_that_are_spelt_otherwise_cost_nothing_and_can_be_renamed(tmp_path):
    federation = Federation(tmp_path, "a", JOB)
    hold(federation, "a", classes=("upper", "centre", "bottom"))
    for flags in (("--check",), ()):
        with pytest.raises(
            FedgenError, match=r"'top', 'middle', 'bottom'.*67%.*'upper', 'centre', 'bottom'.*data\.rename"
        ):
            release(federation, "a", *flags)
    assert federation.ledger("a").charges() == ()
    with pytest.raises(FedgenError, match="gives the label 'tpo'; give one of the job's classes"):
        release(federation, "a", "data.rename={upper: tpo, centre: middle}")
    release(federation, "a", "data.rename={upper: top, centre: null}")
    assert open_release(tmp_path / "a.release").tensor("counts").tolist() == pytest.approx(
        [200, 0, 200], abs=25
    )


def test_after_a_stop_for_its_labels_a_site_tries_no_other_list_without_consent(tmp_path):
    def with_kit(name, classes, *flags):
        (tmp_path / name).mkdir(exist_ok=True)
        federation = Federation(tmp_path / name, "a", JOB | {"data.classes": classes})
        write_npz(federation.root / "a.npz", replace(stripes(), classes=("x", "y", "z")))
        return release(federation, "a", "--state", tmp_path / "state", *flags)

    with pytest.raises(FedgenError, match="leave out 100%"):
        with_kit("first", "p,q")
    for name, classes in (("fitting", "x,y,z"), ("unfitting", "p,x")):
        with pytest.raises(FedgenError, match="give --accept-classes"):
            with_kit(name, classes)
    assert "Ready" in with_kit("agreed", "x,y,z", "--accept-classes", "--check")
    with pytest.raises(FedgenError, match="give --accept-classes"):
        with_kit("another", "x,y")
    assert "Charged" in with_kit("the same", "x,y,z")


def test_insisting_on_one_useless_release_does_not_pay_for_a_second(tmp_path):
    federation = Federation(tmp_path, "a", JOB)
    hold(federation, "a", classes=("x", "y", "z"))
    release(federation, "a", "--allow-weak-data")
    said, codes = ask(federation, tmp_path, "another", epsilon=5)
    assert ("leave out 100%" in said, codes, len(federation.ledger("a").charges())) == (True, [], 1)


def test_copies_count_once_in_a_release(tmp_path):
    federation, data = Federation(tmp_path, "a", JOB), stripes((40, 40, 40))
    names = (f"{CLASSES[data.labels[at % 120]]}/{at}.png" for at in range(600))
    written(
        tmp_path / "scans", {name: encoded(data.images[at % 120, ..., 0]) for at, name in enumerate(names)}
    )
    assert "480 exact copies" in release(federation, "a", "--data", tmp_path / "scans")
    assert open_release(tmp_path / "a.release").tensor("counts").sum() == pytest.approx(120, abs=35)


def test_a_fetched_classifier_reads_pixels_as_its_site_does_and_brings_its_onnx_data(tmp_path, monkeypatch):
    monkeypatch.setattr("fedgen.classifier.storage._LARGEST_ONNX", 0)
    monkeypatch.setattr("fedgen.classifier.storage._SMALLEST_EXTERNAL", 256)
    federation = Federation(tmp_path, "a", JOB | {"data.background": "white", "classifier.epochs": 10})
    for name, data in (("a", stripes()), ("deep", stripes((30, 30, 30), seed=7))):
        np.savez(tmp_path / f"{name}.npz", images=data.images.astype(np.uint16) * 16, labels=data.labels)
    with federation.serving() as outcome:
        federation.client("a", "data.range=0,4095", "--fetch", tmp_path / "first")
        outcome.result(60)
    with Hub(read_server_kit(federation.kits / "server"), tmp_path / "spool", max_upload=1) as hub:
        for path in (tmp_path / "run").glob("classifier.*"):
            hub.downloads.offer(path.name, path)
        invoke("client", federation.kit("a"), "--fetch", tmp_path / "later", "--timeout", 60)
    with Hub(read_server_kit(federation.kits / "server"), tmp_path / "spool", max_upload=1) as hub:
        for name in ("classifier.onnx", "classifier.safetensors"):
            hub.downloads.offer(name, tmp_path / "run" / name)
        assert "lacks" in invoke("client", federation.kit("a"), "--fetch", tmp_path / "half", "--timeout", 60)
    assert not [*tmp_path.glob("*half.onnx*")]
    model = fedgen.load(tmp_path / "run")
    images = torch.rand(2, 1, *stripes().images.shape[1:3])
    for name in ("first", "later"):
        assert fedgen.evaluate(tmp_path / name, tmp_path / "deep.npz").accuracy > 0.9
        assert json.loads(onnx_facts(tmp_path / f"{name}.onnx")["reading"])["background"] == "black"
        assert (tmp_path / f"{name}.onnx.data").stat().st_size > 256
        [logits] = onnxruntime.InferenceSession(tmp_path / f"{name}.onnx").run(
            None, {"images": images.numpy()}
        )
        np.testing.assert_allclose(logits, model(images).detach(), atol=1e-3, rtol=1e-3)
