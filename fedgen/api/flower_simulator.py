"""`fedgen flower`: a simulation through `flwr run`, on a SuperLink that lives only as long as it."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sysconfig
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from fedgen import files
from fedgen.api.simulate import prepare, refuse_other_images
from fedgen.config.loading import load_settings, stated, under_revision
from fedgen.config.settings import Settings
from fedgen.config.yaml_text import dump_yaml
from fedgen.errors import FedgenError
from fedgen.federation.grids import require_ray
from fedgen.progress import Progress
from fedgen.runs.changes import changed_keys
from fedgen.runs.folder import is_run, read_run
from fedgen.runs.result import Result

_APP = """from fedgen.api.flower_client import app as client
from fedgen.api.flower_server import app as server

__all__ = ["client", "server"]
"""
_PROJECT = """[project]
name = "fedgen-simulation"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedgen"
components = {{ serverapp = "fedgen_apps:server", clientapp = "fedgen_apps:client" }}
config = {{ config = {config}, settings = "", out = {out}, sites = {sites}, wait = 600 }}
"""
_CONNECTION = """[superlink]
default = "here"
here = {{ address = "127.0.0.1:{port}", insecure = true }}
"""
_SECONDS_TO_START, _SECONDS_TO_STOP = 120, 10


def run_in_flower(settings: Settings, out: Path, progress: Progress) -> Result:
    """Flower's log goes to standard error."""
    require_ray("Flower's simulator", "use `fedgen run`")
    from fedgen.federation.grids.ray_runtime import private_environment, private_folder

    settings = load_settings({key: _without_home(value) for key, value in stated(settings).items()})
    simulation, out = prepare(settings, progress), files.user_path(out)
    sites = len(simulation.shares)
    if is_run(out):
        refuse_other_images(read_run(out), simulation)
    with private_folder() as home:
        config, app, port = home / "settings.yaml", home / "app", _free_port()
        texts = {
            config: dump_yaml(stated(settings)),
            app / "fedgen_apps.py": _APP,
            app / "pyproject.toml": _PROJECT.format(config=_quoted(config), out=_quoted(out), sites=sites),
            home / "flower/config.toml": _CONNECTION.format(port=port),
        }
        for path, text in texts.items():
            files.write_bytes(path, text.encode())
        environment = os.environ | private_environment(home)
        environment |= {"FLWR_HOME": str(home / "flower"), "RAY_TMPDIR": str(home), "RAY_ADDRESS": "local"}
        # Flower's programs find each other by name.
        environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        nodes = f"num-supernodes={sites} client-resources-num-cpus={max(1, int(settings.ray.cpus))}"
        with _superlink(port, environment, home / "superlink.log"):
            command = ["flwr", "run", str(app), "--stream", "--federation-config", nodes]
            subprocess.run(command, env=environment, stdout=2, check=False)
    # `flwr run` exits with 0 even if the run fails.
    if is_run(out) and (run := read_run(out)).result.exists():
        asked = under_revision(simulation.settings, run.settings.revision)
        if not changed_keys(run.settings, asked):
            return run.read_result()
    raise FedgenError("The run failed; Flower's log above has the cause.")


def _without_home(value: object) -> object:
    """Flower's programs get another home folder, so ~ is expanded here."""
    if isinstance(value, tuple):
        return [*map(_without_home, value)]
    return str(files.user_path(value)) if isinstance(value, str) and value.startswith("~/") else value


def _quoted(path: Path) -> str:
    return json.dumps(str(path.absolute()), ensure_ascii=False)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _superlink(port: int, environment: Mapping[str, str], log: Path) -> Iterator[None]:
    command = shlex.split(f"flower-superlink --simulation --insecure --host 127.0.0.1 --port {port}")
    with log.open("wb") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + _SECONDS_TO_START
        while not _listens(port):
            if process.poll() is not None or time.monotonic() > deadline:
                said = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise FedgenError(f"Flower's SuperLink did not start ({said}); use `fedgen run`.")
            time.sleep(0.1)
        yield
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_SECONDS_TO_STOP)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
