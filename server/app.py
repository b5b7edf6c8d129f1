"""The ServerApp of `flwr run`."""

from fedgen.api.flower.server_app import app

__all__ = ["app"]
