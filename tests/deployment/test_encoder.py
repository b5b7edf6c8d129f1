"""A federation whose job names a pretrained encoder."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
import torch

from fedgen import FedgenError, files
from fedgen.data.readers.npz import read_npz
from fedgen.encoders.features import features
from fedgen.encoders.opening import open_encoder
from fedgen.federation.kits import read_server_kit, read_site_kit
from fedgen.federation.transport import Code, Hub, Task
from fedgen.progress import silent
from tests.deployment.federation import Federation, invoke
from tests.encoders.helpers import on_encoder, write_encoder


@pytest.fixture
def federation(tmp_path):
    federation = Federation(tmp_path, changes=on_encoder(write_encoder(tmp_path / "coordinators")))
    federation.copy = f"codec.model={shutil.copytree(tmp_path / 'coordinators', tmp_path / 'sites')}"
    yield federation
    federation.end_processes()


def test_three_client_processes_finish_the_job_and_can_use_its_classifier_alone(federation, tmp_path):
    assert "coordinators" not in (federation.kit("a") / "kit.json").read_text()
    with federation.serving() as outcome:
        clients = [
            federation.start(*federation.client_words(name, federation.copy, "--fetch", tmp_path / name))
            for name in "abc"
        ]
        assert [client.wait(300) for client in clients] == [0] * 3, [client.log() for client in clients]
        result = outcome.result(60)
    assert ([client.status for client in result.clients], result.accuracy > 0.9) == (["ok"] * 3, True)
    for folder in (tmp_path / "coordinators", tmp_path / "sites", tmp_path / "run", files.cache_folder()):
        shutil.rmtree(folder)
    scores = invoke("evaluate", tmp_path / "a", tmp_path / "test.npz", "--json").splitlines()[-1]
    assert json.loads(scores)["accuracy"] == result.accuracy
    assert kept_features(files.cache_folder(), tmp_path) == 0


def kept_features(*folders):
    count = 0
    for path in (path for folder in folders for path in folder.rglob("*.sqlite")):
        with closing(sqlite3.connect(path)) as database:
            count += database.execute("SELECT count(*) FROM features").fetchone()[0]
    return count


def test_a_site_keeps_features_only_until_its_release_is_stored(federation, tmp_path, monkeypatch):
    places = files.cache_folder(), federation.ledger("a").folder
    words = federation.copy, "--release-to", tmp_path / "release"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fedgen.federation.site.Site._train", lambda *_: 1 / 0)
        federation.client("a", *words)
    assert [kept_features(place) for place in places] == [0, 600]
    # As a plan on the same images leaves them, and as earlier releases did.
    job = read_site_kit(federation.kit("a")).job
    images = read_npz(tmp_path / "a.npz").images
    features(open_encoder(job.codec, str(tmp_path / "sites")), images, torch.device("cpu"), silent)
    assert kept_features(*places) == 1200
    for _ in range(2):
        assert "Encoding" not in federation.client("a", *words)
        assert kept_features(*places) == 0


def test_a_site_without_the_right_copy_stops_before_it_connects_or_pays(federation, tmp_path):
    other = f"codec.model={write_encoder(tmp_path / 'other', seed=1)}"
    for flags in ((), ("--check",), ("--release-to", tmp_path / "release")):
        for given, cause in [((), "as codec.model="), ((other,), "but the job's has")]:
            with pytest.raises(FedgenError, match=cause):
                federation.client("a", *given, *flags)
    said = federation.client("a", federation.copy, "--check", "--release-to", tmp_path / "release")
    assert f"has the hash {read_site_kit(federation.kit('a')).job.codec.weights}" in said
    assert (federation.ledger("a").charges(), "Encoding" in said) == ((), False)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "someone/model"}, "schema"),
        ({"weights": "someone/model"}, "schema"),
        ({"weights": "sha256:" + "0" * 64}, "not what the site loaded"),
        ({"weights": None}, "not what the site loaded"),
        ({"resolution": 1024}, "not what the site loaded"),
    ],
)
def test_a_job_cannot_make_a_site_use_or_fetch_another_encoder(federation, tmp_path, change, cause):
    kit = read_server_kit(federation.kits / "server")
    job = kit.settings.job().model_dump()
    with Hub(kit, tmp_path / "spool", max_upload=10**6) as hub:
        hub.tasks.post("a", Task("job", json.dumps(job | {"codec": job["codec"] | change}).encode()))
        with pytest.raises(FedgenError, match=cause):
            federation.client("a", federation.copy)
        assert [answer.content for answer in hub.tasks.take(5)] == [Code.BAD_JOB]
    assert federation.ledger("a").charges() == ()


def test_the_server_checks_its_own_copy_before_any_site_is_asked(federation, tmp_path):
    other = f"codec.model={write_encoder(tmp_path / 'other', seed=1)}"
    for word, cause in [(other, "but the job's has"), ("codec.resolution=24", "kits fix the encoder")]:
        with federation.serving(word) as outcome, pytest.raises(FedgenError, match=cause):
            outcome.result(60)
    assert not (tmp_path / "run").exists()


def test_kits_state_the_encoders_size_where_the_coordinator_states_none(tmp_path):
    federation = Federation(
        tmp_path, ["a"], on_encoder(write_encoder(tmp_path / "encoder")) | {"data.size": ""}
    )
    assert read_site_kit(federation.kit("a")).job.size == (16, 16)
