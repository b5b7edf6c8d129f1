"""The methods that a federation can run, by name."""

from functools import cache
from importlib import import_module

from fedgen.config.baselines import plug_in
from fedgen.errors import FedgenError, summary
from fedgen.strategies.base import Strategy


@cache
def strategy_named(name: str) -> Strategy:
    if (entry := plug_in(name)) is None:
        return import_module(f".{name}" if name == "feddiff" else f".baselines.{name}", __name__).STRATEGY
    try:
        found = entry.load()
    except Exception as error:
        raise FedgenError(
            f"The strategy '{name}' cannot be loaded from {entry.value} ({summary(error)}); "
            "repair or reinstall its package."
        ) from error
    if not isinstance(found, Strategy):
        raise FedgenError(
            f"The strategy '{name}' points at {entry.value}; that must be a fedgen.plugin.Strategy."
        )
    return found
