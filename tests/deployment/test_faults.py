"""Real processes, killed at every stage."""

import json
import signal

import pytest

from tests.deployment.federation import Federation, wait_until
from tests.federation.relay import Relay


@pytest.fixture
def federation(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # Long enough to be caught in training at a site and at the server, with a release of several chunks.
    slow = {"denoiser.steps": 150, "denoiser.channels": "96,96,96", "denoiser.sample_rate": 0.003}
    started = Federation(tmp_path, changes=slow | {"classifier.epochs": 10, "sampling.refined": 0.1})
    yield started
    started.end_processes()


def kill(process):
    assert process.poll() is None, process.log()
    process.kill()
    process.wait()


def test_kills_and_cuts_end_in_a_complete_run_with_one_charge_for_each_site(federation, tmp_path):
    run = tmp_path / "run"

    def server(*more):
        return federation.start("server", federation.kits / "server", "--out", run, *more)

    def site(name, *more):
        return federation.start(*federation.client_words(name, *more))

    def succeeds(process):
        assert process.wait(240) == 0, process.log()

    # A site starts before the server, and is killed in training.
    a = site("a")
    wait_until(a.log)
    coordinator = server()
    wait_until(lambda: any(federation.ledger("a").folder.rglob("checkpoint.*")))
    kill(a)
    assert not federation.ledger("a").charges()[0].released

    with Relay(federation.port) as stalling, Relay(federation.port) as cutting:
        stalling.stall_after(400_000)
        cutting.cut_after(400_000)
        a, b = site("a", "--server", cutting.address), site("b", "--server", stalling.address)
        succeeds(a)
        assert cutting.tripped.is_set()

        # One site is killed in its upload, and the server while it collects.
        assert stalling.tripped.wait(240)
        kill(b)
        [first] = federation.ledger("b").folder.rglob("release.*")
        sent = first.read_bytes()
        kill(coordinator)
        stalling.cut()
        before = stalling.passed["up"]
        coordinator, b, c = server(), site("b", "--server", stalling.address), site("c")
        succeeds(b)
        assert stalling.passed["up"] - before < len(sent) - 200_000

    # The server is killed while it trains the classifier.
    wait_until(lambda: "Training the classifier" in coordinator.log(), 240)
    kill(coordinator)
    assert not (run / "result.json").exists()
    # Without --stay it would wait for a and b, which have left, to hear their outcome again.
    coordinator = server("--stay")
    succeeds(c)
    wait_until(lambda: "The run is finished" in coordinator.log(), 240)
    coordinator.send_signal(signal.SIGINT)
    succeeds(coordinator)

    result = json.loads((run / "result.json").read_text())
    assert [client["status"] for client in result["clients"]] == ["ok"] * 3
    assert result["accuracy"] > 0.9
    assert (run / "releases/b.safetensors").read_bytes() == sent
    assert [len(federation.ledger(name).charges()) for name in "abc"] == [1, 1, 1]
    assert not any(tmp_path.rglob("checkpoint.*"))
