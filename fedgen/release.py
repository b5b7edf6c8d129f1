"""The only thing that leaves a site: one safetensors file with tensors and allow-listed metadata."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fedgen.config.settings import Job
from fedgen.diffusion.prior.total import Total
from fedgen.errors import ReleaseError
from fedgen.privacy.assumption import SHARED, Assumption
from fedgen.privacy.checkpoint import unprefixed
from fedgen.privacy.plan import Plan
from fedgen.release_header import FORMAT, KEY, Header, Metadata, Shapes, read_header

# No honest tensor comes near this, and sums of such values stay finite in float32.
LARGEST_VALUE = 1e9


def pack(
    site: str,
    job: Job,
    plan: Plan,
    tensors: Mapping[str, Tensor],
    round: int = 1,
    run: str | None = None,
    sharing: Assumption | None = None,
) -> bytes:
    kinds = {SHARED: torch.int64} if sharing else {}
    plain = {
        name: tensor.detach().to("cpu", kinds.get(name, torch.float32)).contiguous()
        for name, tensor in tensors.items()
    }
    metadata = Metadata(
        format=FORMAT,
        site=site,
        job=job,
        round=round,
        private=job.privacy.private,
        epsilon=plan.epsilon,
        delta=plan.delta,
        events=plan.events,
        run=run,
        sharing=sharing,
        masked_sha256=sha256_of(plain[SHARED]) if sharing else None,
    )
    return safetensors.torch.save(plain, {KEY: metadata.model_dump_json()})


def sha256_of(masked: Tensor) -> str:
    return hashlib.sha256(masked.numpy().data).hexdigest()


@dataclass(frozen=True)
class Release(Header):
    """A release on disk. Tensors are read only when asked for, so that many releases need little memory.

    The `converted` ones are in memory, and `notice` tells the user of anything that the conversion left out.
    The releases of one roster have one `total` of their shared sums.
    """

    converted: Mapping[str, Tensor] = field(default_factory=dict)
    notice: str = ""
    total: Total | None = None

    def tensor(self, name: str) -> Tensor:
        return self._read([name])[name]

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        """Those whose name starts with `prefix`, named without it."""
        return unprefixed(prefix, self._read([name for name in self.shapes if name.startswith(prefix)]))

    def _read(self, names: Collection[str]) -> dict[str, Tensor]:
        with safetensors.safe_open(self.path, "pt") as file:
            return {
                name: (self.converted[name] if name in self.converted else file.get_tensor(name)).clone()
                for name in names
            }

    @property
    def modelled(self) -> list[int]:
        """The classes that stood out at a FedDiff site. Its `magnitudes` have a row for each."""
        return self.tensor("modelled").nonzero().flatten().tolist()

    def row(self, name: str, label: int) -> Tensor:
        """Of a tensor that has one for each of the `modelled` classes."""
        with safetensors.safe_open(self.path, "pt") as file:
            rows = self.converted[name] if name in self.converted else file.get_slice(name)
            return rows[self.modelled.index(label)].clone()

    def changed(self, without: Collection[str], added: Mapping[str, Tensor]) -> "Release":
        """The file stays as it is."""
        shapes = {name: shape for name, shape in self.shapes.items() if name not in without}
        shapes |= {name: tuple(tensor.shape) for name, tensor in added.items()}
        return replace(self, shapes=shapes, converted={**self.converted, **added})

    def require(self, expected: Shapes) -> None:
        """Refuse any other set of tensors, before reading one, and then any wild value."""
        for name in sorted({*expected, *self.shapes}):
            if name not in self.shapes:
                raise ReleaseError(f"it lacks the tensor {name!r}")
            if self.shapes[name] != expected.get(name):
                raise ReleaseError(f"its tensor {name[:80]!r} does not fit the job")
        for name, tensor in self._read(expected).items():
            if not tensor.is_floating_point():
                if sha256_of(tensor) != self.metadata.masked_sha256:
                    raise ReleaseError("its masked sums are damaged")
            elif not (tensor.abs() <= LARGEST_VALUE).all():
                raise ReleaseError(f"its tensor {name!r} holds non-finite or absurdly large values")


def open_release(path: Path) -> Release:
    """Read and check the header alone. A `ReleaseError` gives the cause as a clause."""
    header = read_header(path)
    return Release(path, header.metadata, header.shapes)
