"""The ClientApp of `flwr run`."""

from fedgen.api.flower_client import app

__all__ = ["app"]
