"""The grid that runs each message as a Ray task."""

import copyreg
import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from importlib import import_module
from pickle import PicklingError
from typing import Any, Self

import ray
import torch
from flwr.app import Message
from ray import cloudpickle
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from fedgen.config.running import RaySettings
from fedgen.errors import FedgenError, summary
from fedgen.federation.grids.base import Handler
from fedgen.federation.grids.ray_runtime import running_ray
from fedgen.federation.grids.ray_task import run_call
from fedgen.federation.grids.simulated import Failure, SimulatedGrid
from fedgen.progress import Notice, Progress, silent

WAIT_SECONDS = 1
# A submitted task holds a copy of its site's images: submit enough to keep the workers busy, and no more.
TASKS_PER_SLOT = 2
SMALLEST_SHARE = 0.0001

# For a function in a notebook that uses `torch` and `job.classes`, cloudpickle takes torch.classes along.
copyreg.pickle(type(torch.classes), lambda _: (import_module, ("torch.classes",)))  # type: ignore[arg-type,return-value]


class RayGrid(SimulatedGrid):
    """Ray runs, or is joined, from entering the `with` block to leaving it."""

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        settings: RaySettings,
        progress: Progress = silent,
        device: str = "auto",
    ) -> None:
        super().__init__(handlers, progress)
        check_shares(settings, device)
        self._settings = settings
        self._device = device
        self._running: dict[str, ray.ObjectRef] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(running_ray(self._settings.address))
            self._settings = with_gpus(self._settings, self._device, self._progress)
            count_slots(self._settings)
            cpus = self._settings.cpus
            gpus = self._settings.gpus or 0
            # Only the end of its process frees all of a worker's GPU memory. On CPUs, workers are reused.
            remote = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=0, max_calls=int(gpus > 0))
            self._task = remote(run_call)
            self._connection = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._connection:
            super().__exit__(*exception)

    def withdraw(self, message_ids: Iterable[str]) -> None:
        super().withdraw(message_ids)
        for message_id in self._running.keys() - self._unanswered.keys():
            ray.cancel(self._running.pop(message_id), force=True)

    def _attempt(self, awaited: list[str]) -> dict[str, Message | Failure]:
        """Waits until a task ends, for a second at most."""
        first = awaited[: TASKS_PER_SLOT * count_slots(self._settings)]
        self._running |= {one: self._submit(one) for one in first if one not in self._running}
        ended, _ = ray.wait([self._running[one] for one in first], timeout=WAIT_SECONDS)
        return {one: outcome_of(self._running.pop(one)) for one in first if self._running[one] in ended}

    def _submit(self, message_id: str) -> ray.ObjectRef:
        try:
            call = cloudpickle.dumps(self._call(message_id))
        except (TypeError, PicklingError) as error:
            raise FedgenError(
                f"The strategy cannot be sent to Ray's workers ({summary(error)}); "
                "put it in a module and name it as strategy=MODULE:NAME."
            ) from error
        return self._task.remote(call, max(1, math.floor(self._settings.cpus)))


def outcome_of(task: ray.ObjectRef) -> Any:
    """Its value, or a `Failure`. An exception that it returns is the driver's, and is raised."""
    try:
        value = ray.get(task)
    except RayTaskError as error:
        return Failure(summary(error.cause))
    except OutOfMemoryError:
        return Failure("Ray ended its worker because the machine ran out of memory")
    except RayError as error:
        return Failure(f"its worker died: {type(error).__name__}")
    if isinstance(value, BaseException):
        raise value
    return value


def with_gpus(settings: RaySettings, device: str, progress: Progress) -> RaySettings:
    """Ray hides the GPUs from a task that asks for none, so by default each gets one, if there are any."""
    if settings.gpus is not None:
        return settings
    usable = torch.backends.cuda.is_built() and ray.cluster_resources().get("GPU")
    if gpus := int(device != "cpu" and bool(usable or device != "auto")):
        progress(Notice("Each Ray worker gets one GPU; ray.gpus=0.25 would let four share it."))
    return settings.model_copy(update={"gpus": gpus})


def check_shares(settings: RaySettings, device: str) -> None:
    if settings.gpus == 0 and device.startswith("cuda"):
        raise FedgenError(f"ray.gpus=0 hides the GPU that device={device} asks for; leave one of them out.")
    for name, share in (("cpus", settings.cpus), ("gpus", settings.gpus or 0)):
        if 0 < share < SMALLEST_SHARE or (share > 1 and share % 1):
            raise FedgenError(
                f"Ray cannot give a client ray.{name}={share:g}; "
                f"use a whole number, or a fraction between {SMALLEST_SHARE} and 1."
            )


def count_slots(settings: RaySettings) -> int:
    """How many clients the live nodes can run at once. With none, Ray would wait for ever."""
    request = {"CPU": settings.cpus, "GPU": settings.gpus or 0}
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    slots = sum(
        min(math.floor(node.get(name, 0) / share) for name, share in request.items() if share)
        for node in nodes
    )
    if not slots:
        cpus, gpus = (max((node.get(name, 0) for node in nodes), default=0) for name in request)
        raise FedgenError(
            f"No Ray node can fit ray.cpus={settings.cpus:g} with ray.gpus={request['GPU']:g} (the most on "
            f"one node is {cpus:g} CPUs and {gpus:g} GPUs); lower the request or add a larger node."
        )
    return slots
