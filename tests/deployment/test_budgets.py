"""Ordinary slips cost a site nothing, and one record does not keep it away. Every command is a process."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from fedgen import files
from fedgen.data.readers.npz import write_npz
from fedgen.release import open_release
from tests.data.helpers import encoded, written
from tests.deployment.federation import Federation, wait_until
from tests.helpers import NO_DENOISER, SMALL_PRIOR, command, stripes

JOB = SMALL_PRIOR | {**NO_DENOISER, "classifier.kind": "linear", "classifier.epochs": 1}


@pytest.fixture
def federation(tmp_path):
    started = Federation(tmp_path, ["a"], JOB)
    yield started
    started.end_processes()


def printed(*arguments, status=0):
    ran = command(*arguments)
    assert ran.returncode == status, ran.stderr
    return ran.stdout + ran.stderr


def test_a_late_site_is_turned_away_until_the_server_is_restarted(federation, tmp_path):
    run, kit = tmp_path / "run", federation.kits / "server"
    assert "has only 1 site" in printed("server", kit, "server.quorum=2", "--out", run, status=2)
    server = federation.start("server", kit, "--out", run, "--stay")
    printed(
        *federation.client_words("a", "--release-to", tmp_path / "by-hand")
    )  # and then it connects after all
    printed(*federation.client_words("a", "--fetch", tmp_path / "first"))
    assert re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", server.log())

    printed("provision", federation.kits, "--add", "b")
    for flags in (["--check"], []):
        assert "finished collecting without" in printed(*federation.client_words("b", *flags), status=2)
    assert federation.ledger("b").charges() == ()
    federation.end_processes()

    server = federation.start("server", kit, "--out", run)
    wait_until(lambda: "Serving" in server.log())
    wait_until(lambda: json.loads(printed("status", run, "--json"))["stage"] == "collecting")
    (tmp_path / "second.html").write_text("the site's own page")
    printed(*federation.client_words("b", "--epsilon", 3, "--fetch", tmp_path / "second", cap=3))
    printed(*federation.client_words("a", "--fetch", tmp_path / "first"))
    assert server.wait(60) == 0
    assert files.sha256(tmp_path / "first") == files.sha256(run / "classifier.safetensors")
    for end in (".latents.safetensors", ".onnx", ".html"):
        assert files.sha256(tmp_path / f"first{end}") == files.sha256(run / f"classifier{end}")
    assert (tmp_path / "second.html").read_text() == "the site's own page"
    result = json.loads((run / "result.json").read_text())
    stated = [one["epsilon"] for one in (*result["clients"], result)]
    assert stated == pytest.approx([10, 3, 10], rel=0.01)
    assert re.search(r"finished; the server is not running.*\bb +ok", printed("status", run), re.DOTALL)
    assert "ε=10" in printed("privacy", "show", tmp_path / "second")

    assert "pay for again" in printed("server", kit, "privacy.epsilon=5", "--out", run, status=2)
    told = printed(*federation.client_words("a", "--timeout", 0), status=2)
    assert "paid for and kept as" in told and "fedgen aggregate" in told
    assert [len(federation.ledger(name).charges()) for name in "ab"] == [1, 1]


def test_weak_data_is_not_charged_unless_the_owner_insists(federation, tmp_path):
    images = stripes((3, 2, 2))
    write_npz(tmp_path / "a.npz", images)
    words = federation.client_words("a", "--release-to", tmp_path / "release")
    assert "only 7 training images" in printed(*words, status=2)
    images = stripes((20, 20, 20))
    np.savez(tmp_path / "a.npz", images=images.images.astype(np.uint16) * 16, labels=images.labels)
    assert "60 of the 60 images" in printed(*words, status=2)
    assert federation.ledger("a").charges() == ()
    assert "Charged" in printed(*words, "--allow-weak-data")


def test_a_site_that_the_class_list_empties_answers_if_its_owner_insists(federation, tmp_path):
    write_npz(tmp_path / "a.npz", replace(stripes(), classes=("x", "y", "z")))
    told = printed(*federation.client_words("a", "--release-to", tmp_path / "release", "--allow-weak-data"))
    assert "600 of the 600 images are left out" in told
    assert open_release(tmp_path / "release").tensor("counts").abs().max() < 100


def test_a_rare_label_and_a_person_called_test_are_left_out(tmp_path):
    federation = Federation(tmp_path, ["a"], JOB | {"privacy.unit": "group"})
    names = [*(f"p{at}/top/{at % 2}.png" for at in range(20)), "q/rare/1.png", "test/top/1.png"]
    written(tmp_path / "scans", dict.fromkeys(names, encoded(stripes().images[0, ..., 0])))
    more = ["data.group=1", "--data", tmp_path / "scans", "--release-to", tmp_path / "release"]
    told = printed(*federation.client_words("a", *more))
    assert "q/rare/1.png, are left out" in told and "test/top/1.png" in told and "Charged" in told


def test_the_statement_lists_what_left_the_site(federation, tmp_path):
    printed(*federation.client_words("a", "--release-to", release := tmp_path / "release"))
    printed("privacy", "show", federation.ledger("a").folder, "--html", page := tmp_path / "page.html")
    text, [charge] = page.read_text(), federation.ledger("a").charges()
    assert files.sha256(release) in text and charge.time in text and "one image with its label" in text
    assert all(f"<code>{name}</code>" in text for name in open_release(release).shapes)


def test_a_key_stays_at_its_site_and_a_renewal_ends_the_old_certificate(federation, tmp_path):
    own, answer = tmp_path / "own", federation.kit("b")

    def certify(*name):
        printed("request", own, *name)
        printed("provision", federation.kits, "--sign", own / "b.csr")
        assert sorted(path.name for path in answer.iterdir()) == ["ca.crt", "kit.json", "site.crt"]

    def check(status):
        words = federation.client_words("b", "--check", "--timeout", 20)
        return printed(words[0], own, *words[2:], status=status)

    def install():
        written(own, {path.name: path.read_bytes() for path in answer.iterdir()})

    federation.start("server", federation.kits / "server", "--out", tmp_path / "run")
    certify("--name", "b")
    install()
    assert "Ready" in check(0)
    key = (own / "site.key").read_bytes()
    certify()
    assert "Ready" not in check(2)
    install()
    assert "Ready" in check(0)
    assert (own / "site.key").read_bytes() != key
