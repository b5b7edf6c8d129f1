"""The ServerApp of `flwr run`."""

from fedgen.api.flower_server import app

__all__ = ["app"]
