"""A bench's folder: a run for each cell under cells/, and how it came about under records/."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from fedgen import files
from fedgen.benchmarks.cells import CELLS, Cell, digest
from fedgen.benchmarks.suite import Quality
from fedgen.errors import FedgenError
from fedgen.quality.scores import Scores
from fedgen.runs.folder import RunFolder, is_run, read_run
from fedgen.runs.result import Result

Status = Literal["done", "failed", "pending"]


class Record(BaseModel):
    """What a run's folder does not say. `cause` is that of the last attempt's failure."""

    format: Literal[1] = 1
    cause: str | None = None
    workers: int | None = None
    threads: int | None = None
    hardware: str = ""
    borrowed_from: str | None = None
    resumed: bool = False
    warnings: tuple[str, ...] = ()
    quality: dict[str, Scores] = Field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """A cell whose sample quality is still to come, or failed, has a `result` all the same."""

    cell: Cell
    status: Status
    record: Record
    result: Result | None
    quality: Scores | None


def quality_key(quality: Quality) -> str:
    return digest(quality.model_dump())


@dataclass(frozen=True)
class Store:
    path: Path

    def folder(self, cell: Cell) -> Path:
        return self.path / CELLS / cell.name

    def lock(self, cell: Cell) -> Path:
        return self.path / "records" / f".{cell.training}.lock"

    def record(self, cell: Cell) -> Record:
        path = self._record_file(cell)
        return files.read_json(path, Record, "restore or delete it", format=1) if path.exists() else Record()

    def note(self, cell: Cell, **changes: object) -> None:
        files.write_json(self._record_file(cell), self.record(cell).model_copy(update=changes).model_dump())

    def outcome(self, cell: Cell, quality: Quality | None) -> Outcome:
        record = self.record(cell)
        folder = self.folder(cell)
        result = None
        if (folder / "result.json").exists():
            try:
                result = read_run(folder).read_result()
            except FedgenError as error:
                return Outcome(cell, "failed", record.model_copy(update={"cause": str(error)}), None, None)
        scores = record.quality.get(quality_key(quality)) if quality and result else None
        if result and (scores or not quality or not has_samples(result)):
            return Outcome(cell, "done", record, result, scores)
        return Outcome(cell, "failed" if record.cause else "pending", record, result, None)

    def lender(self, cell: Cell) -> RunFolder | None:
        """A run, of this suite or another, that has every site's release for this cell's job."""
        for path in sorted(self.path.glob(f"{CELLS}/{cell.training}-*")):
            if path.name == cell.name or not is_run(path):
                continue
            try:
                run = read_run(path)
            except FedgenError:
                continue
            sites = run.state.sites
            if sites and all(status == "ok" and run.release(name).exists() for name, status in sites.items()):
                return run
        return None

    def _record_file(self, cell: Cell) -> Path:
        return self.path / "records" / f"{cell.name}.json"


def has_samples(result: Result) -> bool:
    """Whether the run made synthetic images, and has real ones to compare them with."""
    return result.accuracy is not None and (result.folder / "samples.png").exists()
