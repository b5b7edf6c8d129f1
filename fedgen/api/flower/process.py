"""The process in which `fedgen flower` runs Flower's simulator: `python -m ... APP NODES CPUS`.

The simulator's threads cannot be interrupted, and some wait for ever after a failure. So it leads a process
group of its own, with its Ray, which can be ended at once.
"""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

from fedgen.api.flower.config import log
from fedgen.errors import FedgenError
from fedgen.federation.grids.flower_private import simulate_app
from fedgen.garbage import collect_old_objects_rarely


def main(app: str, nodes: str, cpus: str) -> NoReturn:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    collect_old_objects_rarely()
    status = 1
    try:
        simulate_app(Path(app), int(nodes), int(cpus))
        status = 0
    except FedgenError as error:
        log.error("%s", error)
    except Exception:
        log.exception("The simulation failed.")
    finally:
        os._exit(status)


def _end_with_parent() -> None:
    """The parent holds the other end of standard input, which closes even if it is killed."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
