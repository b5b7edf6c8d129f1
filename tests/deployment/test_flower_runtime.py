"""The manual's commands for Flower's runtime, run by Flower's real programs on loopback."""

import itertools
import json
import re
import shlex
import shutil
import socket
import time
from contextlib import ExitStack

import pytest

from fedgen.config.loading import load_settings
from fedgen.data import sources
from fedgen.privacy.ledger import Ledger
from fedgen.release import open_release
from tests.deployment.process_trees import ROOT, active_environment, free_ports, linux_only, running
from tests.helpers import FEDGEN, QUICK, words, write_stripes
from tests.ports import demands_a_token, listening_ports

pytestmark = linux_only

SMALL = {key: value for key, value in QUICK.items() if key != "partition.clients"} | {
    "denoiser.sample_rate": 0.01,
    "prior.components": 2,
    "prior.dimensions": 50,
    "sampling.pictures": 50,
}


def blocks(heading):
    section = (ROOT / "docs/deployment.md").read_text().partition(f"### {heading}\n")[2].partition("\n##")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


class Terminals:
    """Runs the manual's blocks with other ports and folders, and a smaller job."""

    def __init__(self, folder, stack):
        self._folder, self._stack, self._serials = folder, stack, itertools.count()
        self._ports = dict(zip(("8000", "9094", "9095", "9096"), map(str, free_ports(4)), strict=True))
        # A SuperNode notes beside its settings that it has been used, so it gets a copy.
        config = shutil.copy(ROOT / "server/federation.yaml", folder)
        self._changes = self._ports | {
            "server/federation.yaml": config,
            "$PWD/runs/flower": str(folder),
            "runs/flower": str(folder),
            "privacy.epsilon=10": " ".join(words(SMALL)),
        }
        self.start(*blocks("Once")).finish()

    def start(self, block):
        (switches,) = blocks("In every terminal")
        pattern = "|".join(map(re.escape, self._changes))
        script = re.sub(pattern, lambda found: self._changes[found[0]], switches + block)
        log = self._folder / f"terminal-{next(self._serials)}.log"
        return self._stack.enter_context(
            running(["bash", "-ec", script], log, cwd=ROOT, env=active_environment())
        )

    def start_superlink(self, block):
        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", int(self._ports["8000"]))) == 0

        superlink = self.start(block)
        superlink.wait_until(listens)
        return superlink


@pytest.fixture
def terminals(tmp_path):
    with ExitStack() as stack:
        yield Terminals(tmp_path, stack)


def result_of(run, log):
    assert (run / "result.json").exists(), log
    assert f"Report: {run / 'report.html'}" in log
    return json.loads((run / "result.json").read_text())


def test_the_simulator_gives_each_node_its_share_opens_no_port_to_others_and_leaves_nothing_running(tmp_path):
    (script,) = blocks("The simulator")
    write_stripes(tmp_path / "data.npz")
    # Fewer images than the demo's, and one Ray worker to import fedgen for all three nodes.
    small = " ".join([*words(SMALL), "'data.source=~/data.npz'", "ray.cpus=2"])
    script = script.replace("privacy.epsilon=10", small).replace("runs/flower/", "")
    # In an interpreter of its own, as the usual fork would not be among this tree's processes.
    script = shlex.join(FEDGEN) + script.removeprefix("fedgen")
    environment = active_environment() | {"HOME": str(tmp_path)}
    with running(["bash", "-ec", script], tmp_path / "log", cwd=tmp_path, env=environment) as tree:
        tree.wait_until(lambda: len(tree.members()) > 5)
        guarded = {}
        while tree.process.poll() is None and tree.members():  # which also notes each new session
            for port in listening_ports(tree.members()) - guarded.keys():
                if (answer := demands_a_token(port)) is not None:
                    guarded[port] = answer
            time.sleep(0.2)
        assert tree.process.wait() == 0, tree.output()
        deadline = time.monotonic() + 30
        while tree.members() and time.monotonic() < deadline:
            time.sleep(0.2)
        assert not tree.members()
    assert set(guarded.values()) == {True}, guarded
    result = result_of(tmp_path / "simulated", tree.output())

    assert result["private"]
    assert result["accuracy"] > 0.8
    settings = load_settings(tmp_path / "simulated/config.yaml")
    data = sources.load(settings.data, settings.seed)
    shares = data.shares(settings.partition, settings.seed)
    assert [client["name"] for client in result["clients"]] == ["client-0", "client-1", "client-2"]
    for name, share in shares.items():
        noised = open_release(tmp_path / f"simulated/releases/{name}.safetensors").tensor("counts")
        assert noised.numpy() == pytest.approx(data.train.subset(share).counts(), abs=40)


def test_two_supernodes_finish_and_a_third_refuses_with_a_code_alone(terminals, tmp_path):
    export, superlink, north, south, submit = blocks("The run")
    strict = south.replace("south", "strict").replace("9095", "9096").replace("epsilon=10", "epsilon=1")
    exporting = terminals.start(export)
    link = terminals.start_superlink(superlink)
    *_, refusing = [terminals.start(block) for block in (north, south, strict)]
    exporting.finish()
    log = terminals.start(submit.replace("sites=2", "sites=3")).finish()
    result = result_of(tmp_path / "deployed", log)

    assert result["accuracy"] > 0.4
    statuses = [(client["name"], client["status"]) for client in result["clients"]]
    assert statuses == [("north", "ok"), ("south", "ok"), ("strict", "refused")]
    assert [len(Ledger(tmp_path / name).charges()) for name, _ in statuses] == [1, 1, 0]
    assert "strict refused the job, as it would pass the site's privacy budget" in log
    assert "more than --max-epsilon 1" in refusing.output()
    assert "--max-epsilon" not in log + link.output()

    (bundle,) = (tmp_path / "home/apps").iterdir()
    sent = {str(path.relative_to(bundle)) for path in bundle.rglob("*.py")}
    assert sent == {f"{side}/{module}.py" for side in ("clients", "server") for module in ("__init__", "app")}
