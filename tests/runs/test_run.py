import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest

import fedgen
from fedgen import files
from fedgen.api.simulation.preparing import prepare
from fedgen.data.readers.npz import write_npz
from fedgen.federation.collection import SITES_TASK
from fedgen.federation.site import Site
from fedgen.progress import Notice, Step
from tests.deployment.federation import wait_until
from tests.forks import Fork, forked
from tests.helpers import CLASSES, LIGHT, command, stripes, write_stripes


@pytest.fixture
def config(tmp_path):
    return LIGHT | {"data.source": write_stripes(tmp_path / "data.npz")}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("[!.]*.*")}


def test_a_run_learns_and_fills_its_folder(config, tmp_path):
    result = fedgen.run(config, out=tmp_path / "run")
    assert result.accuracy > 0.9
    assert set(contents(result.folder)) == {
        *("config.yaml", "run.json", "result.json", "synthetic.npz", "samples.png", "classifier.safetensors"),
        *(
            "classifier.onnx",
            "classifier.latents.safetensors",
            "classifier.html",
            "gallery.npz",
            "report.html",
        ),
        *(f"releases/client-{index}.safetensors" for index in range(3)),
    }
    stored = json.loads((result.folder / "result.json").read_text())
    assert (stored["format"], stored["private"], stored["unit"]) == (1, True, "record")
    assert stored["assumed_public"] == ["classes", "size", "channels"]
    for client in stored["clients"]:
        assert 9.9 < client["epsilon"] <= 10
        assert (
            client["upload_bytes"]
            == (result.folder / f"releases/{client['name']}.safetensors").stat().st_size
        )
    with np.load(result.folder / "synthetic.npz") as synthetic:
        assert synthetic["images"].shape == (result.samples, 9, 8, 1)
        assert (synthetic["images"].dtype, tuple(synthetic["classes"])) == (np.uint8, CLASSES)
    assert [path.name for path in files.state_folder().rglob("*.*")] == ["inputs.json"]


@pytest.mark.parametrize(
    ("change", "has_epsilon"), [({"privacy.epsilon": "inf"}, False), ({"privacy.reproducible": True}, True)]
)
def test_a_run_without_a_guarantee_says_so(config, tmp_path, change, has_epsilon):
    result = fedgen.run(config | change, out=tmp_path / "run")
    assert not result.private
    assert all((client.epsilon is not None) == has_epsilon for client in result.clients)


def test_the_test_set_decides_nothing_but_the_score(config, tmp_path):
    np.savez(tmp_path / "other.npz", images=np.zeros((3, 9, 8), np.uint8), labels=[0, 1, 2], classes=CLASSES)
    config |= {"privacy.reproducible": True}
    first = fedgen.run(config, out=tmp_path / "first")
    second = fedgen.run(config | {"data.test": tmp_path / "other.npz"}, out=tmp_path / "second")
    assert second.accuracy == pytest.approx(1 / 3)
    assert (
        contents(first.folder)["classifier.safetensors"] == contents(second.folder)["classifier.safetensors"]
    )


def test_empty_and_tiny_clients_take_part(config, tmp_path):
    config |= {"partition.clients": 20, "partition.scheme": "by_class", "partition.alpha": 0.03}
    sizes = [len(share) for share in prepare(config).shares.values()]
    assert 0 in sizes and any(0 < size < 5 for size in sizes)
    result = fedgen.run(config, out=tmp_path / "run")
    assert [client.status for client in result.clients] == ["ok"] * 20
    assert result.accuracy > 0.9


def test_a_used_folder_is_never_overwritten(config, tmp_path):
    out = tmp_path / "run"
    result = fedgen.run(config, out=out)
    before = contents(out)
    assert fedgen.run(config, out=out) == result
    assert fedgen.run(out / "config.yaml", out=out) == result
    with pytest.raises(fedgen.FedgenError, match=r"privacy\.epsilon=10\.0, not 5\.0"):
        fedgen.run(config | {"privacy.epsilon": 5}, out=out)
    write_stripes(config["data.source"], seed=1)
    with pytest.raises(fedgen.FedgenError, match="have changed since"):
        fedgen.run(config, out=out)
    assert contents(out) == before


