import json
import math
import os
import runpy
import shutil
import subprocess
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
from typer.testing import CliRunner

import fedgen
from fedgen import release
from fedgen.cli import app
from fedgen.config.limits import Limits
from fedgen.config.loading import any_job, load_settings, to_yaml
from fedgen.config.settings import Job
from fedgen.federation.policy import Refusal
from fedgen.federation.site import Site
from fedgen.formatting import setting
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.plan import make_plan
from tests.helpers import QUICK, command, settings_for, stripes, words, write_stripes


def test_the_worked_example_installs_and_runs(tmp_path):
    install = [
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        tmp_path / "packages",
    ]
    subprocess.run([sys.executable, "-m", "pip", *install, "strategies/class-means"], check=True)
    given = QUICK | {"data.source": write_stripes(tmp_path / "data.npz"), "strategy": "class-means"}
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "packages")}
    done = command("run", *words(given), "options.speckle=0.1", "--out", tmp_path / "run", env=environment)
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert (result["strategy"], result["private"]) == ("class-means", True)
    assert result["accuracy"] > 0.9
    assert load_settings(tmp_path / "run/config.yaml").options == {"speckle": 0.1}
    # The classifier outlives the package that made it.
    assert len(fedgen.load(tmp_path / "run").classes) == 3


def test_an_unknown_strategy_is_refused_with_the_nearest_name():
    with pytest.raises(fedgen.FedgenError, match="did you mean 'fedavg'"):
        fedgen.run({"strategy": "fedavrg"})


OPTIONS = {"count": 3, "rate": 1.0, "small": 1e-7, "mode": "fast", "on": True, "off": False, "none": None}


def typed(options):
    return {name: (value, type(value)) for name, value in options.items()}


def test_options_keep_their_types_through_words_files_and_jobs(tmp_path):
    given = ["strategy=Mine:NEW", *(f"options.{name}={setting(value)}" for name, value in OPTIONS.items())]
    (tmp_path / "config.yaml").write_text(to_yaml(settings := load_settings(None, given)))
    sent = Job.model_validate_json(any_job(settings).model_dump_json())
    for holder in (settings, load_settings(tmp_path / "config.yaml"), sent):
        assert (holder.strategy, typed(holder.options)) == ("Mine:NEW", typed(OPTIONS))


@pytest.mark.parametrize("name", ["class-means", "own"])
def test_an_installed_plug_ins_whole_numbers_are_hashed_as_they_were_released(name):
    job = any_job(load_settings({"strategy": name, "options": {"a": 1, "b": "2", "c": True}}))
    assert '"options":{"a":1.0,"b":2.0,"c":1.0}' in job.model_dump_json()
    with pytest.raises(fedgen.FedgenError, match=r"options\.path cannot be"):
        load_settings({"strategy": "class-means", "options.path": "/etc/passwd"})


@pytest.mark.parametrize("value", [[1, 2], math.inf, "x" * 501])
def test_an_option_is_one_scalar(value):
    with pytest.raises(fedgen.FedgenError, match=r"(?s)options\.a cannot be.*one finite number"):
        load_settings({"strategy": "mine:NEW", "options.a": value})


@pytest.fixture
def config(tmp_path, monkeypatch):
    shutil.copy("strategies/class-means/class_means.py", tmp_path / "speckles.py")
    monkeypatch.chdir(tmp_path)
    return QUICK | {"data.source": str(write_stripes(tmp_path / "data.npz"))}


def test_a_module_in_the_working_folder_is_imported_only_by_who_names_it(config):
    done = command("run", *words(config), "strategy=speckles:STRATEGY", "--out", "run")
    assert "Method:   speckles:STRATEGY" in done.stdout, done.stderr
    caveat = "rests on the code of speckles:STRATEGY, which fedgen cannot check"
    assert caveat in " ".join(done.stdout.split())
    assert Path("run/report.html").read_text().count(caveat) == 2  # the guarantee and the methods section
    assert fedgen.evaluate("run", "data.npz").accuracy > 0.9
    Path("speckles.py").write_text(Path("speckles.py").read_text() + "open('imported', 'w').close()")
    for arguments in (
        ("sample", "run", "--count", 5, "--out", "new.npz"),
        ("aggregate", "run", "--out", "new"),
    ):
        refused = command(*arguments)
        assert (refused.returncode, "imported only if you name it" in refused.stderr) == (2, True)
    assert command("adapt", "run", "--data", "data.npz", "--out", "own.safetensors").returncode == 0
    assert not Path("imported").exists()
    assert (
        command(
            "sample", "run", "--count", 5, "--out", "new.npz", "--strategy", "speckles:STRATEGY"
        ).returncode
        == 0
    )
    assert command("aggregate", "run", "strategy=speckles:STRATEGY", "--out", "again").returncode == 0


