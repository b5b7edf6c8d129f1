"""What was stored under revision 1 of the method.

`format-1.zip` has two runs on `stripes`, a site's ledger, and in `expected.npz` some images, each run's
logits for them, and the mean and the deviation of each class's samples. `format-1-commands.zip` has the
folders that the commands below left, and the state folder beside them. Its kits lack their keys,
which expire.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fedgen
from fedgen.data.readers.npz import read_npz, write_npz
from fedgen.errors import FedgenError
from fedgen.federation.kits.manifests import SiteManifest
from fedgen.federation.site import Site
from fedgen.privacy.ledger import Ledger as Account
from fedgen.privacy.ledger import total
from tests.deployment.federation import Federation, invoke
from tests.helpers import CLASSES, stripes
from tests.stored.helpers import answer_anew

SITES = "prior.dimensions=4", "denoiser.steps=6", "denoiser.sample_rate=0.1"
RUN = "run", "data.source=data.npz", "partition.clients=3", *SITES
FINISHED = *RUN, "sampling.count=150", "classifier.kind=linear", "classifier.epochs=20"
SERVER = "sampling.count=600", "classifier.epochs=5"
HALF_DONE = *RUN, *SERVER, "--out", "half-done"


@pytest.fixture(params=["format-1.zip"])
def stored(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(request.param), tmp_path)
    return tmp_path


@pytest.fixture
def expected(stored):
    with np.load(stored / "expected.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize("run", ["run", "run-with-bundle"])
def test_a_stored_classifier_gives_the_same_logits(stored, expected, run):
    model, images = fedgen.load(stored / run), torch.tensor(expected["images"]).permute(0, 3, 1, 2) / 255
    assert model.classes == CLASSES
    np.testing.assert_allclose(model(images).detach(), expected[f"{run}.logits"], atol=1e-3)


@pytest.mark.parametrize("run", ["run", "run-with-bundle"])
def test_a_stored_release_gives_samples_of_the_classes_that_it_gave(stored, expected, run):
    drawn = fedgen.sample(stored / run, 300, seed=1)
    means = expected[f"{run}.samples"][:, 0]
    for label in range(len(CLASSES)):
        distances = np.abs(means - drawn.images[drawn.labels == label].mean(0)).mean((1, 2, 3))
        assert distances.argmin() == label


def test_a_stored_run_is_aggregated_anew(stored):
    server = "sampling.count=300", "classifier.kind=linear", "classifier.epochs=1"
    invoke("aggregate", stored / "run", *server, "--out", stored / "anew")
    assert read_npz(stored / "anew/synthetic.npz").counts().all()
    assert read_npz(stored / "run/synthetic.npz").classes == CLASSES


def test_a_stored_ledger_and_release_show_what_they_spent(stored):
    (charge,) = Account(stored / "site").charges()
    assert total([charge.cost]) == pytest.approx((10, 1e-5), rel=1e-3)
    for path in ("site", "run/releases/client-0.safetensors"):
        assert "In all: ε=10, δ=1e-05" in invoke("privacy", "show", stored / path)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format-1-commands.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDGEN_STATE", str(tmp_path / "state"))
    return tmp_path


@pytest.mark.parametrize("out", [(), ("--out", "runs/feddiff-68a1e315")])
def test_the_command_of_a_finished_run_prints_its_result(folders, out):
    printed = invoke(*FINISHED, *out)
    assert "finished already" in printed
    assert "Accuracy: 96.67%" in printed
    assert [path.name for path in (folders / "runs").iterdir()] == ["feddiff-68a1e315"]


def test_the_command_of_a_half_done_run_finishes_it(folders):
    """One site has answered, and another has been charged and has saved its statistics."""
    first = (folders / "half-done/releases/client-0.safetensors").read_bytes()
    invoke(*HALF_DONE)
    result = json.loads((folders / "half-done/result.json").read_text())
    assert [client["status"] for client in result["clients"]] == ["ok"] * 3
    assert result["accuracy"] > 0.9
    assert (folders / "half-done/releases/client-0.safetensors").read_bytes() == first


def test_a_stored_run_still_refuses_other_settings(folders):
    with pytest.raises(FedgenError, match=r"denoiser\.kind=auto, not none"):
        invoke(*HALF_DONE, "denoiser.kind=none")


@pytest.mark.parametrize("anew", [(), ("client-1",)])
def test_stored_releases_lose_at_most_two_points_alone_or_beside_a_new_one(folders, anew):
    run = folders / "runs/feddiff-68a1e315"
    for site in anew:
        answer_anew(run, site)
    write_npz(folders / "test.npz", stripes((30, 30, 30), seed=99))
    invoke("aggregate", run, "sampling.count=600", "data.test=test.npz", "--out", "anew")
    result = json.loads((folders / "anew/result.json").read_text())
    assert [client["status"] for client in result["clients"]] == ["ok"] * 3
    assert result["accuracy"] >= json.loads((run / "result.json").read_text())["accuracy"] - 0.02


def test_a_stored_bench_gives_its_table_without_computing_again(folders):
    assert "Finished already: 1 of 1 cell" in invoke("bench", "suite.yaml", "--out", "bench", "--workers", 1)
    assert "66.7" in (folders / "bench/suite-table.md").read_text()
    assert len(list(folders.glob("bench/cells/*"))) == 1


def test_a_stored_ledger_resends_its_release_without_a_new_charge(folders):
    kit = SiteManifest.model_validate_json((folders / "kits/sites/a/kit.json").read_bytes())
    account, [stored] = Account(folders / "site-a"), folders.glob("site-a/jobs/*/release.1.safetensors")
    before, release = account.path.read_bytes(), stored.read_bytes()
    site = Site("a", read_npz(folders / "a.npz"), account, federation=kit.federation)
    assert site.answer(account.charges()[0].order.job, kit.job) == release
    assert account.path.read_bytes() == before


@pytest.fixture
def federation(folders):
    """The stored kits' settings and job, with new keys."""
    (folders / "new").mkdir()
    federation = Federation(folders / "new", ("a", "b"))
    shutil.copy(folders / "kits/server/settings.yaml", federation.kits / "server")
    job = json.loads((folders / "kits/sites/a/kit.json").read_text())["job"]
    for path in federation.kits.glob("sites/*/kit.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"job": job}))
    return federation


def test_a_stored_kits_job_is_answered_and_mixes_with_a_stored_release(folders, federation):
    [old], new = folders.glob("site-a/jobs/*/release.1.safetensors"), folders / "b.safetensors"
    write_npz(federation.root / "b.npz", stripes((300, 300, 300)))
    federation.client("b", "--release-to", new)
    result = folders / "mixed/result.json"
    invoke(
        "aggregate", old, new, *SERVER, f"data.test={federation.root / 'test.npz'}", "--out", result.parent
    )
    assert [client["status"] for client in json.loads(result.read_text())["clients"]] == ["ok", "ok"]
    assert json.loads(result.read_text())["accuracy"] > 0.9


def test_a_stored_server_kit_serves_its_own_job(federation):
    with federation.serving() as outcome:
        for name in "ab":
            assert "differs" not in federation.client(name)
        assert [client.status for client in outcome.result(60).clients] == ["ok", "ok"]


def test_the_command_that_provisioned_stored_kits_finds_its_work_done(folders):
    facts = "data.classes=top,middle,bottom", "data.size=9x8", "data.channels=1"
    address = "--host", "127.0.0.1", "--port", 8443, "--sites", "a,b"
    before = sorted(folders.glob("kits/**/*"))
    invoke("provision", "kits", *facts, *SITES, *SERVER, *address)
    assert sorted(folders.glob("kits/**/*")) == before
