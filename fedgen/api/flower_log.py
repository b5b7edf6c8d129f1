"""Progress as lines of Flower's log. A ServerApp's reach `flwr run --stream`; a SuperNode's stay there."""

import logging

from fedgen.progress import Notice, Progress, Step

log = logging.getLogger("flwr")


def logged() -> Progress:
    """Logs each notice, and each task's start and end."""
    shown: set[str] = set()

    def show(event: Step | Notice) -> None:
        if isinstance(event, Notice):
            log.info("%s", event.text)
            return
        line = f"{event.task}: {'done' if event.done == event.total else 'started'}"
        if line not in shown:
            shown.add(line)
            log.info("%s", line)

    return show
