"""docker-compose.yml and its Dockerfiles. No image is built."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest

from fedgen.privacy.ledger import Ledger
from tests.deployment import containers
from tests.deployment.containers import COMPOSE, HOST, SERVICES, Project, instructions, mounts
from tests.deployment.process_trees import ROOT, linux_only
from tests.helpers import QUICK, words

SITES = ("a", "b", "c")
JOB = QUICK | {"denoiser.sample_rate": 0.01, "prior.components": 2, "prior.dimensions": 50}
SMALL = {"FEDGEN_SETTINGS": " ".join(words(JOB))}


def users_of(volume):
    return {service for service in SERVICES if volume in mounts(service).values()}


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not on the PATH")
def test_compose_accepts_the_file_and_reads_it_as_these_tests_do():
    arguments = ["docker-compose", "--file", "docker-compose.yml", "config", "--format", "json"]
    done = subprocess.run(
        arguments, cwd=ROOT, env=os.environ | SMALL, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    resolved = json.loads(done.stdout)["services"]
    assert resolved.keys() == SERVICES.keys()
    for name, service in resolved.items():
        assert [word.replace("$$", "$") for word in service["command"]] == containers.command(name, SMALL)
        assert service.get("environment", {}) == containers.environment(name)
        assert {volume["target"]: volume["source"] for volume in service["volumes"]} == mounts(name)


def test_each_container_sees_only_its_own_kit():
    kits = mounts("provision")
    assert users_of(kits["/kits/authority"]) == {"provision"}
    assert users_of(kits["/kits/server"]) == {"provision", "server"}
    assert f"{kits['/kits/server']}:/kit:ro" in SERVICES["server"]["volumes"]
    assert users_of(mounts("server")["/runs"]) == {"server"}
    for name in SITES:
        site = f"site-{name}"
        assert users_of(kits[f"/kits/sites/{name}"]) == {"provision", site}
        assert f"{kits[f'/kits/sites/{name}']}:/kit" in SERVICES[site]["volumes"]
        assert users_of(mounts(site)["/state"]) == users_of(mounts(site)["/data"]) == {site}
    assert {volume for service in SERVICES for volume in mounts(service).values()} == set(COMPOSE["volumes"])


def test_a_site_shares_its_network_with_the_server_alone():
    for name in SITES:
        (network,) = SERVICES[f"site-{name}"]["networks"]
        members = {service for service, entry in SERVICES.items() if network in entry.get("networks", ())}
        assert members == {"server", f"site-{name}"}
        assert COMPOSE["networks"][network]["internal"]
        assert HOST in SERVICES["server"]["networks"][network]["aliases"]
    assert SERVICES["provision"]["network_mode"] == "none"


@pytest.mark.parametrize("service", SERVICES)
def test_a_service_is_not_root_and_owns_its_mount_points(service):
    (user,) = instructions(service, "USER")[-1]
    uid = user.partition(":")[0]
    assert SERVICES[service]["user"] == user
    assert int(uid) > 0
    commands = [" ".join(words) for words in instructions(service, "RUN")]
    assert any(f"useradd --uid {uid} " in line and line.endswith(" fedgen") for line in commands)
    (owned,) = (line.split() for line in commands if line.startswith("install -d -o fedgen "))
    assert mounts(service).keys() <= set(owned)


def test_the_build_context_is_just_what_the_images_copy():
    sources = {
        word
        for service in SERVICES
        for words in instructions(service, "COPY")
        for word in words[:-1]
        if not word.startswith("--")
    }
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == sources
    assert all((ROOT / source).exists() for source in sources)


def up_and_stop(project):
    """Start the services as their `depends_on` orders them, and stop the server once the sites have ended."""
    assert SERVICES["server"]["depends_on"] == {"provision": {"condition": "service_completed_successfully"}}
    project.start("provision").finish()
    sites = [f"site-{name}" for name in SITES]
    assert not any(map(project.is_healthy, ["server", *sites]))
    server = project.start("server")
    server.wait_until(lambda: project.is_healthy("server"))
    for site in sites:
        assert SERVICES[site]["depends_on"] == {"server": {"condition": "service_healthy"}}
        assert project.is_healthy(site)
    for site in [project.start(site) for site in sites]:
        site.finish()
    server.process.send_signal(signal.Signals[SERVICES["server"]["stop_signal"]])
    server.finish()


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


@linux_only
def test_the_services_finish_a_run_and_a_second_start_changes_nothing(tmp_path):
    with ExitStack() as stack:
        project = Project(tmp_path, stack, SMALL)
        project.start("provision").finish()
        read_only = contents(project.volume("server-kit"))
        up_and_stop(project)

        run = project.volume("runs") / "demo"
        result = json.loads((run / "result.json").read_text())
        assert {client["name"]: client["status"] for client in result["clients"]} == dict.fromkeys(
            SITES, "ok"
        )
        assert result["private"]
        assert result["accuracy"] > 0.4
        assert (run / "report.html").exists()
        assert contents(project.volume("server-kit")) == read_only
        assert not any(map(project.strays, SERVICES))
        fingerprints = set()
        for name in SITES:
            (charge,) = Ledger(project.volume(f"{name}-state")).charges()
            fingerprints.add(charge.fingerprint)
            assert (project.volume(f"{name}-kit") / "used.json").exists()
            fetched = project.volume(f"{name}-data") / "classifier.safetensors"
            assert fetched.read_bytes() == (run / "classifier.safetensors").read_bytes()
        assert len(fingerprints) == len(SITES)

        lasting = [project.volume(name) for name in COMPOSE["volumes"] if not name.endswith("-data")]
        before = contents(*lasting)
        up_and_stop(project)
        assert contents(*lasting) == before
