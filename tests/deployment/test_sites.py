"""What a site does with a real server, and what it refuses."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import fedgen
from fedgen import FedgenError
from fedgen.data.readers.npz import write_npz
from fedgen.federation.kits import read_server_kit, read_site_kit
from fedgen.federation.site import Site
from fedgen.federation.transport import Code, Connection, Hub, Outcome, Task
from tests.deployment.federation import Federation, invoke, wait_until
from tests.helpers import NO_DENOISER, SMALL_PRIOR, make_release, stripes


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path)


def statuses(result):
    return {client.name: client.status for client in result.clients}


def test_a_restarted_server_waits_only_so_long_for_a_site_that_has_left(tmp_path, monkeypatch):
    monkeypatch.setattr("fedgen.api.server._LINGER_SECONDS", 2)
    federation = Federation(tmp_path, ["a", "b"], SMALL_PRIOR)
    with federation.serving():
        assert "has stored the release of a" in federation.client("a")
    with federation.serving() as outcome:
        federation.client("b")
        assert statuses(outcome.result(60)) == {"a": "ok", "b": "ok"}


def test_a_second_job_is_charged_again_and_refused_beyond_the_total(tmp_path):
    federation = Federation(tmp_path, ["a"], {"privacy.epsilon": 6})
    with federation.serving() as first:
        assert "has stored the release of a" in federation.client("a", "--fetch", tmp_path / "model")
        assert first.result(60).accuracy > 0.9
    assert (tmp_path / "model").read_bytes() == (tmp_path / "run/classifier.safetensors").read_bytes()
    assert (
        json.loads(invoke("evaluate", tmp_path / "model", tmp_path / "test.npz", "--json"))["accuracy"] > 0.9
    )
    assert fedgen.load(tmp_path / "model").classes == stripes().classes

    with federation.serving(out="second") as second:
        with pytest.raises(FedgenError, match="with the ε=6 already in the ledger that is more than"):
            federation.client("a")
        with pytest.raises(FedgenError, match="No site sent a usable release"):
            second.result(60)
    assert "a refused the job, as it would pass the site's privacy budget" in federation.notices[-1]
    with federation.serving(out="second") as second:
        assert "costs ε=6, δ=1e-05 for each record, which brings" in federation.client("a", cap=12)
        assert statuses(second.result(60)) == {"a": "ok"}
    spent = json.loads(invoke("privacy", "show", federation.ledger("a").folder, "--json"))
    assert (spent["epsilon"], spent["delta"]) == (pytest.approx(12, rel=0.01), 2e-5)
    assert [job["released"] for job in spent["jobs"]] == [True, True]


@pytest.mark.parametrize(
    ("change", "flags", "code", "cause"),
    [
        ({"privacy": {"epsilon": 10.5}}, (), Code.BAD_JOB, "where the kit has 10"),
        ({}, ("--max-epsilon", 9), Code.OVER_BUDGET, "more than --max-epsilon 9"),
        ({"privacy": {"delta": 0.01}}, (), Code.BAD_JOB, "where the kit has 1e-05"),
        ({}, ("--max-delta", 1e-6), Code.OVER_BUDGET, "more than --max-delta"),
        ({"privacy": {"epsilon": "inf"}}, (), Code.NOT_PRIVATE, "turns privacy off"),
        ({"privacy": {"reproducible": True}}, (), Code.NOT_PRIVATE, "seeds the noise"),
        ({"denoiser": {"channels": [1024] * 8}}, (), Code.TOO_LARGE, "--max-parameters"),
        ({"denoiser": {"kind": "conv"}}, (), Code.BAD_JOB, "works on pixels"),
        (
            {"denoiser": {"kind": "none"}},
            ("--max-parameters", 60_000),
            Code.TOO_LARGE,
            "1,660,608 parameters",
        ),
        ({"denoiser": {"steps": 1_000_000}}, (), Code.TOO_LARGE, "--max-steps"),
        ({"denoiser": {"steps": 50_000, "sample_rate": 1}}, (), Code.TOO_LARGE, "sample rate"),
        ({}, ("--max-steps", 5), Code.TOO_LARGE, "--max-steps is 5"),
        ({"classes": ["top", "bottom"]}, (), Code.BAD_JOB, "not those that the site loaded"),
        ({"max_epsilon": 100}, (), Code.BAD_JOB, "schema"),
        ({"classifier": {"kind": "os:system"}}, (), Code.BAD_JOB, "schema"),
        ({"privacy": {"seed": 1}}, (), Code.BAD_JOB, "schema"),
    ],
)
def test_a_refusal_spends_nothing_and_arrives_as_a_code(federation, tmp_path, change, flags, code, cause):
    kit = read_server_kit(federation.kits / "server")
    with Hub(kit, tmp_path / "uploads", max_upload=10**6) as hub:
        hub.tasks.post("a", Task("job", json.dumps(kit.settings.job().model_dump() | change).encode()))
        with pytest.raises(FedgenError, match=cause):
            federation.client("a", "--check", *flags)
        assert hub.tasks.take(0) == []
        with pytest.raises(FedgenError, match=cause):
            federation.client("a", *flags)
        assert [answer.content for answer in hub.tasks.take(5)] == [code]
    assert federation.ledger("a").charges() == ()


def test_an_allowed_job_without_privacy_is_marked_in_the_ledger(tmp_path):
    federation = Federation(tmp_path, ["a"], {"privacy.epsilon": "inf"})
    federation.client("a", "--allow-non-private", "--release-to", tmp_path / "release")
    for path in (federation.ledger("a").folder, tmp_path / "release"):
        assert "NOT PRIVATE" in invoke("privacy", "show", path)
        assert json.loads(invoke("privacy", "show", path, "--json"))["epsilon"] is None


def test_a_failure_keeps_its_text_at_the_site_and_the_site_may_come_back(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("patient-17.png")

    federation = Federation(tmp_path, ["a", "b"])
    with federation.serving("privacy.epsilon=9") as run:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="patient-17"):
            patch.setattr(Site, "_train", fail)
            federation.client("a")
        wait_until(lambda: any("a failed" in text for text in federation.notices))
        with Connection(read_site_kit(federation.kit("a"))) as back:
            back.poll()
        assert "differs from the kit's in privacy.epsilon" in federation.client("b")
        federation.client("a")
        assert statuses(run.result(60)) == {"a": "ok", "b": "ok"}
    assert "patient" not in "".join(federation.notices)
    assert len(federation.ledger("a").charges()) == 1


def test_one_charge_covers_only_three_failures(tmp_path, monkeypatch):
    federation = Federation(tmp_path, ["a"], NO_DENOISER)
    words = ("--release-to", tmp_path / "release")
    with monkeypatch.context() as patch:
        patch.setattr(Site, "_train", lambda *_: 1 / 0)
        for _ in range(3):
            with pytest.raises(ZeroDivisionError):
                federation.client("a", *words)
    with pytest.raises(FedgenError, match="covers 3 failures"):
        federation.client("a", *words, cap=20)
    assert len(federation.ledger("a").charges()) == 1
    federation.client("a", *words, "--start-over", cap=20)
    assert len(federation.ledger("a").charges()) == 2


def test_bad_data_is_found_before_the_site_connects(federation, tmp_path):
    (tmp_path / "a.npz").write_bytes(b"cut off")
    with Hub(read_server_kit(federation.kits / "server"), tmp_path / "uploads", max_upload=1) as hub:
        with pytest.raises(FedgenError, match="damaged"):
            federation.client("a")
        assert hub.tasks.stage("a") == "absent"


def test_a_check_spends_and_writes_nothing(federation):
    with pytest.raises(FedgenError, match=str(federation.port)):
        federation.client("a", "--check", "--timeout", 0)
    with federation.serving():
        said = federation.client("a", "--check")
    assert "600 images in 3 of the 3 classes" in said
    assert "ε=10 of 10" in said
    assert not federation.ledger("a").folder.exists()


def test_the_run_ends_at_its_deadline_if_it_has_a_quorum(federation):
    with federation.serving():
        federation.client("a")
    with federation.serving("server.deadline=0.5", "server.quorum=2") as run:
        assert "1 usable release, and server.quorum is 2" in str(run.exception(60))
    with federation.serving():
        federation.client("b")
    with federation.serving("server.deadline=0.5", "server.quorum=2") as run:
        with pytest.raises(FedgenError, match="finished collecting without this site"):
            wait_until(lambda: (federation.root / "run/synthetic.npz").exists())
            federation.client("c")
        federation.client("a")
        federation.client("b")
        assert statuses(run.result(60)) == {"a": "ok", "b": "ok", "c": "missing"}
    assert "Had not answered by the deadline" in (federation.root / "run/report.html").read_text()
    assert [len(federation.ledger(name).charges()) for name in "abc"] == [1, 1, 0]


def test_sites_are_added_and_revoked_while_the_server_runs_and_none_can_pose_as_another(federation, tmp_path):
    make_release(tmp_path / "posing", stripes(), name="a")
    with federation.serving() as run:
        with Connection(read_site_kit(federation.kit("b"))) as line:
            wait_until(line.peek)
            line.upload(line.poll().id, tmp_path / "posing")
            wait_until(lambda: line.poll() == Outcome.REJECTED)
        invoke("provision", federation.kits, "--add", "d")
        invoke("provision", federation.kits, "--revoke", "c")
        with pytest.raises(FedgenError, match="revoked"):
            federation.client("c")
        federation.client("d")
        federation.client("a")
        assert statuses(run.result(60)) == {"a": "ok", "b": "rejected", "c": "revoked", "d": "ok"}
    assert any("it names another site, a" in text for text in federation.notices)


def test_a_lost_or_older_ledger_is_an_error_and_a_new_kit_keeps_the_total(federation, tmp_path):
    state = federation.ledger("a").folder
    federation.client("a", "--release-to", tmp_path / "first")
    shutil.copytree(state, tmp_path / "backup")
    (tmp_path / "other").mkdir()
    other = Federation(tmp_path / "other", ["z"])
    with pytest.raises(FedgenError, match="already in the ledger"):
        other.client("z", "--state", state, "--release-to", tmp_path / "second")
    other.client("z", "--state", state, "--release-to", tmp_path / "second", cap=20)

    (state / "ledger.json").unlink()
    with pytest.raises(FedgenError, match="is missing, but its jobs are there"):
        federation.client("a")
    shutil.rmtree(state)
    with pytest.raises(FedgenError, match="has been used, but its ledger is not in"):
        federation.client("a")
    with pytest.raises(FedgenError, match="lacks charges or releases"):
        other.client("z", "--state", tmp_path / "backup")


def test_a_kit_cannot_grant_itself_permissions(federation):
    for path in federation.kit("a").glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"allow_non_private": True}))
    with pytest.raises(FedgenError, match=r"\.json"):
        federation.client("a")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--data", "demo"), "--max-epsilon is missing"),
        (("--max-epsilon", 1), "--data is missing"),
        (("--data", "demo", "--max-epsilon", "nan"), "--max-epsilon cannot be nan"),
        (("--data", "demo", "--max-epsilon", 1, "--max-delta", 1), "--max-delta cannot be 1"),
        (("--data", "demo", "--max-epsilon", 1, "privacy.epsilon=1"), "A site cannot set privacy.epsilon"),
    ],
)
def test_mistakes_on_the_command_line_are_named(federation, words, cause):
    with pytest.raises(FedgenError, match=cause):
        invoke("client", federation.kit("a"), *words)


def test_a_training_resumes_from_its_checkpoint_with_the_same_statistics(federation, tmp_path, monkeypatch):
    monkeypatch.setattr("fedgen.privacy.checkpoint._SHORTEST_INTERVAL", 0)
    monkeypatch.setattr("fedgen.privacy.checkpoint._PATIENCE", 0)
    job, ledger, seen = read_site_kit(federation.kit("a")).job, federation.ledger("a"), []

    def step(done):
        seen.append(round(12 * done))
        if seen == [1, 2, 3, 4]:
            raise KeyboardInterrupt

    site = Site("a", stripes(), ledger, on_step=step)
    with pytest.raises(KeyboardInterrupt):
        site.stored_answer("job", job)
    [path] = ledger.folder.rglob("checkpoint.*")
    assert path.stat().st_mode & 0o777 == 0o600
    saved = {name: value.clone() for name, value in load_file(path).items()}
    release = load_file(site.stored_answer("job", job))
    assert seen == list(range(1, 13))
    assert torch.equal(release["counts"], saved["statistics/counts"])
    assert (len(ledger.charges()), path.exists()) == (1, False)


def test_after_a_failure_the_same_statistics_images_and_ledger_are_needed(federation, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    def release(*more, **options):
        return federation.client("a", "--release-to", tmp_path / "release", *more, **options)

    state = federation.ledger("a").folder
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("fedgen.privacy.sgd.noised_gradients", fail)
        release()
    shutil.copytree(state, tmp_path / "backup")
    drawn = load_file(next((tmp_path / "backup").rglob("checkpoint.*")))["statistics/counts"]

    write_npz(tmp_path / "other.npz", stripes(seed=5))
    with pytest.raises(FedgenError, match="not those of the unfinished job"):
        release("--data", tmp_path / "other.npz", cap=100)
    with pytest.raises(FedgenError, match="already in the ledger"):
        release("--data", tmp_path / "other.npz", "--start-over")
    release()
    assert torch.equal(load_file(tmp_path / "release")["counts"], drawn)
    with pytest.raises(FedgenError, match="lacks charges or releases"):
        release("--state", tmp_path / "backup")
