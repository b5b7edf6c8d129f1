"""Consent, charges and faults of sites that share their noise: by file, and over gRPC."""

import json
import shutil

import pytest

from fedgen import files
from fedgen.data.readers.npz import write_npz
from fedgen.errors import FedgenError
from fedgen.federation.kits import read_site_kit
from fedgen.federation.site import Site
from fedgen.federation.transport import CHECKING, Code, Connection
from fedgen.release import open_release
from tests.deployment.federation import Federation, invoke, wait_until
from tests.helpers import stripes
from tests.sharing.helpers import Consortium


@pytest.fixture
def sites(tmp_path):
    started = Consortium(tmp_path)
    yield started
    started.end_processes()


def status(run):
    if not (run / "config.yaml").exists():
        return {}
    return {one["name"]: one["status"] for one in json.loads(invoke("status", run, "--json"))["sites"]}


def test_every_kit_prints_one_roster_and_a_repeat_changes_nothing(sites):
    [fingerprint] = {sites.consent(name)[1] for name in "abc"}
    for kit in (sites.kit("a"), sites.kits, sites.kits / "server"):
        assert fingerprint in (said := invoke("roster", kit)) and "2 of the 3 sites" in said
    before = (sites.kit("a") / "roster.json").read_bytes()
    sites.fix("cab")
    assert (sites.kit("a") / "roster.json").read_bytes() == before
    assert "weaker against any one of them" in sites.fix("abc", "privacy.honest=3")
    assert sites.consent("a")[1] != fingerprint and "3 of the 3" in sites.fix("abc", "--new-job")


def test_a_site_takes_part_only_with_its_owners_consent_to_that_roster(sites):
    out = ("--release-to", sites.root / "a.safetensors")
    for more, cause in (((), "compare the fingerprint"), (("--roster", "0" * 64), "not the one that")):
        with pytest.raises(FedgenError, match=cause):
            sites.client("a", *more, *out)
    with pytest.raises(FedgenError, match="all 64 digits"):
        sites.client("a", "--roster", sites.consent("a")[1][:16], *out)
    said = " ".join(sites.client("a", *sites.consent("a"), "--check", *out).split())
    for words in ("trusts 'b', 'c' for the rest", "charged when it is written", "if all other sites collude"):
        assert words in said
    (sites.kit("a") / "roster.json").unlink()
    with pytest.raises(FedgenError, match=r"no roster\.json"):
        sites.client("a", *out)
    assert sites.charges("a") == [0]


def test_a_key_that_the_coordinator_may_know_cannot_take_part(sites, tmp_path):
    invoke("provision", sites.kits, "--add", "d")
    with pytest.raises(FedgenError, match="may know the key of 'd'"):
        sites.fix("abd")
    with pytest.raises(FedgenError, match="never holds"):
        Federation(tmp_path / "other", changes={"privacy.noise": "shared"})
    # The coordinator runs `fedgen request` itself, and sends the site all of that folder.
    shutil.rmtree(sites.ledger("a").folder)
    with pytest.raises(FedgenError, match="nothing shows that this site's key was made here"):
        sites.write("a")


@pytest.mark.parametrize("trace", ["own-keys", "rosters"])
def test_two_sites_of_a_roster_do_not_share_a_budget(trace, sites):
    sites.write("b", "--check")
    shutil.copytree(sites.ledger("b").folder / trace, sites.ledger("a").folder / trace, dirs_exist_ok=True)
    with pytest.raises(FedgenError, match="also serves 'b'"):
        sites.write("a")


def test_a_renewed_key_needs_a_new_roster(sites):
    consent = sites.consent("a")
    assert "fix it anew" in sites.sign("a")
    with pytest.raises(FedgenError, match="do not agree to it"):
        sites.consent("a")
    with pytest.raises(FedgenError, match="does not list this site with its key"):
        sites.write("a", *consent)
    sites.fix("abc")
    assert open_release(sites.write("a")).metadata.sharing.roster == sites.consent("b")[1]


