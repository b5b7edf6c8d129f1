"""A federation that was stored under revision 2 of the method, with no `privacy.unit` or `data.group` given.

`scans` has DICOM files with a PatientID, four images a patient, and copies under other names.

| Site | Data | Its ledger |
|---|---|---|
| north | `scans` | the run `first`, finished; the run `second` at ε=8, charged and with a checkpoint |
| south | `south.npz`, which names nobody | the run `first`, finished |
| west, which is revoked | `scans` | a job for `--release-to`, charged and with a checkpoint |

`first-unanswered` is the folder of `first` from before any site had answered. The `--max-epsilon` of north
and west leaves no room for another charge.
"""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fedgen
from fedgen.federation import messages
from tests.deployment.federation import Federation, invoke

SITES = "north", "south", "west"
PATIENCE = "--timeout", 60


def read_json(path):
    return json.loads(Path(path).read_text())


def jobs(site):
    return json.loads(invoke("privacy", "show", site, "--json"))["jobs"]


def sent_by(site, run="first"):
    return Path(run, "releases", f"{site}.safetensors").read_bytes()


def job_folder(site, order):
    """Where the stored format keeps an order's checkpoint and release."""
    text = json.dumps(order, separators=(",", ":"))
    return Path(site, "jobs", hashlib.sha256(text.encode()).hexdigest()[:32])


@pytest.fixture
def federation(recorded, tmp_path):
    """The stored kits with new keys, and a free port.

    A federation's id is a hash of its authority's certificate, so the stored files get the new id. They are
    changed as text, and so keep their format.
    """
    federation = Federation(tmp_path, SITES)
    for path in (*federation.kits.rglob("*.crt"), *federation.kits.rglob("*.key")):
        shutil.copy(path, "kits" / path.relative_to(federation.kits))
    old = read_json("kits/server/sites.json")
    new = read_json(federation.kits / "server/sites.json")
    for site in SITES:
        for order in (charge["order"] for charge in read_json(f"{site}/ledger.json")["charges"]):
            job_folder(site, order).rename(job_folder(site, order | {"federation": new["federation"]}))
    changes = {old["allowed"][site]: new["allowed"][site] for site in old["allowed"]} | {
        old["federation"]: new["federation"],
        old["federation"][:16]: new["federation"][:16],
        '"port": 48443': f'"port": {federation.port}',
    }
    for path in (*Path("kits").rglob("*.json"), *Path().glob("*/ledger.json"), *Path().glob("*/config.yaml")):
        text = path.read_text()
        for before, after in changes.items():
            text = text.replace(before, after)
        path.write_text(text)
    federation.kits = Path.cwd() / "kits"
    return federation


def assert_finished_under_the_old_charge(site, before, release):
    *earlier, now = jobs(site)
    assert earlier == before[:-1]
    assert (before[-1]["released"], now["released"]) == (0, 1)
    assert now["sha256"] == [hashlib.sha256(release).hexdigest()]
    assert all(now[key] == before[-1][key] for key in ("job", "time", "unit", "delta"))
    assert now["epsilon"] == pytest.approx(before[-1]["epsilon"], rel=1e-2)
    assert not list(Path(site).rglob("checkpoint*"))


def test_a_stored_ledger_shows_what_it_spent(recorded):
    assert "In all: ε=18, δ=2e-05 for each record" in invoke("privacy", "show", "north")
    assert [job["released"] for job in jobs("north")] == [1, 0]


def test_an_unfinished_job_finishes_under_its_old_charge_beside_a_site_that_is_new_to_it(
    recorded, federation
):
    before = jobs("north")
    with federation.serving("privacy.epsilon=8", "denoiser.steps=6", out=Path.cwd() / "second") as outcome:
        assert "costs nothing more" in invoke(*recorded.words("north"), "--check", *PATIENCE)
        assert "Charged" not in invoke(*recorded.words("north"), *PATIENCE)
        assert "Charged" in invoke(*recorded.words("south"), *PATIENCE)
        result = outcome.result(120)
    assert_finished_under_the_old_charge("north", before, sent_by("north", "second"))
    assert [client.status for client in result.clients] == ["ok", "ok", "revoked"]


