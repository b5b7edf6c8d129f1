"""`fedgen flower`: the apps of `flwr run` in Flower's simulator, on a private Ray."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fedgen import files
from fedgen.api.flower.config import without_shared_noise
from fedgen.api.simulation.inputs import as_begun, refuse_other_images
from fedgen.api.simulation.preparing import prepare
from fedgen.config.loading import load_settings, stated
from fedgen.config.running import RaySettings
from fedgen.config.settings import Settings
from fedgen.config.yaml_text import dump_yaml
from fedgen.errors import FedgenError
from fedgen.federation.grids import require_ray
from fedgen.federation.grids.ray_folder import private_folder
from fedgen.progress import Progress
from fedgen.runs.folder import is_run, read_run
from fedgen.runs.result import Result

_PROJECT = """[project]
name = "fedgen-simulation"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedgen"
components.serverapp = "fedgen.api.flower.server_app:app"
components.clientapp = "fedgen.api.flower.client_app:app"
config = {{ config = {config}, settings = "", out = {out}, sites = {sites}, wait = 600 }}
"""


def run_in_flower(settings: Settings, out: Path, progress: Progress) -> Result:
    """Flower's log goes to standard error."""
    require_ray("Flower's simulator", "use `fedgen run`")
    from fedgen.federation.grids.ray import check_shares
    from fedgen.federation.grids.ray_runtime import private_environment

    out = files.user_path(out)
    without_shared_noise(stated(settings))
    settings = load_settings(
        as_begun({key: _without_home(value) for key, value in stated(settings).items()}, out)
    )
    shares = RaySettings(cpus=max(1, int(settings.ray.cpus)), gpus=settings.ray.gpus)
    check_shares(shares, settings.device)
    simulation = prepare(settings, progress)
    sites = len(simulation.shares)
    if is_run(out):
        refuse_other_images(read_run(out), simulation)
    with private_folder() as home:
        config = home / "settings.yaml"
        app = home / "app"
        project = _PROJECT.format(config=_quoted(config), out=_quoted(out), sites=sites)
        files.write_bytes(config, dump_yaml(stated(settings)).encode())
        files.write_bytes(app / "pyproject.toml", project.encode())
        environment = os.environ | private_environment(home)
        # Under `uv run`, Ray would copy the working folder and install its packages again.
        environment |= {"RAY_TMPDIR": str(home), "RAY_ADDRESS": "local", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
        _simulate([str(app), str(sites), shares.model_dump_json(), settings.device], environment)
    return read_run(out).read_result()


def _simulate(arguments: list[str], environment: Mapping[str, str]) -> None:
    command = [sys.executable, "-Pum", "fedgen.api.flower.process", *arguments]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=2, start_new_session=True
    ) as process:
        try:
            if process.wait():
                raise FedgenError("The run failed; Flower's log above has the cause.")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _without_home(value: object) -> object:
    """Flower's processes get another home folder, so ~ is expanded here."""
    if isinstance(value, tuple):
        return [*map(_without_home, value)]
    return str(files.user_path(value)) if isinstance(value, str) and value.startswith("~/") else value


def _quoted(path: Path) -> str:
    return json.dumps(str(path.absolute()), ensure_ascii=False)
