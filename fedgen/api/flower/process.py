"""The process in which `fedgen flower` runs Flower's simulator: `python -m ... APP NODES RAY DEVICE`.

The simulator's threads cannot be interrupted, and some wait for ever after a failure. So it leads a process
group of its own, with its Ray, which can be ended at once.
"""

import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

import ray

from fedgen.api.flower.config import log, logged
from fedgen.config.running import RaySettings
from fedgen.errors import FedgenError
from fedgen.federation.grids.flower_private import simulate_app
from fedgen.federation.grids.ray import count_slots, with_gpus
from fedgen.garbage import collect_old_objects_rarely


def main(app: str, nodes: str, shares: str, device: str) -> NoReturn:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    collect_old_objects_rarely()
    status = 1
    try:
        simulate(Path(app), int(nodes), RaySettings.model_validate_json(shares), device)
        status = 0
    except FedgenError as error:
        log.error("%s", error)
    except Exception:
        log.exception("The simulation failed.")
    finally:
        os._exit(status)


def simulate(app: Path, nodes: int, shares: RaySettings, device: str) -> None:
    """Ray starts first, as a client's share depends on its GPUs. Flower would hang if no client fitted."""
    ray.init(include_dashboard=False, logging_level=logging.WARNING)
    shares = with_gpus(shares, device, logged())
    count_slots(shares)
    simulate_app(app, nodes, shares.cpus, shares.gpus or 0)


def _end_with_parent() -> None:
    """The parent holds the other end of standard input, which closes even if it is killed."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
