"""What a site's owner allows. It comes from the owner alone: never from a kit or from the server."""

from dataclasses import dataclass

from fedgen.errors import FedgenError


@dataclass(frozen=True)
class Limits:
    """`max_epsilon` and `max_delta` are totals over every job in the site's ledger."""

    max_epsilon: float
    max_delta: float = 1e-4
    max_parameters: int = 25_000_000
    max_steps: int = 100_000
    allow_non_private: bool = False
    allow_strategies: tuple[str, ...] = ()
    require_group: bool = False
    allow_denoiser: str | None = None

    def __post_init__(self) -> None:
        if not self.max_epsilon > 0:
            raise FedgenError(f"--max-epsilon cannot be {self.max_epsilon:g}; give a number above 0.")
        if not 0 < self.max_delta < 1:
            raise FedgenError(f"--max-delta cannot be {self.max_delta:g}; give a number between 0 and 1.")
