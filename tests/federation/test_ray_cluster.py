"""Whole runs on one cluster of two nodes."""

import socket
import time

import pytest
import ray
from flwr.app import ConfigRecord, Message, RecordDict
from safetensors.torch import load_file

import fedgen
from fedgen.api.pretrain import make_bundle
from fedgen.config.baselines import BUILT_IN
from fedgen.config.loading import load_settings
from fedgen.config.running import RaySettings
from fedgen.errors import FedgenError
from fedgen.federation.grids import ray_runtime
from fedgen.federation.grids.ray import RayGrid
from fedgen.progress import silent
from tests.encoders.helpers import on_encoder, write_encoder
from tests.helpers import BASELINES, PRETRAINING, QUICK, write_stripes
from tests.ray_cluster import two_node_cluster

BASELINE_CASES = [{"strategy": name} for name in BUILT_IN[1:]] + [{"strategy": "fedavg", "fedavg.rounds": 3}]


@pytest.fixture(scope="module")
def nodes_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("nodes-cache")


@pytest.fixture(scope="module")
def address(nodes_cache, tmp_path_factory):
    own = {"FEDGEN_CACHE": str(nodes_cache), "FEDGEN_STATE": str(tmp_path_factory.mktemp("nodes-state"))}
    with two_node_cluster(own) as address:
        yield address


@pytest.fixture
def config(tmp_path):
    return QUICK | {"data.source": write_stripes(tmp_path / "data.npz"), "privacy.reproducible": True}


def test_sites_spread_over_a_cluster_which_outlives_the_grid(address, tmp_path):
    def meet(message, context):
        (tmp_path / str(context.node_id)).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.05)
        node = ConfigRecord({"id": ray.get_runtime_context().get_node_id()})
        return Message(RecordDict({"node": node}), reply_to=message)

    with (
        pytest.raises(FedgenError, match="most on one node is 1 CPUs"),
        RayGrid({"a": meet}, RaySettings(address=address, cpus=2)),
    ):
        pass
    assert not ray.is_initialized()
    with RayGrid(dict.fromkeys("ab", meet), RaySettings(address=address)) as grid:
        messages = [Message(RecordDict(), node_id, "query") for node_id in grid.get_node_ids()]
        replies = grid.send_and_receive(messages, timeout=120)
    assert len({reply.content["node"]["id"] for reply in replies}) == 2
    assert not ray.is_initialized()


def test_a_run_joins_the_cluster_that_its_settings_name(address, config, tmp_path, monkeypatch):
    config |= {"engine": "ray", "ray.cpus": 2}
    with pytest.raises(FedgenError, match="most on one node is 1 CPUs"):
        fedgen.run(config | {"ray.address": address}, out=tmp_path / "run")
    assert not ray.is_initialized()
    monkeypatch.setattr(ray_runtime, "CONNECT_SECONDS", 0.3)
    with socket.socket() as closed, pytest.raises(FedgenError, match="No Ray cluster answers"):
        closed.bind(("127.0.0.1", 0))
        fedgen.run(config | {"ray.address": f"127.0.0.1:{closed.getsockname()[1]}"}, out=tmp_path / "other")


@pytest.fixture(scope="class")
def on_ray(address):
    with ray_runtime.running_ray(address):
        yield {"engine": "ray", "ray.address": address}


class TestOneConnection:
    """It keeps its workers, which import once, and each run meets what the ones before it left there."""

    def test_the_default_gives_the_local_result(self, on_ray, config, tmp_path):
        runs = fedgen.run(config, out=tmp_path / "local"), fedgen.run(config | on_ray, out=tmp_path / "ray")
        here, there = (
            {path.name: path.read_bytes() for path in run.folder.rglob("*.safetensors")} for run in runs
        )
        assert (runs[0].accuracy, runs[0].clients) == (runs[1].accuracy, runs[1].clients)
        assert len(here) == 5
        assert here == there

    @pytest.mark.parametrize("case", BASELINE_CASES, ids=lambda case: "-".join(map(str, case.values())))
    def test_each_baseline_gives_the_local_result(self, on_ray, config, tmp_path, case):
        config |= BASELINES | case | {"partition.scheme": "even", "partition.clients": 2}
        config |= {"local.epochs": 0.3, "fedcvae.steps": 3}
        here = fedgen.run(config, out=tmp_path / "local")
        there = fedgen.run(config | on_ray, out=tmp_path / "ray")
        assert (here.metrics, here.clients) == (there.metrics, there.clients)

    def test_a_bundle_reaches_the_nodes_and_gives_the_local_result(
        self, on_ray, nodes_cache, config, tmp_path
    ):
        public = write_stripes(tmp_path / "public.npz", seed=7, counts=(30, 30, 30))
        make_bundle(load_settings(PRETRAINING | {"data.source": public}), tmp_path / "bundle", silent)
        config |= {"public.bundle": tmp_path / "bundle", "partition.clients": 1, "sampling.count": 60}
        config |= {"denoiser.steps": 2, "sampling.steps": 5}
        there = fedgen.run(config | on_ray, out=tmp_path / "ray")
        assert len(list(nodes_cache.glob("bundles/*"))) == 1
        assert there.metrics == fedgen.run(config, out=tmp_path / "local").metrics

    def test_sites_use_an_encoders_features(self, on_ray, config, tmp_path):
        config |= on_encoder(write_encoder(tmp_path / "encoder"))
        config |= {"classifier.kind": "linear", "partition.clients": 2}
        result = fedgen.run(config | on_ray, out=tmp_path / "run")
        assert result.accuracy > 0.9
        assert result.variant["encoder"] == "a local vit model"
        assert load_file(result.folder / "classifier.safetensors")["2.weight"].shape[1] == 16 + 8
