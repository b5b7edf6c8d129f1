"""Unfinished work at a site, so that a long training survives a crash. It never leaves the site.

All parts lie in one file. Kept apart, a network trained on one draw of the statistics could be released
beside a second draw, and the two would cost more than was charged.
"""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor
from torch.optim import Optimizer

from fedgen import files

Part = dict[str, Tensor]

_SHORTEST_INTERVAL = 2.0
# Writing takes about one part in this many of the time.
_PATIENCE = 50


class Checkpoint:
    """Named parts, each a set of tensors. Without a `path`, nothing is kept.

    It holds copies. Weights that went on changing beside a saved step would be trained twice after a crash.
    """

    def __init__(self, path: Path | None = None, fingerprint: str = "") -> None:
        self._path = path
        self._marks = {"format": "1", "fingerprint": fingerprint}
        self._parts = self._read(path) if path else {}
        self._due = time.monotonic() + _SHORTEST_INTERVAL

    def for_work(self, fingerprint: str) -> "Checkpoint":
        """The same file, for other work."""
        return Checkpoint(self._path, fingerprint)

    def get(self, name: str) -> Part | None:
        return _copied(self._parts[name]) if name in self._parts else None

    def once(self, name: str, compute: Callable[[], Part]) -> Part:
        """The part as it was saved, or else newly computed and saved at once.

        The server can see an attempt fail, so a second attempt must not draw the same values afresh.
        """
        if name not in self._parts:
            self._parts[name] = _copied(compute())
            self._save()
        return _copied(self._parts[name])

    def offer(self, name: str, current: Callable[[], Part], *, now: bool = False) -> None:
        """Save everything, with this part brought up to date, `now` or if that is due."""
        if self._path is not None and (now or time.monotonic() >= self._due):
            self._parts[name] = _copied(current())
            self._save()

    def _save(self) -> None:
        if self._path is None:
            return
        start = time.monotonic()
        tensors = {
            f"{part}/{key}": value for part, values in self._parts.items() for key, value in values.items()
        }
        files.write_bytes(self._path, safetensors.torch.save(tensors, self._marks), owner_only=True)
        now = time.monotonic()
        self._due = now + max(_SHORTEST_INTERVAL, _PATIENCE * (now - start))

    def _read(self, path: Path) -> dict[str, Part]:
        """Nothing from a file that is damaged or made for other work: starting again is always safe."""
        parts: dict[str, Part] = {}
        try:
            with safetensors.safe_open(path, "pt") as file:
                for key in file.keys() if file.metadata() == self._marks else ():
                    part, _, name = key.partition("/")
                    parts.setdefault(part, {})[name] = file.get_tensor(key).clone()
        except (OSError, safetensors.SafetensorError):
            return {}
        return parts


def _copied(part: Part) -> Part:
    return {name: value.detach().cpu().contiguous().clone() for name, value in part.items()}


def prefixed(prefix: str, values: Mapping[str, Tensor]) -> Part:
    return {prefix + name: value for name, value in values.items()}


def unprefixed(prefix: str, values: Mapping[str, Tensor]) -> Part:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def optimizer_state(optimizer: Optimizer) -> Part:
    part: Part = {}
    for index, state in optimizer.state_dict()["state"].items():
        part |= prefixed(f"adam.{index}.", state)
    return part


def restore_optimizer(optimizer: Optimizer, part: Part) -> None:
    count = len(optimizer.param_groups[0]["params"])
    state = {index: unprefixed(f"adam.{index}.", part) for index in range(count)}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