@pytest.mark.parametrize("has_test_split", [True, False])
def test_the_servers_settings_may_change_and_no_site_is_asked_again(
    config, tmp_path, monkeypatch, has_test_split
):
    if not has_test_split:
        write_npz(config["data.source"], stripes())
    out = tmp_path / "run"
    fedgen.run(config, out=out)
    releases, first = contents(out / "releases"), (out / "classifier.safetensors").read_bytes()
    monkeypatch.setattr(Site, "_train", None)
    write_npz(test := tmp_path / "test.npz", stripes((5, 5, 5), seed=7))
    scored = fedgen.run(config := config | {"data.test": test}, out=out)
    assert np.sum(scored.metrics["confusion"]) == 15
    assert (out / "classifier.safetensors").read_bytes() == first
    assert fedgen.run(config | {"sampling.count": 300}, out=out).samples < scored.samples
    assert contents(out / "releases") == releases


def test_a_loose_delta_draws_a_warning(config):
    prepare(config | {"privacy.delta": 0.5}, (events := []).append)
    assert any("privacy.delta=0.5 allows one" in getattr(event, "text", "") for event in events)


def test_a_killed_sample_command_leaves_nothing_hidden(config, tmp_path):
    fedgen.run(config, out=tmp_path / "run")
    words = ("sample", tmp_path / "run", "--out", tmp_path / "out/pictures", "--count")
    with Fork(forked("fedgen", *words, 6000)) as process:
        wait_until(lambda: any(tmp_path.glob("out/*/*")))
        process.kill()
    assert [path.name for path in tmp_path.glob("out/*")] == ["pictures.fedgen.partial"]
    assert command(*words, 3).returncode == 0
    assert [path.name for path in tmp_path.glob("out/*")] == ["pictures"]


def test_a_folder_with_other_files_is_refused(config, tmp_path):
    with pytest.raises(fedgen.FedgenError, match="something other than a fedgen run"):
        fedgen.run(config, out=tmp_path)
    assert not (tmp_path / "config.yaml").exists()


def test_a_folder_in_use_is_refused(config, tmp_path):
    def intrude(event):
        if isinstance(event, Step) and event.task == "Sampling":
            fedgen.run(config, out=tmp_path / "run")

    with pytest.raises(fedgen.FedgenError, match="Another fedgen is using"):
        fedgen.run(config, out=tmp_path / "run", progress=intrude)


def test_the_run_goes_on_without_failed_and_unsound_clients(config, tmp_path, monkeypatch):
    real, attempts, events = Site.answer, [], []

    def answer(site, *job):
        attempts.append(site.name)
        if site.name == "client-0" or attempts.count(site.name) == 1:
            raise RuntimeError("patient-17.png")
        return real(site, *job)[: -1 if site.name == "client-1" else None]

    monkeypatch.setattr(Site, "answer", answer)
    config |= {"partition.scheme": "even"}
    result = fedgen.run(config, out=tmp_path / "run", progress=events.append)
    assert [client.status for client in result.clients] == ["failed", "rejected", "ok"]
    assert result.accuracy > 0.9
    assert Notice("Warning: client-0 failed; the run goes on without it.") in events
    assert "rejected/client-1.1.safetensors" in contents(result.folder)
    assert not any(b"patient-17" in content for content in contents(result.folder).values())


def test_a_full_disk_is_named_and_loses_nothing(config, tmp_path, monkeypatch):
    out, real = tmp_path / "run", os.fsync

    def fsync(descriptor):
        if (out / "releases/client-0.safetensors").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(fedgen.FedgenError, match="The disk is full"):
        fedgen.run(config, out=out)
    first = contents(out)["releases/client-0.safetensors"]
    monkeypatch.setattr(os, "fsync", real)
    assert fedgen.run(config, out=out).accuracy > 0.9
    assert contents(out)["releases/client-0.safetensors"] == first


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"cut")])
def test_a_site_that_has_answered_is_never_asked_again(config, tmp_path, damage):
    def interrupt(event):
        if event == Step(SITES_TASK, 1, 3):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedgen.run(config, out=tmp_path / "run", progress=interrupt)
    damage(tmp_path / "run/releases/client-0.safetensors")
    result = fedgen.run(config, out=tmp_path / "run")
    assert [client.status for client in result.clients] == ["rejected", "ok", "ok"]


def test_a_class_too_small_to_model_is_named_before_and_after(config, tmp_path):
    write_stripes(config["data.source"], counts=(600, 600, 5))
    events = []
    config |= {"privacy.epsilon": 1, "privacy.reproducible": True}
    assert fedgen.run(config, out=tmp_path / "run", progress=events.append).unlearned == ("bottom",)
    assert "no site has that many of 'bottom'" in events[0].text
    assert "cannot tell 1 of the classes" in (tmp_path / "run/report.html").read_text()
