"""A federation whose job names a pretrained encoder."""

import json
import shutil

import pytest

from fedgen import FedgenError, files
from fedgen.federation.kits import read_server_kit, read_site_kit
from fedgen.federation.transport import Code, Hub, Task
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
        hub.assign("a", Task("job", json.dumps(job | {"codec": job["codec"] | change}).encode()))
        with pytest.raises(FedgenError, match=cause):
            federation.client("a", federation.copy)
        assert [answer.code for answer in hub.take(5)] == [Code.BAD_JOB]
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
