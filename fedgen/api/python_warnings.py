"""What the command line prints as notices, for a caller in Python."""

import inspect
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

from fedgen.errors import FedgenWarning
from fedgen.progress import Notice, Progress, Step, silent
from fedgen.runs.result import Result


def with_warnings(function: Callable[..., Any]) -> Callable[..., Any]:
    """Raise its warnings as `FedgenWarning` at the caller's line, and give a `Result` all of its notices."""
    if "progress" not in inspect.signature(function).parameters:
        return function

    @wraps(function)
    def call(*arguments: Any, progress: Progress = silent, **options: Any) -> Any:
        caller = inspect.stack(0)[1]
        place = caller.filename, caller.lineno, caller.frame.f_globals.get("__name__", "__main__")
        notices: list[str] = []

        def report(event: Step | Notice) -> None:
            progress(event)
            if isinstance(event, Notice):
                notices.append(event.text)
                if event.warning:
                    warnings.warn_explicit(event.warning, FedgenWarning, *place)

        result = function(*arguments, progress=report, **options)
        if not isinstance(result, Result):
            return result
        for text in result.shortcomings:
            report(Notice(f"Warning: {text}"))
        return result.model_copy(update={"notices": tuple(notices)})

    return call
