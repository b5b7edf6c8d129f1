"""The apps of `flwr run` in this process, on a stand-in for Flower's grid."""

import json
import logging
import tomllib
from pathlib import Path

import pytest
from flwr.app import Context, Error, Message, RecordDict

from fedgen.api.flower import client_app, server_app
from fedgen.api.flower.config import NodeConfig, RunConfig
from fedgen.config.limits import Limits
from fedgen.config.loading import to_yaml
from fedgen.errors import FedgenError
from fedgen.federation import messages
from fedgen.federation.grids.flower import FlowerGrid
from fedgen.federation.grids.flower_private import SERVER_NODE_ID, Run, allow_messages, set_message_id
from fedgen.federation.transport import Code
from fedgen.privacy.ledger import Ledger
from fedgen.progress import silent
from tests.deployment.federation import invoke
from tests.encoders.helpers import on_encoder, write_encoder
from tests.helpers import settings_for, stripes, write_stripes

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
RUN_DEFAULTS = PROJECT["tool"]["flwr"]["app"]["config"]


class StandIn:
    """Each node is a function from a message to its reply, or to None if it never answers."""

    def __init__(self, nodes):
        allow_messages(1)
        self.run, self._nodes, self._replies = Run.create_empty(1), nodes, {}

    def get_node_ids(self):
        return set(self._nodes)

    def push_messages(self, sent):
        for message in sent:
            set_message_id(message, message_id := f"message-{len(self._replies)}")
            self._replies[message_id] = self._nodes[message.metadata.dst_node_id](message)
            yield message_id

    def pull_messages(self, message_ids):
        return [self._replies[message_id] for message_id in message_ids if self._replies[message_id]]


def named(name):
    return lambda request: messages.reply(request, site=name)


def supernode(config):
    return lambda request: client_app.app(request, Context(1, 7, config, RecordDict(), RUN_DEFAULTS))


@pytest.fixture
def node(tmp_path):
    (tmp_path / "study.yaml").write_text(to_yaml(settings_for(stripes())))
    paths = {"data": write_stripes(tmp_path / "images.npz"), "config": tmp_path / "study.yaml"}
    paths["state"] = tmp_path / "state"
    return {"name": "north", "max-epsilon": 10} | {key: str(path) for key, path in paths.items()}


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "flwr")
    return caplog


def ask(config, changes=()):
    allow_messages(1)
    job = settings_for(stripes(), changes).job()
    return supernode(config)(messages.job_message(7, messages.Request("job", job.model_dump_json().encode())))


def serve(nodes, **config):
    context = Context(1, SERVER_NODE_ID, {}, RecordDict(), RUN_DEFAULTS | {"wait": 1} | config)
    server_app.app(StandIn(nodes), context)


def test_sites_come_in_the_order_of_their_names():
    grid = FlowerGrid(StandIn({5: named("c"), 6: named("a"), 9: named("b")}), 3, 1, silent)
    assert [(node, grid.site_name(node)) for node in grid.get_node_ids()] == [(6, "a"), (9, "b"), (5, "c")]


@pytest.mark.parametrize(
    "other",
    [named("../up"), named(""), named(3), lambda _: None, lambda sent: Message(RecordDict(), reply_to=sent)],
    ids=["a path", "empty", "a number", "silence", "another reply"],
)
def test_a_node_without_a_valid_name_is_left_out(other):
    nodes, notices = {5: named("a"), 6: other}, []
    assert FlowerGrid(StandIn(nodes), 1, 0.1, notices.append).get_node_ids() == [5]
    assert "Node 6 is left out" in notices[-1].text
    with pytest.raises(FedgenError, match="needs 2 sites, and 1 gave a name"):
        FlowerGrid(StandIn(nodes), 2, 0.1, silent)


def test_two_nodes_with_one_name_are_refused():
    with pytest.raises(FedgenError, match="Two nodes call themselves"):
        FlowerGrid(StandIn({5: named("north"), 6: named("North")}), 2, 1, silent)


def test_waiting_for_nodes_ends():
    with pytest.raises(FedgenError, match=r"needs 2 sites, and 1 connected in 0\.1 s"):
        FlowerGrid(StandIn({5: named("a")}), 2, 0.1, silent)


def test_an_error_from_the_superlink_counts_once_as_its_sites_failure():
    def lost(request):
        if request.metadata.message_type == "query":
            return messages.reply(request, site="a")
        reply = Message(Error(4, "Node Unavailable"), reply_to=request)
        vars(reply.metadata)["_src_node_id"] = SERVER_NODE_ID
        return reply

    grid = FlowerGrid(StandIn({5: lost}), 1, 1, silent)
    ids = grid.push_messages([messages.job_message(5, messages.Request("job", b"{}"))])
    (reply,) = grid.pull_messages(ids)
    assert (reply.metadata.src_node_id, reply.error.reason) == (5, Code.FAILED)
    assert grid.pull_messages(ids) == []


