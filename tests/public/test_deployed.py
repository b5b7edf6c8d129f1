"""A bundle's way to real sites. Each has a cache of its own, as on another machine."""

import json
import os
import shutil

import pytest
import torch

import fedgen
from fedgen.config.limits import Limits
from fedgen.federation.policy import Refusal
from fedgen.federation.site import Site
from fedgen.federation.transport.downloads import Downloads
from fedgen.files import cache_folder
from fedgen.public import store
from fedgen.public.bundle import read_bundle, write_bundle
from fedgen.runs.checks import checked_release
from tests.deployment.federation import Federation, invoke
from tests.helpers import command, make_release, settings_for, stripes, words

SHORT = {"denoiser.steps": 2, "sampling.steps": 5}


def test_a_site_fetches_the_bundle_once_checks_it_and_keeps_it(bundle, tmp_path, monkeypatch):
    federation = Federation(tmp_path, ["a"], SHORT | {"public.bundle": bundle})
    shutil.rmtree(cache_folder())
    environment, offer = os.environ | {"FEDGEN_CACHE": str(tmp_path / "site-cache")}, Downloads.offer
    said = []
    for out in ("wrong", "first", "second"):
        with monkeypatch.context() as patch:
            if out == "wrong":
                patch.setattr(
                    Downloads, "offer", lambda hub, name, _: offer(hub, name, tmp_path / "test.npz")
                )
            with federation.serving(out=out) as outcome:
                said.append(command(*federation.client_words("a", "--timeout", 60, cap=20), env=environment))
                assert (outcome.exception(120) is None) == (out != "wrong")
    assert [ran.returncode for ran in said] == [2, 0, 0]
    assert "another bundle than its job names" in said[0].stderr
    assert ["Fetched the public bundle" in ran.stderr for ran in said] == [False, True, False]
    assert len(federation.ledger("a").charges()) == 2
    assert [path.read_bytes() for path in (tmp_path / "site-cache/bundles").iterdir()] == [
        (bundle / store.FILE).read_bytes()
    ]
    assert outcome.result().accuracy > 0.9


def test_releases_as_files_need_a_copy_at_each_end(bundle, tmp_path):
    federation, sent = (
        Federation(tmp_path, ["a"], SHORT | {"public.bundle": bundle}),
        tmp_path / "a.safetensors",
    )
    shutil.rmtree(cache_folder())
    with pytest.raises(Refusal, match="give a copy as"):
        federation.client("a", "--release-to", sent)
    federation.client("a", f"public.bundle={bundle}", "--release-to", sent)
    shutil.rmtree(cache_folder())
    server = (*words({"sampling.count": 60, "sampling.steps": 5}), "--out", tmp_path / "run")
    with pytest.raises(fedgen.FedgenError, match="not on this machine"):
        invoke("aggregate", sent, *server)
    invoke("aggregate", sent, f"public.bundle={bundle}", *server)
    assert json.loads((tmp_path / "run/result.json").read_text())["samples"] > 50


def test_a_release_of_another_bundle_is_refused(bundle, tmp_path):
    changes = SHORT | {"public.bundle": store.add(bundle)}
    release = make_release(tmp_path / "release", stripes(), changes)
    other = settings_for(stripes(), changes | {"public.bundle": "sha256:" + "0" * 64}).job()
    with pytest.raises(fedgen.FedgenError, match="other settings for 'public'"):
        checked_release(release.path, "site", other)


def test_a_site_refuses_a_job_that_names_a_file_or_too_large_a_bundle(bundle):
    rapid = {"public.bundle": store.add(bundle), "public.tune": "adapters", "prior.enabled": False}
    job = settings_for(stripes(), rapid).job()
    site = Site("a", stripes(), limits=Limits(max_epsilon=10, max_parameters=100_000))
    with pytest.raises(Refusal, match="schema"):
        site.read_job(job.model_dump_json().replace(job.public.bundle, str(bundle)).encode())
    with pytest.raises(Refusal, match="--max-parameters"):
        site.answer("job", job)


@pytest.mark.parametrize("value", [torch.nan, 1e20])
def test_a_site_refuses_a_bundle_with_values_beyond_the_bound(bundle, tmp_path, value):
    opened = read_bundle(bundle / store.FILE)
    networks = opened.networks(torch.device("cpu"))
    networks.denoiser.unet.conv_in.bias[0] = value
    write_bundle(tmp_path / "broken", opened.manifest, networks, opened.base)
    with pytest.raises(Refusal, match="absurdly large"):
        Site("a", stripes()).cost(
            settings_for(stripes(), {"public.bundle": store.add(tmp_path / "broken")}).job()
        )
