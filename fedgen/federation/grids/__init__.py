"""Flower grids: the ways in which a ServerApp's messages reach the sites."""

from importlib.util import find_spec

from fedgen.errors import FedgenError


def has_ray() -> bool:
    return find_spec("ray") is not None


def require_ray(who: str, remedy: str) -> None:
    if not has_ray():
        raise FedgenError(
            f"{who} needs Ray, which is not installed (it has no build for Python 3.15 or newer, for Intel "
            f"Macs, or for Windows on Arm or with Python 3.13 or newer); {remedy}."
        )
