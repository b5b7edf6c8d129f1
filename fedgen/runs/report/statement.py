"""A page for a site's data-protection officer, from its ledger."""

from pathlib import Path
from typing import Any

from fedgen.runs.report.guarantee import Guarantee
from fedgen.runs.report.page import write_page


def write_statement(path: Path, spent: dict[str, Any]) -> None:
    """`spent` is what `fedgen privacy show --json` prints for a ledger."""
    total = Guarantee(spent["epsilon"], spent["delta"]) if spent["private"] else None
    units = {job["unit"] for job in spent["jobs"]}
    write_page(path, "statement.html", {"spent": spent, "total": total, "units": units})
