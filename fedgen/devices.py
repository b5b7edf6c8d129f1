"""Where torch computes, how it gets its memory, and making it repeat itself."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from fedgen.errors import FedgenError

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise FedgenError(f"device={setting} names a GPU that torch cannot see here; use device=auto.")
    return device


def worker_device(setting: str) -> str:
    """Ray chooses a worker's GPU, and shows it as the first."""
    return setting.partition(":")[0]


@cache
def keep_freed_memory() -> None:
    """Tune glibc's allocator, for the whole process and for good.

    It would hand each large tensor's memory back to the system, and fault it in again at the next step.
    """
    if platform.libc_ver()[0] == "glibc":
        tune = ctypes.CDLL(None).mallopt
        tune(_M_MMAP_THRESHOLD, 32 * 2**20)
        tune(_M_TRIM_THRESHOLD, 256 * 2**20)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's global generator, for initial weights, and leave the caller's state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
