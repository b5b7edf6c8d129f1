"""How the library tells its caller what is going on. It never prints."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """`done` of `total` units of `task` are finished; `total` is None where it is unknown."""

    task: str
    done: float
    total: float | None


@dataclass(frozen=True)
class Notice:
    """One sentence that the user should read."""

    text: str


Progress = Callable[[Step | Notice], None]


def silent(event: Step | Notice) -> None:
    """Report nothing."""
