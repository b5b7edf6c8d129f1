import json
import os
import subprocess
import sys

import pytest

import fedgen
from fedgen.config.loading import load_settings
from tests.helpers import QUICK, command, words, write_stripes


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


def test_options_are_numbers():
    with pytest.raises(fedgen.FedgenError, match=r"options\.path cannot be"):
        load_settings({"options.path": "/etc/passwd"})
