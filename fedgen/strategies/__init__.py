"""The methods that a federation can run, by name.

A job, a release, a run or a kit can hold MODULE:NAME, and none of them makes fedgen import it. Only `allow`
does, and it is called with what the user of this process has named.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

from fedgen.config.baselines import IN_MEMORY, plug_in
from fedgen.diffusion import own
from fedgen.errors import FedgenError, summary
from fedgen.strategies.base import Strategy
from fedgen.strategies.foreign import checked
from fedgen.user_code import imported

_allowed: dict[str, Strategy] = {}


def strategy_named(name: str) -> Strategy:
    if name in _allowed:
        return _allowed[name]
    if ":" in name:
        raise FedgenError(
            f"This job uses a strategy of its author's, {name}, which is imported only if you name it; "
            f"if you trust that code, add strategy={name} (to `fedgen sample`, --strategy {name})."
        )
    if name == IN_MEMORY:
        raise FedgenError("This job uses a Strategy that was made in Python; pass it again as strategy=.")
    return _installed(name)


def allow(strategy: object = None, denoiser: object = None) -> None:
    """Import those of the two that are MODULE:NAME."""
    own.allow(denoiser)
    if isinstance(strategy, str) and ":" in strategy:
        _allowed[strategy] = checked(imported(strategy, "strategy"), f"The strategy {strategy}")


@contextmanager
def in_memory(strategy: Strategy | None) -> Iterator[None]:
    """Within the block, it is the strategy that settings call `_own`."""
    if strategy is None:
        yield
        return
    _allowed[IN_MEMORY] = checked(strategy, "The strategy given")
    try:
        yield
    finally:
        del _allowed[IN_MEMORY]


@cache
def _installed(name: str) -> Strategy:
    if (entry := plug_in(name)) is None:
        return import_module(f".{name}" if name == "feddiff" else f".baselines.{name}", __name__).STRATEGY
    try:
        found = entry.load()
    except Exception as error:
        raise FedgenError(
            f"The strategy '{name}' cannot be loaded from {entry.value} ({summary(error)}); "
            "repair or reinstall its package."
        ) from error
    return checked(found, f"The strategy '{name}' at {entry.value}")
