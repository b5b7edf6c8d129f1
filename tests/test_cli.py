import json
import os
import pty
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from tests.forks import Fork, forked
from tests.helpers import FEDGEN, QUICK, command, words, write_stripes

IMPORTS = """
import importlib, pkgutil, re, sys
import fedgen.api

for part in pkgutil.iter_modules(fedgen.api.__path__):
    # The settings import nothing above them, and are slow to build.
    for name in [name for name in sys.modules if re.match("fedgen.(?!config|errors)", name)]:
        del sys.modules[name]
    importlib.import_module(f"fedgen.api.{part.name}")
    print(part.name)
"""


@pytest.fixture
def quick(tmp_path):
    return words(QUICK | {"data.source": write_stripes(tmp_path / "data.npz")})


@pytest.mark.parametrize("command", ["client", "privacy epsilon"])
def test_help_shows_plain_brackets(command):
    printed = subprocess.check_output([*FEDGEN, *command.split(), "--help"], text=True)
    assert "[default:" in printed
    assert "\\[" not in printed


def test_each_part_of_the_api_can_be_the_first_to_be_imported(tmp_path):
    """A command imports only its own part, whereas a fork has several already and would hide a cycle."""
    (tmp_path / "imports.py").write_text(IMPORTS)
    imported = subprocess.check_output(forked(tmp_path / "imports.py"), text=True).split()
    assert {"client", "server", "trained"} < set(imported)


def test_a_run_prints_plain_progress_and_a_closing_table(quick, tmp_path):
    ran = command("run", *quick, cwd=tmp_path, new_interpreter=True)
    [result] = tmp_path.glob("runs/*/result.json")
    assert ran.returncode == 0
    assert f"Accuracy: {json.loads(result.read_text())['accuracy']:.2%} on 90 test images" in ran.stdout
    assert all(word in ran.stdout for word in ("client-2", "ε=10", "kB", "sampling", "classifier"))
    assert "Training the classifier: done" in ran.stderr
    assert "\x1b" not in ran.stdout + ran.stderr
    assert "Warning" not in ran.stderr


def test_a_terminal_gets_bars(quick, tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with Fork(forked("fedgen", "run", *quick), stdout=theirs, stderr=theirs, cwd=tmp_path, env=environment):
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                screen += chunk
    os.close(ours)
    assert all(text in screen.decode() for text in ("Training at the sites", "━", "100%", "Accuracy"))


def test_a_dry_run_shows_partition_and_budget_and_writes_nothing(tmp_path):
    ran = command("run", "--dry-run", "privacy.epsilon=2", cwd=tmp_path)
    assert all(text in ran.stdout for text in ("12,000", "client-9", "Sandal", "ε=2 ", "prior", "DP-SGD"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["privacy.epsilom=1"], "did you mean 'privacy.epsilon'"),
        (["privacy.epsilon=0"], "privacy.epsilon cannot be 0"),
        (["missing.yaml"], "missing.yaml"),
        (["data.source=missing.npz"], "missing.npz"),
        (["data.source=mnist"], "download"),
        (["device=cuda:99"], "device=auto"),
        (["data.size=64,64"], "64x64"),
        (["strategy=fedif"], "feddiff"),
        (["strategy=fed diff"], "did you mean 'feddiff'"),
        (["seed=1", "settings.yaml"], "put the settings file first"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(tmp_path, arguments, cause):
    ran = command("run", *arguments, cwd=tmp_path)
    [line] = ran.stderr.splitlines()
    assert ran.returncode == 2
    assert cause in line


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_same_command_resumes_without_retraining(quick, tmp_path, stop):
    arguments = ["run", *quick, "denoiser.steps=30", "partition.scheme=even", "--out", tmp_path / "run"]
    first = tmp_path / "run/releases/client-0.safetensors"
    with Fork(forked("fedgen", *arguments), stderr=subprocess.PIPE, text=True) as process:
        while not first.exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(stop)
        said = process.communicate()[1]
    assert process.returncode == (130 if stop == signal.SIGINT else -9)
    assert "Traceback" not in said
    assert not (tmp_path / "run/result.json").exists()

    before = first.read_bytes()
    ran = command(*arguments)
    assert ran.returncode == 0
    assert "releases are stored already" in ran.stderr
    assert first.read_bytes() == before
