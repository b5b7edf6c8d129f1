"""A federation with no network: releases as files."""

import json

import numpy as np
import pytest
import safetensors.torch

from fedgen import FedgenError
from fedgen.data.readers.npz import read_npz
from fedgen.release import open_release
from tests.deployment.federation import Federation, invoke
from tests.helpers import QUICK, make_release, stripes, words, write_stripes

SERVER = words({key: value for key, value in QUICK.items() if key.startswith(("sampling", "classifier"))})


def clients(run):
    return {one["name"]: one["status"] for one in json.loads((run / "result.json").read_text())["clients"]}


def test_a_site_joins_late_and_another_withdraws_without_retraining(tmp_path):
    federation, test = Federation(tmp_path), f"data.test={tmp_path / 'test.npz'}"
    a, b, c = (tmp_path / "sent" / f"{name}.safetensors" for name in "abc")
    for path in (a, b):
        federation.client(path.stem, "--release-to", path)
    assert "Accuracy: " in invoke("aggregate", tmp_path / "sent", *SERVER, test, "--out", tmp_path / "first")
    federation.client("c", "--release-to", c)
    with pytest.raises(FedgenError, match="a run of other releases"):
        invoke("aggregate", a, c, *SERVER, test, "--out", tmp_path / "first")
    invoke("aggregate", tmp_path / "first", a, c, *SERVER, "--out", tmp_path / "all")
    invoke("aggregate", a, c, *SERVER, test, "--out", tmp_path / "without")
    assert [list(clients(tmp_path / run)) for run in ("first", "all", "without")] == [
        *(["a", "b"], ["a", "b", "c"], ["a", "c"])
    ]
    assert json.loads((tmp_path / "without/result.json").read_text())["accuracy"] > 0.9
    assert "In all: ε=10, δ=1e-05 for each person that" in invoke("privacy", "show", a)

    federation.client("a", "--release-to", tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == a.read_bytes()
    with pytest.raises(FedgenError, match="will not overwrite"):
        federation.client("a", "--release-to", b)
    assert len(federation.ledger("a").charges()) == 1


def test_a_release_that_was_deleted_at_the_site_costs_again(tmp_path):
    federation = Federation(tmp_path, ["a"])
    federation.client("a", "--release-to", tmp_path / "first")
    next(federation.ledger("a").folder.rglob("release.*")).unlink()
    with pytest.raises(FedgenError, match="already in the ledger"):
        federation.client("a", "--release-to", tmp_path / "second")


def test_bad_files_are_named_and_left_out(tmp_path):
    good = [make_release(tmp_path / name, stripes(), name=name).path for name in "ab"]
    other = make_release(tmp_path / "c", stripes(), {"privacy.epsilon": 5}, name="c").path
    (tmp_path / "cut").write_bytes(good[0].read_bytes()[:-1])
    said = invoke("aggregate", *good, other, tmp_path / "cut", *SERVER, "--out", tmp_path / "run")
    assert "other settings for 'privacy'" in said
    assert clients(tmp_path / "run") == {"a": "ok", "b": "ok", "c": "rejected", "cut": "rejected"}

    twin = make_release(tmp_path / "twin", stripes(), name="a").path
    for arguments, cause in [
        ((good[0], twin), "both come from the site a"),
        ((good[0], other), "disagree evenly about 'privacy.epsilon'"),
        ((*good, "privacy.epsilon=1"), "were made with privacy.epsilon=10"),
        ((tmp_path / "cut",), "no usable release"),
        ((tmp_path / "none",), "does not exist"),
    ]:
        with pytest.raises(FedgenError, match=cause):
            invoke("aggregate", *arguments, "--out", tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_a_site_cannot_claim_all_the_samples(tmp_path):
    for name, counts in {"a": (300, 0, 0), "b": (0, 300, 0), "c": (0, 0, 300)}.items():
        make_release(tmp_path / f"{name}.safetensors", stripes(counts), name=name)
    liar = open_release(tmp_path / "c.safetensors")
    tensors = liar.tensors("")
    tensors["counts"][2] = 1e9
    safetensors.torch.save_file(tensors, liar.path, {"fedgen": liar.metadata.model_dump_json()})
    invoke(
        "aggregate",
        *tmp_path.glob("*.safetensors"),
        *SERVER,
        "sampling.balance=false",
        "--out",
        tmp_path / "run",
    )
    counts = read_npz(tmp_path / "run/synthetic.npz").counts()
    assert counts / counts.sum() == pytest.approx(np.array([1, 1, 5]) / 7, abs=0.02)


def test_the_exported_shares_are_those_of_a_simulation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, split = write_stripes(tmp_path / "all.npz"), ("partition.clients=2", "partition.alpha=1")
    preview = invoke("run", f"data.source={source}", *split, "--dry-run")
    for index in range(2):
        invoke("data", source, *split, "--client", index, "--export", f"{index}.npz")
        assert f"client-{index} {len(read_npz(tmp_path / f'{index}.npz'))} " in " ".join(preview.split())
    with pytest.raises(FedgenError, match="from 0 to 1"):
        invoke("data", source, *split, "--client", 2)
