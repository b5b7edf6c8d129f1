"""A function that the user names as MODULE:FUNCTION."""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path


def imported(name: str) -> Callable[..., object]:
    """The module may be installed, or lie in the working folder."""
    module, _, function = name.partition(":")
    here = str(Path.cwd())
    sys.path.append(here)
    try:
        return getattr(import_module(module), function)
    finally:
        sys.path.remove(here)
