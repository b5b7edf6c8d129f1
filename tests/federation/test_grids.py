"""What the local and Ray grids promise alike, then what each adds. One private Ray serves them all."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from fedgen.config.running import RaySettings
from fedgen.errors import FedgenError
from fedgen.federation.grids.base import context_of
from fedgen.federation.grids.flower_private import SERVER_NODE_ID
from fedgen.federation.grids.local import LocalGrid
from fedgen.federation.grids.ray import RayGrid
from fedgen.federation.grids.ray_runtime import running_ray
from fedgen.federation.transport import Code
from fedgen.files import WriteError, write_bytes
from fedgen.progress import silent

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def private_ray():
    with running_ray(None):
        yield


@pytest.fixture
def ray_grid(private_ray):
    return lambda handlers, progress=silent, **settings: RayGrid(handlers, RaySettings(**settings), progress)


@pytest.fixture(params=["local", "ray"])
def any_grid(request):
    return LocalGrid if request.param == "local" else request.getfixturevalue("ray_grid")


def to_all(grid, **values):
    content = RecordDict({"values": ConfigRecord(values)})
    return [grid.create_message(content, "query", node_id, "") for node_id in grid.get_node_ids()]


def answer(message, **values):
    return Message(RecordDict({"values": ConfigRecord(values)}), reply_to=message)


def ask(grid, name):
    return [reply.content["values"][name] for reply in grid.send_and_receive(to_all(grid))]


def naming(message, context):
    return answer(message, node=context.node_id, pid=os.getpid())


def raising(error):
    def handler(message, context):
        raise error

    return handler


def test_nodes_and_replies_name_their_sites_in_the_given_order(any_grid):
    with any_grid(dict.fromkeys("cab", naming)) as grid:
        assert [grid.site_name(node_id) for node_id in grid.get_node_ids()] == list("cab")
        replies = grid.send_and_receive(reversed(to_all(grid)))
        assert [grid.site_name(reply.metadata.src_node_id) for reply in replies] == list("cab")
        assert [reply.content["values"]["node"] for reply in replies] == grid.get_node_ids()


def test_a_reply_is_pulled_once_and_only_by_its_id(any_grid):
    with any_grid(dict.fromkeys("ab", naming)) as grid:
        for message_id in reversed(grid.push_messages(to_all(grid))):
            while not (replies := grid.pull_messages([message_id])):
                pass
            assert [reply.metadata.reply_to_message_id for reply in replies] == [message_id]
            assert grid.pull_messages([message_id]) == []


def test_sites_and_server_share_no_records(any_grid):
    def changing(message, context):
        message.content["values"]["number"] += 1
        return Message(message.content, reply_to=message)

    with any_grid(dict.fromkeys("ab", changing)) as grid:
        messages = to_all(grid, number=1)
        assert [reply.content["values"]["number"] for reply in grid.send_and_receive(messages)] == [2, 2]
        assert messages[0].content["values"]["number"] == 1


def test_flowers_fedavg_runs_unchanged(any_grid):
    def client(step, examples):
        app = ClientApp()

        @app.train()
        def train(message, context):
            (weights,) = message.content["arrays"].to_numpy_ndarrays()
            metrics = MetricRecord({"num-examples": examples})
            content = RecordDict({"arrays": ArrayRecord([weights + step]), "metrics": metrics})
            return Message(content, reply_to=message)

        return app

    server, results = ServerApp(), []

    @server.main()
    def main(grid, context):
        results.append(FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(2)]), num_rounds=3))

    with any_grid({"a": client(1, 30), "b": client(5, 10), "broken": raising(ValueError())}) as grid:
        server(grid, context_of(SERVER_NODE_ID))
    np.testing.assert_allclose(results[0].arrays.to_numpy_ndarrays(), [[6, 6]])


def test_a_failing_site_gets_three_attempts_and_its_error_stays_out_of_the_reply(any_grid):
    notices = []
    with any_grid({"bad": raising(ValueError("no\nsmith.png")), "good": naming}, notices.append) as grid:
        bad, good = grid.send_and_receive(to_all(grid))
    assert bad.error.reason == Code.FAILED
    assert "smith" not in repr(bad)
    assert good.has_content()
    assert [notice.text for notice in notices] == [
        "Warning: bad failed on attempt 1 of 3 (ValueError: no smith.png); trying again.",
        "Warning: bad failed on attempt 2 of 3 (ValueError: no smith.png); trying again.",
        "Warning: bad failed on attempt 3 of 3 (ValueError: no smith.png); giving up.",
    ]


def test_a_site_that_fails_twice_still_answers(any_grid, tmp_path):
    def flaky(message, context):
        reply = naming(message, context)
        if len(list(tmp_path.iterdir())) < 2:
            (tmp_path / str(time.time_ns())).touch()
            raise OSError
        return reply

    with any_grid({"a": flaky}) as grid:
        assert ask(grid, "node") == grid.get_node_ids()


def test_a_handler_that_returns_no_reply_has_failed(any_grid):
    with any_grid({"a": lambda message, context: None, "b": lambda message, context: message}) as grid:
        assert [reply.error.reason for reply in grid.send_and_receive(to_all(grid))] == [Code.FAILED] * 2


def test_a_sites_own_error_reply_is_passed_on_without_a_retry(any_grid):
    notices = []
    with any_grid({"a": lambda message, _: Message(Error(99), reply_to=message)}, notices.append) as grid:
        assert [reply.error.code for reply in grid.send_and_receive(to_all(grid))] == [99]
    assert notices == []


def test_a_message_that_outlives_flowers_time_to_live_is_still_answered(any_grid):
    with any_grid({"a": naming}) as grid:
        (message,) = to_all(grid)
        message.metadata.created_at -= 2 * message.metadata.ttl
        assert [reply.has_content() for reply in grid.send_and_receive([message])] == [True]


def test_a_write_error_reaches_the_caller(any_grid, tmp_path):
    (tmp_path / "file").touch()
    notices = []
    handlers = {"a": lambda message, context: write_bytes(tmp_path / "file" / "release", b"")}
    with any_grid(handlers, notices.append) as grid, pytest.raises(WriteError, match=r"^Cannot write .*\.$"):
        grid.send_and_receive(to_all(grid))
    assert notices == []


def test_an_interrupt_reaches_the_caller(any_grid):
    with any_grid({"a": raising(KeyboardInterrupt())}) as grid, pytest.raises(KeyboardInterrupt):
        grid.send_and_receive(to_all(grid))


def test_a_message_to_an_unknown_node_is_refused(any_grid):
    with any_grid({"a": naming}) as grid, pytest.raises(ValueError, match="no node 77"):
        grid.push_messages([Message(RecordDict(), 77, "query")])


def test_local_runs_one_message_per_pull():
    called = []

    def handler(message, context):
        called.append(grid.site_name(context.node_id))
        return answer(message)

    with LocalGrid(dict.fromkeys("abc", handler)) as grid:
        message_ids = grid.push_messages(to_all(grid))
        for done in range(3):
            assert called == list("abc")[:done]
            assert len(grid.pull_messages(message_ids)) == 1


def test_local_never_runs_a_message_that_timed_out():
    with LocalGrid({"a": naming}) as grid:
        assert grid.send_and_receive(to_all(grid), timeout=0) == []
        assert ask(grid, "node") == grid.get_node_ids()


def test_ray_ends_a_task_that_timed_out_and_frees_its_cpus(ray_grid):
    def handler(message, context):
        time.sleep(message.content["values"].get("seconds", 0))
        return naming(message, context)

    with ray_grid({"a": handler}, cpus=ray.cluster_resources()["CPU"]) as grid:
        assert grid.send_and_receive(to_all(grid, seconds=600), timeout=0.5) == []
        assert len(grid.send_and_receive(to_all(grid), timeout=120)) == 1


def test_ray_retries_a_site_whose_worker_is_killed_and_prints_nothing(ray_grid, tmp_path, capfd):
    def dies_once(message, context):
        os.write(1, b"chatter\n")
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return answer(message)

    notices = []
    with ray_grid({"once": dies_once, "always": lambda *_: os._exit(1)}, notices.append) as grid:
        once, always = grid.send_and_receive(to_all(grid))
    assert once.has_content()
    assert always.error.reason == Code.FAILED
    assert sorted(notice.text.split()[1] for notice in notices) == ["always"] * 3 + ["once"]
    assert all("its worker died" in notice.text for notice in notices)
    assert capfd.readouterr() == ("", "")


def test_ray_ships_handlers_as_slots_free_up_and_reuses_workers(ray_grid):
    shipped = []

    class Handlers(dict):
        def __getitem__(self, site):
            shipped.append(site)
            return naming

    slots = int(ray.cluster_resources()["CPU"])
    sites = [str(number) for number in range(20 * slots)]
    with ray_grid(Handlers.fromkeys(sites)) as grid:
        message_ids = grid.push_messages(to_all(grid))
        replies = grid.pull_messages(message_ids)
        assert len(shipped) == 2 * slots
        while len(replies) < len(sites):
            replies += grid.pull_messages(message_ids)
    assert shipped == sites
    assert len({reply.content["values"]["pid"] for reply in replies}) < len(sites) / 4


def test_ray_workers_keep_nothing_of_a_finished_site(ray_grid, tmp_path):
    class Model:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            (tmp_path / "freed").touch()

    def handler(message, context):
        Model()
        return answer(message)

    with ray_grid({"a": handler}) as grid:
        grid.send_and_receive(to_all(grid))
        assert (tmp_path / "freed").exists()


def test_ray_hands_over_arrays_that_can_be_written(ray_grid):
    images = np.zeros(1_000_000)
    with ray_grid({"a": lambda message, _: answer(message, writeable=images.flags.writeable)}) as grid:
        assert ask(grid, "writeable") == [True]


def test_torch_threads_follow_the_cpus_of_a_client(ray_grid):
    def handler(message, context):
        import torch

        threads = torch.get_num_threads()
        torch.set_num_threads(7)
        return answer(message, threads=threads)

    for cpus, threads in [(0.5, 1), (ray.cluster_resources()["CPU"],) * 2]:
        with ray_grid({"a": handler}, cpus=cpus) as grid:
            assert ask(grid, "threads") == [threads]


def test_ray_workers_have_a_private_home_but_the_users_cache(ray_grid):
    def handler(message, context):
        return answer(message, folders=[str(Path.home()), os.environ["XDG_CACHE_HOME"]])

    with ray_grid({"a": handler}) as grid:
        ((home, cache),) = ask(grid, "folders")
    assert Path(home) != Path.home()
    assert (Path(home) / "ray_bootstrap_config.yaml").exists()
    assert not Path(cache).is_relative_to(home)


@pytest.mark.parametrize(
    ("settings", "sentence"),
    [
        ({"cpus": 9999}, "No Ray node can fit ray.cpus=9999"),
        ({"gpus": 99}, "No Ray node can fit ray.cpus=1 with ray.gpus=99"),
        ({"gpus": 1.5}, "use a whole number"),
        ({"cpus": 1e-9}, "use a whole number"),
    ],
)
def test_ray_refuses_a_request_that_cannot_be_met_and_leaves_the_programs_ray(ray_grid, settings, sentence):
    with pytest.raises(FedgenError, match=sentence), ray_grid({"a": naming}, **settings):
        pass
    assert ray.is_initialized()
