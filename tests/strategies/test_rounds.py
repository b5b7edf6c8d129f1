"""Many-round FedAvg: one budget, and each round once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import fedgen
from fedgen.api import client
from fedgen.api.client import join
from fedgen.config.limits import Limits
from fedgen.federation.collection import SITES_TASK
from fedgen.federation.kits import read_site_kit
from fedgen.federation.policy import Refusal
from fedgen.federation.site import Site
from fedgen.federation.transport import Connection
from fedgen.privacy.accounting import composition
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.sgd import Batches
from fedgen.progress import Step, silent
from fedgen.release import open_release
from tests.deployment.federation import Federation
from tests.helpers import BASELINES, settings_for, stripes, write_stripes

ROUNDS = BASELINES | {"strategy": "fedavg", "fedavg.rounds": 3, "partition.scheme": "even"}


@pytest.fixture
def config(tmp_path):
    return ROUNDS | {"data.source": write_stripes(tmp_path / "data.npz")}


def test_the_steps_of_all_rounds_are_those_accounted_also_after_an_interruption(
    config, tmp_path, monkeypatch
):
    real, taken = Batches.of, []
    monkeypatch.setattr(Batches, "of", lambda *given: taken.append(given[0]._training) or real(*given))

    def interrupt(event):
        if event == Step(SITES_TASK, 4, 9):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedgen.run(config, out=tmp_path / "run", progress=interrupt)
    result = fedgen.run(config, out=tmp_path / "run")
    release = open_release(result.folder / "releases/client-0.safetensors")
    _, training = events = release.metadata.events
    assert [one.event(one.noise_multiplier, rounds=3) for one in taken] == [training] * (3 * training.steps)
    assert 9.9 < composition.epsilon(events, 1e-5) <= 10
    assert result.clients[0].upload_bytes == 3 * release.path.stat().st_size
    assert not (result.folder / "rounds").exists()


def test_the_average_is_weighted_by_the_noised_sizes(tmp_path):
    sets = {"a": stripes((300, 0, 0)), "b": stripes((0, 50, 50))}
    data = {name: (one.images, one.labels) for name, one in sets.items()}
    result = fedgen.run(
        ROUNDS | {"fedavg.rounds": 1, "privacy.epsilon": "inf", "sampling.balance": False},
        data=data,
        out=tmp_path / "run",
    )
    a, b = (open_release(result.folder / f"releases/{name}.safetensors").tensors("model.") for name in "ab")
    for name, value in fedgen.load(result).state_dict().items():
        assert torch.allclose(value, 0.75 * a[name] + 0.25 * b[name], atol=1e-6)


def test_a_site_that_fails_in_one_round_is_out_of_the_rest(config, tmp_path, monkeypatch):
    real, asked = Site.answer, []

    def answer(site, job_id, job, round, start):
        asked.append((site.name, round))
        if (site.name, round) == ("client-1", 2):
            raise RuntimeError
        return real(site, job_id, job, round, start)

    monkeypatch.setattr(Site, "answer", answer)
    result = fedgen.run(config, out=tmp_path / "run")
    assert [client.status for client in result.clients] == ["ok", "failed", "ok"]
    assert ("client-1", 3) not in asked


def test_a_server_gets_each_round_once_and_no_more_rounds_than_planned(tmp_path):
    job, ledger = settings_for(stripes(), ROUNDS).job(), Ledger(tmp_path)
    site = Site("a", stripes(), ledger, limits=Limits(max_epsilon=100, allow_strategy=["fedavg"]))
    first = safetensors.torch.load(site.answer("job", job))
    first["counts.a"] = first.pop("counts")

    def start(scale=1.0, **changes):
        return safetensors.torch.save({name: scale * value for name, value in first.items()} | changes)

    for round, bad in [
        (4, start()),
        (0, start()),
        (2, b"cut"),
        (2, start(torch.nan)),
        (2, start(**{"counts.a": torch.ones(9)})),
        # Their sum is infinite, which would fail only at a site whose batch has a record.
        (2, start(**{"counts.a": torch.full((3,), 3e38)})),
    ]:
        with pytest.raises(Refusal, match="round"):
            site.answer("job", job, round, bad)
    largest = {name: 1e9 * value.sign() for name, value in first.items()}
    second = site.answer("job", job, 2, start(**largest))
    assert all(value.isfinite().all() for value in safetensors.torch.load(second).values())
    assert site.answer("job", job, 2, start()) == second
    site.answer("job", job, 3, start())
    for round in (1, 2):
        with pytest.raises(Refusal, match="goes back to round"):
            site.answer("job", job, round, start())
    assert [charge.released for charge in ledger.charges()] == [3]


def test_rounds_run_over_grpc_at_sites_that_allow_the_strategy(tmp_path):
    federation = Federation(tmp_path, ["a", "b"], ROUNDS)

    def take_part(name):
        federation.client_words(name)
        kit, limits = read_site_kit(federation.kit(name)), Limits(max_epsilon=10, allow_strategy=["fedavg"])
        member = join(kit, str(tmp_path / f"{name}.npz"), (), limits, federation.ledger(name).folder, silent)
        with Connection(kit, patience=30) as line:
            client.take_part(member, line, silent)

    with federation.serving() as run, ThreadPoolExecutor() as threads:
        with pytest.raises(Refusal, match="--allow-strategy fedavg"):
            federation.client("a", "--check")
        list(threads.map(take_part, "ab"))
        assert [client.status for client in run.result(60).clients] == ["ok", "ok"]
    assert [[charge.released for charge in federation.ledger(name).charges()] for name in "ab"] == [[3], [3]]
    with pytest.raises(fedgen.FedgenError, match="need a connection"):
        federation.client("a", "--release-to", tmp_path / "file")
    with pytest.raises(fedgen.FedgenError, match="only in simulation"):
        Federation(tmp_path / "other", ["a"], {"strategy": "central"})