def test_files_of_a_roster_and_a_late_site_give_a_model_and_a_statement(sites):
    sites.sign("d")
    paths = [
        sites.write("a", "--epsilon", 5),
        sites.write("b"),
        sites.write("c"),
        sites.write("d", "--roster", "none"),
    ]
    out = sites.root / "run"
    invoke("aggregate", *paths, f"data.test={sites.root / 'test.npz'}", "sampling.count=2000", "--out", out)
    result = json.loads((out / "result.json").read_text())
    assert result["accuracy"] > 0.9 and result["rosters"][0]["sites"] == ["a", "b", "c"]
    page = sites.root / "page.html"
    assert "if all other sites collude" in invoke("privacy", "show", sites.ledger("b").folder, "--html", page)
    assert "only if at least 2 of them" in page.read_text() and "k times as far" in page.read_text()
    assert sites.ledger("d").charges()[0].cost.sharing is None


def test_a_site_answers_a_run_once(sites):
    first = sites.write("a", cap=100).read_bytes()
    write_npz(sites.root / "a.npz", stripes(seed=7))
    assert sites.write("a", to="again", cap=100).read_bytes() == first

    shutil.rmtree(sites.ledger("a").folder / "jobs")
    with pytest.raises(FedgenError, match="would reveal their difference"):
        sites.write("a", "--start-over", to="second", cap=100)
    # Either note suffices, and so does the ledger.
    (sites.kit("a") / "used.json").unlink()
    [beside_key], [at_home] = (
        folder.glob("**/" + "?" * 32) for folder in (sites.kit("a"), sites.ledger("a").folder)
    )
    records = {path: path.read_bytes() for path in (beside_key, at_home, sites.ledger("a").path)}
    for kept, content in records.items():
        for path in records:
            path.unlink(missing_ok=True)
        kept.write_bytes(content)
        with pytest.raises(FedgenError, match="must start a new job"):
            sites.write("a", "--start-over", to="second", cap=100)

    sites.fix("abc", "--new-job")
    assert sites.write("a", to="second", cap=100).read_bytes() != first and sites.charges("a") == [2]