def test_an_unfinished_release_file_finishes_under_its_old_charge_and_joins_stored_releases(
    recorded, federation
):
    before = jobs("west")
    assert "Charged" not in invoke(*recorded.words("west"))
    assert_finished_under_the_old_charge("west", before, Path("west.safetensors").read_bytes())
    invoke(
        "aggregate", "first", "west.safetensors", "sampling.count=2000", "data.test=test.npz", "--out", "all"
    )
    result = read_json("all/result.json")
    assert [client["status"] for client in result["clients"]] == ["ok"] * 3
    assert result["accuracy"] > 0.75


def test_an_unfinished_job_still_refuses_other_images(recorded, federation):
    shutil.rmtree("scans/dress")
    with pytest.raises(fedgen.FedgenError, match="not those of the unfinished job"):
        invoke(*recorded.words("west"))


def test_stored_releases_are_sent_again_as_they_are_at_no_charge(recorded, federation):
    before = {site: jobs(site) for site in ("north", "south")}
    with federation.serving(out=Path.cwd() / "first-unanswered") as outcome:
        for site in before:
            assert "differs" not in invoke(*recorded.words(site), *PATIENCE)
        outcome.result(120)
    for site in before:
        assert sent_by(site, "first-unanswered") == sent_by(site)
        assert jobs(site) == before[site]


@pytest.fixture
def older_server(federation, monkeypatch):
    """It sends the job as the kits hold it, which is in the earlier format."""
    job = json.dumps(read_json("kits/sites/north/kit.json")["job"]).encode()
    job_message = messages.job_message
    monkeypatch.setattr(
        messages, "job_message", lambda node, request: job_message(node, replace(request, job=job))
    )
    return federation


def test_an_older_server_gets_a_stored_release_again(recorded, older_server):
    before = jobs("south")
    with older_server.serving(out=Path.cwd() / "first-unanswered"):
        invoke(*recorded.words("south"), *PATIENCE)
    assert sent_by("south", "first-unanswered") == sent_by("south")
    assert jobs("south") == before


@pytest.mark.parametrize("options", [(), ("--check",)])
def test_an_older_server_with_a_new_job_must_be_upgraded_before_anything_is_charged(
    recorded, older_server, options
):
    before = jobs("south")
    with older_server.serving(), pytest.raises(fedgen.FedgenError, match="coordinator to upgrade"):
        invoke(*recorded.words("south"), *options, *PATIENCE)
    assert jobs("south") == before


@pytest.mark.parametrize("site", ["north", "south"])
def test_a_stored_release_is_written_to_a_file_as_it_is_at_no_charge(recorded, federation, site):
    before = jobs(site)
    invoke(*recorded.words(site), "--release-to", "again.safetensors")
    assert Path("again.safetensors").read_bytes() == sent_by(site)
    assert jobs(site) == before


def test_a_stored_kit_notices_that_its_ledger_is_lost(recorded, federation):
    shutil.rmtree("south")
    with pytest.raises(fedgen.FedgenError, match="its ledger is not in"):
        invoke(*recorded.words("south"), "--release-to", "again.safetensors")


def test_a_finished_server_offers_its_stored_classifier_again(recorded, federation):
    """The new files replace those of the earlier fetch."""
    fetched = Path(recorded.paths["fetched"])
    logits = fedgen.load(fetched)(images := torch.rand(4, 1, 8, 8))
    accuracy = read_json("first/result.json")["accuracy"]
    with federation.serving(out=Path.cwd() / "first") as outcome:
        assert "Charged" not in invoke(*recorded.words("south"), *PATIENCE)
        printed = invoke(*recorded.words("north"), "--fetch", fetched, *PATIENCE)
        assert outcome.result(120).accuracy == accuracy
    assert any("finished already" in notice for notice in federation.notices)
    assert "beside it north.latents.safetensors, north.onnx, north.html" in " ".join(printed.split())
    assert torch.equal(fedgen.load(fetched)(images), logits)


def test_the_command_that_provisioned_stored_kits_finds_its_work_done(recorded):
    before = {path: path.read_bytes() for path in Path("kits").rglob("*.*")}
    invoke(*recorded.words("provision"))
    assert {path: path.read_bytes() for path in Path("kits").rglob("*.*")} == before
