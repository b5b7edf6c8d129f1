"""Choosing where torch computes, and making it repeat itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedgen.errors import FedgenError


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise FedgenError(f"device={setting} names a GPU that torch cannot see here; use device=auto.")
    return device


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's global generator, for initial weights, and leave the caller's state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """The number of threads changes the order of sums, and so the last bits of every result."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
