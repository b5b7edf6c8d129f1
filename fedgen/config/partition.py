"""The settings that divide a simulation's data among its sites."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fedgen.config.base import Section, WordOrCode
from fedgen.config.baselines import IN_MEMORY

Scheme = Annotated[
    WordOrCode, Field(pattern=r"^(by_client|by_class|even|classes|_own|[\w.]+:\w+)$", max_length=200)
]


class PartitionSettings(Section):
    """How a simulation divides its data among clients; see docs/data.md."""

    clients: int = Field(default=10, ge=1, le=10_000)
    """The number of simulated sites."""
    alpha: float = Field(default=0.01, ge=1e-6, le=1e6)
    """The Dirichlet concentration of the label skew. Smaller is more non-IID."""
    scheme: Scheme = "by_client"
    """Dirichlet shares `by_client` or `by_class`, `even` (IID), `classes` or `MODULE:FUNCTION`."""
    classes: int | None = Field(default=None, ge=1, le=10_000)
    """With the scheme `classes`, how many each client holds: 2."""

    @property
    def is_dirichlet(self) -> bool:
        return self.scheme in ("by_client", "by_class")

    @property
    def is_own(self) -> bool:
        return ":" in self.scheme or self.scheme == IN_MEMORY

    @property
    def clients_are_known(self) -> bool:
        """A partitioner brings its own number."""
        return not self.is_own or "clients" in self.model_fields_set

    @model_validator(mode="after")
    def _fits_its_scheme(self) -> Self:
        if self.classes and self.scheme != "classes":
            raise ValueError("partition.classes needs partition.scheme=classes")
        return self
