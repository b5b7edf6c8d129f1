"""How many threads torch uses. That changes the order of sums, and so the last bits of every result."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_USERS_CHOICE = {"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
_STAT = Path("/proc/stat")
_SHORTEST_WINDOW = 0.5


def _clocks() -> tuple[float, float]:
    """The time, and the core-seconds that this process has had or could have had: its own and idle ones."""
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (row for row in map(str.split, _STAT.read_text().splitlines()) if row[0] in cores)
    idle = sum(int(row[4]) + int(row[5]) for row in rows) / os.sysconf("SC_CLK_TCK")
    return time.monotonic(), idle + time.process_time()


_last = _clocks() if _STAT.exists() else None
_free = torch.get_num_threads()


def free_cores() -> int:
    """Those that other processes have left since the last call. Only Linux tells."""
    global _last, _free
    if _last is None or os.environ.keys() & _USERS_CHOICE:
        return torch.get_num_threads()
    if (now := _clocks())[0] > _last[0] + _SHORTEST_WINDOW:
        _last, _free = now, max(1, round((now[1] - _last[1]) / (now[0] - _last[0])))
    return _free


@contextmanager
def at_most_threads(count: int | None = None) -> Iterator[None]:
    """By default, one for each free core.

    OpenMP's threads spin while they wait, so one without a core stalls the others. Shortening the spin
    instead would slow an idle machine by a fifth.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, count or free_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)
