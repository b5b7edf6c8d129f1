"""How the library tells its caller what is going on. It never prints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fedgen.errors import FedgenError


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

    @property
    def warning(self) -> str | None:
        """The rest of its text, if that starts as a warning."""
        return self.text.removeprefix("Warning: ") if self.text.startswith("Warning: ") else None


Progress = Callable[[Step | Notice], None]


def silent(event: Step | Notice) -> None:
    """Report nothing."""


def recording(progress: Progress, notices: list[Notice]) -> Progress:
    """Reports to `progress`, and appends to `notices`."""

    def report(event: Step | Notice) -> None:
        if isinstance(event, Notice):
            notices.append(event)
        progress(event)

    return report


@contextmanager
def noted_in_errors(progress: Progress) -> Iterator[Progress]:
    """The last notices often hold an error's cause, so its traceback shows them to a caller who saw none."""
    notices: list[Notice] = []
    try:
        yield recording(progress, notices)
    except FedgenError as error:
        for notice in notices[-3:]:
            error.add_note(notice.text)
        raise
