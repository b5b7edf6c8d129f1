"""The ClientApp of `flwr run`."""

from fedgen.api.flower.client_app import app

__all__ = ["app"]
