"""The same faults at a site, however the site is opened."""

import logging
import shutil

import numpy as np
import pytest
from flwr.app import Context, Message, RecordDict

import fedgen
from fedgen.api.flower import client_app, server_app
from fedgen.api.pretrain import make_bundle
from fedgen.config.loading import load_settings, to_yaml
from fedgen.data.readers.npz import write_npz
from fedgen.errors import FedgenError
from fedgen.federation import messages
from fedgen.federation.grids.flower_private import SERVER_NODE_ID, allow_messages
from fedgen.federation.site import Site
from fedgen.privacy.ledger import Ledger
from fedgen.progress import Notice, silent
from tests.deployment.federation import Federation
from tests.deployment.test_flower_apps import RUN_DEFAULTS, StandIn
from tests.helpers import NO_DENOISER, PRETRAINING, QUICK, settings_for, stripes, words

JOB = {**NO_DENOISER, "classifier.kind": "linear", "classifier.epochs": 1}
SIMULATED = QUICK | JOB | {"partition.clients": 1, "data.holdout": 0}


class Crash(BaseException):
    """Like a kill, it passes every handler."""


class Holder:
    """One site's images. `answer` takes part in one job, and gives what the site's owner is told."""

    def __init__(self, root, monkeypatch, caplog):
        self.root, self.monkeypatch, self.caplog = root, monkeypatch, caplog
        self.images, self.ledger = root / "a.npz", Ledger(root / "state-a")
        caplog.set_level(logging.INFO, "flwr")
        write_npz(self.images, stripes())

    def crash(self):
        def fail(*_):
            raise Crash

        with self.monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr("fedgen.federation.site.Site._train", fail)
            self.answer()


class Client(Holder):
    federation = None

    def answer(self, job=(), own=(), start_over=False):
        self.federation = self.federation or Federation(self.root, "a", JOB | dict(job))
        more = "--release-to", self.root / "release", *words(dict(own)), *["--start-over"] * start_over
        more += ("--allow-strategy", "ensemble") * ("strategy" in job)
        return self.federation.client("a", *more, cap=100)


class SuperNode(Holder):
    def send(self, message, **keys):
        node = {
            "name": "a",
            "data": self.images,
            "config": self.root / "job.yaml",
            "state": self.ledger.folder,
        }
        node = {key: str(value) for key, value in node.items()} | {"max-epsilon": 100} | keys
        reply = client_app.app(message, Context(1, 7, node, RecordDict(), RUN_DEFAULTS))
        if reply.has_error():
            raise FedgenError(self.caplog.text)

    def query(self, job=(), **keys):
        allow_messages(1)
        (self.root / "job.yaml").write_text(to_yaml(settings_for(stripes(), JOB | dict(job))))
        self.send(Message(RecordDict(), 7, "query"), **keys)

    def train(self, **keys):
        job = settings_for(stripes(), JOB).job().model_dump_json().encode()
        self.send(messages.job_message(7, messages.Request("job", job)), **keys)

    def answer(self, job=(), own=(), start_over=False):
        keys = {"settings": " ".join(words(dict(own))), "start-over": start_over}
        self.query(job, **keys)
        self.train(**keys)
        return self.caplog.text


class Local(Holder):
    engine = "local"

    def answer(self, job=(), own=()):
        events = []
        settings = SIMULATED | {"data.source": self.images, "engine": self.engine} | dict(job) | dict(own)
        fedgen.run(settings, out=self.root / "run", progress=events.append)
        return "\n".join(event.text for event in events if isinstance(event, Notice))


class Ray(Local):
    engine = "ray"

    def crash(self):
        """Its sites run in other processes, so the run is stopped just before them."""

        def fail(*_):
            raise Crash

        with self.monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr("fedgen.federation.grids.ray.RayGrid.__enter__", fail)
            self.answer()


class FlowerSimulator(Holder):
    def answer(self, job=(), own=()):
        settings = " ".join(words(SIMULATED | {"data.source": self.images} | dict(job) | dict(own)))
        run = RUN_DEFAULTS | {"config": "", "settings": settings, "sites": 1, "out": str(self.root / "run")}
        node = Context(1, 7, {"partition-id": 0, "num-partitions": 1}, RecordDict(), run)
        self.monkeypatch.setattr(server_app, "is_simulator", lambda _: True)
        self.monkeypatch.setattr(client_app, "in_simulated_node", lambda: True)
        grid = StandIn({7: lambda message: client_app.app(message, node)})
        server_app.app(grid, Context(1, SERVER_NODE_ID, {}, RecordDict(), run))
        return self.caplog.text


