"""Code that the user names as MODULE:NAME."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from fedgen.errors import FedgenError, summary


def imported(name: str, role: str) -> Any:
    """The module may be installed, or lie in the working folder. `role` is a word such as "denoiser"."""
    module, _, attribute = name.partition(":")
    here = str(Path.cwd())
    sys.path.append(here)
    try:
        return getattr(import_module(module), attribute)
    except Exception as error:  # the user's module can raise anything
        raise FedgenError(
            f"The {role} {name} could not be imported ({summary(error)}); "
            "install its module, or work in the folder that holds it."
        ) from error
    finally:
        sys.path.remove(here)