def test_a_site_imports_a_strategy_only_if_its_owner_allows_it(config, tmp_path):
    Path("marked.py").write_text(Path("speckles.py").read_text() + "open('imported', 'w').close()")
    job = settings_for(data := stripes(), {"strategy": "marked:STRATEGY"}).job()

    def answer(**allowed):
        site = Site("a", data, Ledger(tmp_path / "state"), limits=Limits(max_epsilon=10, **allowed))
        return site.answer("job", job)

    with pytest.raises(Refusal, match="--allow-strategy marked:STRATEGY would import that code"):
        answer()
    assert not Path("imported").exists()
    assert safetensors.torch.load(answer(allow_strategy="marked:STRATEGY")).keys() == {"counts", "sums"}
    shown = CliRunner().invoke(app, ["privacy", "show", "state", "--html", "statement.html"])
    for text in (shown.stdout, Path("statement.html").read_text()):
        assert "rests on the code of marked:STRATEGY" in text


@pytest.mark.parametrize(
    ("planned", "stricter"), [("epsilon=float('inf')", None), ("delta=0.01", None), ("epsilon=10", 1)]
)
def test_a_site_neither_pays_for_nor_sends_what_a_plan_overspends(config, tmp_path, planned, stricter):
    module = f"overspends_{planned[0]}_{stricter}"
    faulty = f"make_plan(job.privacy.model_copy(update=dict({planned})),"
    Path(f"{module}.py").write_text(Path("speckles.py").read_text().replace("make_plan(job.privacy,", faulty))
    job = settings_for(data := stripes(), {"strategy": f"{module}:STRATEGY"}).job()
    limits = Limits(max_epsilon=10, epsilon=stricter, allow_strategy=job.strategy)
    with pytest.raises(fedgen.FedgenError, match="plans for another guarantee"):
        Site("a", data, ledger := Ledger(tmp_path / "state"), limits=limits).answer("job", job)
    assert not ledger.charges()


def test_a_release_that_claims_privacy_without_noise_is_shown_as_not_private(tmp_path):
    job = settings_for(stripes(), {"strategy": "mine:NEW"}).job()
    plan = make_plan(job.privacy.model_copy(update={"epsilon": math.inf}), [("counts", 1)])
    (path := tmp_path / "release.safetensors").write_bytes(release.pack("a", job, plan, {}))
    assert "NOT PRIVATE" in CliRunner().invoke(app, ["privacy", "show", str(path)]).stdout


@pytest.mark.parametrize("part", ["plan", "site", "shapes", "synthesise"])
def test_a_part_that_returns_nothing_is_named_in_the_traceback(config, part):
    strategy = replace(runpy.run_path("speckles.py")["STRATEGY"], **{part: lambda *_: None})
    with pytest.raises(fedgen.FedgenError) as raised:
        fedgen.run(config, strategy=strategy)
    assert f"NoneType from `{part}`" in "".join(traceback.format_exception_only(raised.value))


def test_no_kits_are_made_for_a_strategy_that_does_not_import(config):
    founding = ["--host", "localhost", "--port", "8443", "--sites", "a"]
    ended = CliRunner().invoke(
        app, ["provision", "kits", "data.source=demo", "strategy=absent:IT", *founding]
    )
    assert "could not be imported" in str(ended.exception)
    assert not Path("kits").exists()


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_an_object_runs_and_is_never_taken_for_an_earlier_one(config, engine):
    parts = runpy.run_path("speckles.py")
    first = fedgen.run(config | {"engine": engine}, strategy=(strategy := parts["STRATEGY"]))
    assert (first.strategy, first.private, first.accuracy > 0.9) == ("_own", True, True)
    assert len(fedgen.sample(first, 7, strategy=strategy).images) == 7
    with pytest.raises(fedgen.FedgenError, match="pass it again"):
        fedgen.sample(first, 7)
    second = fedgen.run(config, strategy=replace(strategy, variant=lambda job: {"form": "new"}))
    assert (second.variant, second.folder != first.folder) == ({"form": "new"}, True)


def test_what_is_no_strategy_is_refused(config):
    for given, keywords, cause in (
        ({"strategy": "speckles:plan"}, {}, "speckles:plan is a function; it must be"),
        ({"strategy": "absent:STRATEGY"}, {}, "could not be imported"),
        ({}, {"strategy": print}, "it must be a fedgen.plugin.Strategy"),
        ({"strategy": runpy.run_path("speckles.py")["STRATEGY"]}, {}, r"fedgen.run\(strategy="),
    ):
        with pytest.raises(fedgen.FedgenError, match=cause):
            fedgen.run(config | given, **keywords)