@pytest.fixture
def site(request, tmp_path, monkeypatch, caplog):
    return request.param(tmp_path, monkeypatch, caplog)


def on(*kinds):
    return pytest.mark.parametrize("site", kinds, indirect=True)


everywhere, deployed = on(Client, SuperNode, Local, Ray, FlowerSimulator), on(Client, SuperNode)


@everywhere
def test_images_that_changed_after_a_crash_are_refused_at_the_site(site):
    site.crash()
    write_npz(site.images, stripes(seed=5))
    with pytest.raises(FedgenError, match=r"not those of the unfinished job|have changed since"):
        site.answer()
    assert len(site.ledger.charges()) == isinstance(site, Client | SuperNode)


@deployed
@pytest.mark.parametrize(("seed", "charges"), [(0, 1), (5, 2)])
def test_after_a_crash_only_starting_over_with_other_images_is_charged_again(site, seed, charges):
    site.crash()
    write_npz(site.images, stripes(seed=seed))
    site.answer(start_over=bool(seed))
    assert len(site.ledger.charges()) == charges


@deployed
def test_a_lost_ledger_is_noticed(site):
    assert "Charged: this feddiff job costs ε=10" in site.answer()
    shutil.rmtree(site.ledger.folder)
    with pytest.raises(FedgenError, match="its ledger is not in"):
        site.answer()


@everywhere
def test_a_job_for_people_needs_to_know_them(site):
    with pytest.raises(FedgenError, match="needs to know whose each image is"):
        site.answer({"privacy.unit": "group"})


@on(Client, Local)
def test_a_private_image_in_the_pool_is_left_out_and_the_site_answers(site):
    write_npz(pool := site.root / "pool.npz", stripes().subset(range(20)))
    told = site.answer({"strategy": "ensemble", "local.pool_epochs": 1}, {"public.pool": pool})
    assert "leaving out 20 private images also in public.pool" in told


@on(Client)
def test_a_changed_pool_does_not_show_whether_it_overlaps(site):
    """If the ledger knew the images without the pool's, only an overlap would make a new charge."""
    for images in (stripes(seed=5), stripes()):
        write_npz(pool := site.root / "pool.npz", images.subset(range(20)))
        site.answer(own={"public.pool": pool})
    assert len(site.ledger.charges()) == 1


@pytest.fixture(scope="module")
def overlapping(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    write_npz(folder / "public.npz", stripes().subset(range(20)))
    make_bundle(load_settings(PRETRAINING | {"data.source": folder / "public.npz"}), folder / "b", silent)
    return folder / "b"


@on(Client, SuperNode, Local, FlowerSimulator)
def test_the_owner_is_warned_of_private_images_in_the_bundle(site, overlapping):
    told = site.answer({"public.bundle": overlapping, "sampling.retrieved": 0})
    assert "20 of the 600 private images are also in the bundle" in told


@on(SuperNode)
def test_a_supernode_reads_its_images_once_and_keeps_no_copy_afterwards(site):
    site.query()
    [snapshot] = site.ledger.folder.rglob("*.npz")
    assert [path.stat().st_mode & 0o777 for path in (snapshot, site.ledger.folder)] == [0o600, 0o700]
    site.images.unlink()
    site.train()
    assert site.ledger.charges()[0].fingerprint == stripes().fingerprint()
    assert not snapshot.exists()


@on(SuperNode)
def test_a_job_for_records_that_was_charged_before_people_were_found_is_finished(site):
    """A node's settings file that leaves the unit open meant records once."""
    data = stripes()
    np.savez(site.images, images=data.images, labels=data.labels, patient=np.arange(600) // 2)
    job = settings_for(data, JOB | {"privacy.unit": "record"}).job()
    earlier = Site("a", data, site.ledger, federation="flower")
    with pytest.raises(ZeroDivisionError):
        site.ledger.release_once(
            earlier.order("job", job), earlier.cost(job), data.fingerprint(), lambda _: 1 / 0
        )
    site.query()
    site.send(messages.job_message(7, messages.Request("job", job.model_dump_json().encode())))
    assert [charge.is_finished for charge in site.ledger.charges()] == [True]


@on(SuperNode)
def test_a_supernode_that_has_answered_keeps_no_copy_when_the_run_is_resumed(site):
    site.answer()
    site.query()
    assert not list(site.ledger.folder.rglob("*.npz"))


@on(SuperNode)
def test_a_supernode_that_is_given_other_images_does_not_use_its_snapshot(site):
    site.query()
    write_npz(other := site.root / "other.npz", stripes(seed=5))
    site.train(data=str(other))
    assert site.ledger.charges()[0].fingerprint == stripes(seed=5).fingerprint()
