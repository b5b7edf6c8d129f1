"""One-shot federated learning with differentially private diffusion models."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedgen.errors import FedgenError, FedgenWarning
from fedgen.offline import switch_off_outside_calls

if TYPE_CHECKING:
    from fedgen.api.adapt import adapt
    from fedgen.api.sample import sample
    from fedgen.api.simulation.running import run
    from fedgen.api.trained import evaluate, load, predict
    from fedgen.benchmarks.runner import bench
    from fedgen.runs.result import Result

__all__ = [
    "FedgenError",
    "FedgenWarning",
    "Result",
    "adapt",
    "bench",
    "evaluate",
    "load",
    "predict",
    "run",
    "sample",
]

switch_off_outside_calls()
# gRPC's core would print every failed handshake, and text that the other end chose.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

# Imported on first use, so that `fedgen --help` does not wait for torch.
_HOMES = {
    "adapt": "fedgen.api.adapt",
    "bench": "fedgen.benchmarks.runner",
    "evaluate": "fedgen.api.trained",
    "load": "fedgen.api.trained",
    "predict": "fedgen.api.trained",
    "run": "fedgen.api.simulation.running",
    "sample": "fedgen.api.sample",
    "Result": "fedgen.runs.result",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedgen' has no attribute {name!r}")
    from fedgen.api.python_warnings import with_warnings

    globals()[name] = with_warnings(getattr(import_module(_HOMES[name]), name))
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