@pytest.mark.parametrize("stopped", ["before it is stored", "before it is noted"])
def test_an_interrupted_site_finishes_with_one_charge_and_only_with_its_images(stopped, sites, monkeypatch):
    write_bytes, train = files.write_bytes, Site._train

    def interrupt(*arguments, **named):
        if not isinstance(arguments[0], Site) and arguments[0].parent.name != "answered":
            return write_bytes(*arguments, **named)
        if isinstance(arguments[0], Site):
            train(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(*((Site, "_train") if "stored" in stopped else (files, "write_bytes")), interrupt)
        assert not sites.write("a").exists()
    if "stored" in stopped:
        data = sites.root / "a.npz"
        kept = data.read_bytes()
        write_npz(data, stripes(seed=7))
        with pytest.raises(FedgenError, match="must start a new job"):
            sites.write("a", "--start-over", cap=100)
        data.write_bytes(kept)
    assert sites.write("a").exists() and sites.charges("a") == [1]


def test_a_kit_of_other_settings_stops_before_it_spoils_the_sum(sites):
    manifest = json.loads((sites.kit("a") / "kit.json").read_text())
    manifest["job"]["seed"] = 5
    (sites.kit("a") / "kit.json").write_text(json.dumps(manifest))
    with pytest.raises(FedgenError, match="for other settings than this kit's"):
        sites.write("a")
    assert sites.charges("a") == [0]


def test_nobody_pays_until_all_are_ready_and_a_lost_site_leaves_clear_choices(sites):
    run = sites.root / "run"

    def start(name):
        return sites.start(*sites.client_words(name, *sites.consent(name)))

    with sites.serving() as outcome:
        a, b = start("a"), start("b")
        with pytest.raises(FedgenError, match="--max-epsilon 1"):
            sites.client("c", *sites.consent("c"), cap=1)
        wait_until(lambda: status(run) == {"a": "ready", "b": "ready", "c": "connected"})
        assert "Awaited: 'c'" in invoke("status", run)
        wait_until(lambda: any("c refused the job" in text for text in sites.notices))
        assert "once the server says that all" in sites.client("c", *sites.consent("c"), "--check")
        # A site that was ready and has gone no longer counts.
        b.kill()
        wait_until(lambda: status(run)["b"] != "ready")
        with Connection(read_site_kit(sites.kit("c"))) as c:

            def says_it_is_ready():
                if (task := c.poll()).turn[1] == CHECKING:
                    c.answer(task.id, Code.READY)
                return status(run)

            wait_until(lambda: says_it_is_ready()["c"] == "ready")
            assert sites.charges("abc") == [0, 0, 0] and not outcome.done()
            b = start("b")
            wait_until(lambda: says_it_is_ready()["b"] == "ok")
        assert (a.wait(60), b.wait(60)) == (0, 0)
        wait_until(lambda: status(run)["a"] == "ok")
    assert sites.charges("abc") == [1, 1, 0]
    assert "spent at 'a', 'b'" in " ".join(invoke("status", run).split())

    sites.fix("ab")
    with (
        sites.serving("server.deadline=1") as outcome,
        pytest.raises(FedgenError, match="lacks the upload of 'c'"),
    ):
        outcome.result(60)
    assert any("needs a new --out" in text for text in sites.notices)
    sites.fix("abc")
    with pytest.raises(FedgenError, match="over the network"):
        sites.write("a", cap=100)
    assert not (run / "result.json").exists() and sites.charges("abc") == [1, 1, 0]


def test_four_processes_and_a_late_site_finish_after_kills_with_one_charge_each(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    sites, run = Consortium(tmp_path, "abcd"), tmp_path / "run"

    def server():
        return sites.start("server", sites.kits / "server", "--out", run, "--stay")

    def start(name):
        return sites.start(*sites.client_words(name, *sites.consent(name)))

    def replaced(process, anew):
        process.kill()
        process.wait()
        return anew()

    try:
        coordinator, clients = server(), {name: start(name) for name in "abc"}
        wait_until(lambda: list(status(run).values()).count("ready") == 3)
        coordinator = replaced(coordinator, server)
        clients["d"] = start("d")
        wait_until(lambda: sites.charges("a") == [1])
        clients["a"] = replaced(clients["a"], lambda: start("a"))
        wait_until(lambda: any(run.glob("releases/*")))
        coordinator = replaced(coordinator, server)
        for process in clients.values():
            assert process.wait(120) == 0, process.log()
        wait_until(lambda: "The run is finished" in coordinator.log())
        sites.sign("e")
        coordinator = replaced(coordinator, server)
        wait_until(lambda: "Serving" in coordinator.log())
        sites.client("e")
        wait_until(lambda: "The run is finished" in coordinator.log())
    finally:
        sites.end_processes()
    result = json.loads((run / "result.json").read_text())
    assert [one["status"] for one in result["clients"]] == ["ok"] * 5 and result["accuracy"] > 0.9
    assert len(result["rosters"][0]["sites"]) == 4 and sites.charges("abcde") == [1] * 5


def test_a_roster_joins_a_run_that_began_with_local_noise(tmp_path):
    sites = Consortium(tmp_path, "a", {"privacy.noise": "local"})
    with sites.serving() as outcome:
        with pytest.raises(FedgenError, match="asks this site for local noise"):
            sites.client("a", "--roster", "0" * 64)
        sites.client("a")
        outcome.result(60)
    sites.sign("bc")
    sites.fix("bc")
    with sites.serving() as outcome:
        late = [
            sites.start(*sites.client_words(name, *sites.consent(name), "--timeout", 20)) for name in "bc"
        ]
        assert [one.wait(60) for one in late] == [0, 0]
        assert len(outcome.result(60).used) == 3 and sites.charges("abc") == [1, 1, 1]