def test_a_node_has_the_limits_of_fedgen_client(node):
    given = {"max-delta": 0.01, "max-parameters": 5, "max-steps": 6, "allow-non-private": True}
    read = NodeConfig.read(node | given | {"allow-strategy": "a,b"})
    assert (read.max_epsilon, read.max_steps, read.allow_strategy) == (10, 6, ["a", "b"])
    for name in Limits.model_fields:
        assert f"--{name.replace('_', '-')}" in invoke("client", "--help")


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"privacy.epsilon": 11}, Code.BAD_JOB),
        ({"privacy.delta": 0.001}, Code.BAD_JOB),
        ({"privacy.epsilon": "inf"}, Code.NOT_PRIVATE),
        ({"privacy.reproducible": True}, Code.NOT_PRIVATE),
        ({"denoiser.steps": 100_001}, Code.TOO_LARGE),
        ({"data.classes": "top,middle"}, Code.BAD_JOB),
    ],
)
def test_a_refusal_leaves_as_a_code_and_spends_nothing(node, log, changes, code):
    assert ask(node, changes).error.reason == code
    assert "The job is refused, because" in log.text
    assert Ledger(Path(node["state"])).charges() == ()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"max-epsilon": None}, "--node-config lacks max-epsilon; state the total ε"),
        ({"max-epsilon": None, "max_epsilon": 1}, "unknown key 'max_epsilon'; use max-epsilon, "),
        ({"max-epsilon": True}, "max-epsilon cannot be True"),
        ({"max-epsilon": 0}, "give a number above 0"),
        ({"allow-non-private": "no"}, "allow-non-private cannot be 'no'"),
        ({"name": "a/b"}, "name cannot be 'a/b'"),
        ({"settings": "privacy.epsilon=1"}, "A site cannot set privacy.epsilon"),
        ({"settings": "device='cpu"}, "no closing quotation"),
        ({"data": "absent/patient-17"}, "patient-17"),
    ],
)
def test_a_mistake_at_a_node_is_explained_there_alone(node, log, changes, cause):
    config = {key: value for key, value in (node | changes).items() if value is not None}
    assert ask(config).error.reason == Code.FAILED
    assert cause in log.text
    assert supernode(config)(Message(RecordDict(), 7, "query")).error.reason == Code.FAILED


def test_any_other_exception_stays_at_the_node_too(node, log, monkeypatch):
    def fail(*_):
        raise ValueError("patient-17")

    monkeypatch.setattr("fedgen.federation.site.Site.answer", fail)
    assert ask(node).error.reason == Code.FAILED
    assert "patient-17" in log.text


def test_a_supernode_cannot_be_mistaken_for_a_simulated_one(log):
    assert ask({"partition-id": 0, "num-partitions": 2}).error.reason == Code.FAILED
    assert "unknown key" in log.text


def test_a_run_carries_on_without_a_second_charge_and_another_is_refused(node, tmp_path, log):
    run = {"config": node["config"], "out": str(tmp_path / "run"), "sites": 1}

    def cut_off(request):
        reply = supernode(node)(request)
        return reply if request.metadata.message_type == "query" else None

    with pytest.raises(FedgenError, match="No site sent a usable release"):
        serve({7: cut_off}, **run, settings="server.deadline=0.1")
    ledger = Ledger(Path(node["state"]))
    (charge,) = ledger.charges()

    serve({8: supernode(node)}, **run)
    assert json.loads((tmp_path / "run/result.json").read_text())["clients"][0]["status"] == "ok"
    assert ledger.charges() == (charge,)
    assert (tmp_path / "run/releases/north.safetensors").read_bytes() == ledger.stored(
        charge.order
    ).read_bytes()

    serve({}, **run)
    assert "finished already" in log.text

    with pytest.raises(FedgenError, match="No site sent a usable release"):
        serve({8: supernode(node)}, **run | {"out": str(tmp_path / "another")})
    assert "north refused the job, as it would pass the site's privacy budget" in log.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sites": 0}, "In --run-config, sites cannot be 0"),
        ({"out": ""}, "out cannot be ''"),
        ({"settings": "privacy.epsilom=1"}, "did you mean 'privacy.epsilon'"),
        ({"settings": ""}, "leave open public facts"),
        ({"settings": "data.source=demo server.quorum=3"}, "the run has only 2 sites"),
    ],
)
def test_a_mistake_in_the_run_settings_is_refused_before_any_node_is_awaited(tmp_path, changes, cause):
    with pytest.raises(FedgenError, match=cause):
        serve({}, **{"config": "", "out": str(tmp_path / "run")} | changes)
    assert not (tmp_path / "run").exists()


def test_a_simulation_has_as_many_clients_as_sites(tmp_path, monkeypatch):
    assert RunConfig.read(RUN_DEFAULTS | {"config": "", "sites": 4}).simulated().partition.clients == 4
    monkeypatch.setattr(server_app, "is_simulator", lambda _: True)
    with pytest.raises(FedgenError, match="among 3 sites, not 2"):
        serve({}, config="", out=str(tmp_path / "run"), settings="partition.clients=3")


def test_a_node_uses_the_encoder_that_its_owner_names_and_no_other(node, tmp_path, log):
    encoder = on_encoder(write_encoder(tmp_path / "encoder"))
    Path(node["config"]).write_text(to_yaml(settings_for(stripes(), encoder)))
    run = {"config": node["config"], "sites": 1, "out": str(tmp_path / "run")}
    with pytest.raises(FedgenError, match="needs 1 site"):
        serve({7: supernode(node)}, **run)
    assert "as codec.model=" in log.text
    serve({7: supernode(node | {"settings": f"codec.model={encoder['codec.model']}"})}, **run)
    assert json.loads((tmp_path / "run/result.json").read_text())["encoder"]["name"] == "a local vit model"
