"""A page for a site's data-protection officer, from its ledger."""

from pathlib import Path
from typing import Any

from fedgen.runs.report.guarantee import Guarantee
from fedgen.runs.report.templating import write_page


def write_statement(path: Path, spent: dict[str, Any]) -> None:
    """`spent` is what `fedgen privacy show --json` prints for a ledger."""
    total = Guarantee(spent["epsilon"], spent["delta"]) if spent["private"] else None
    units = {job["unit"] for job in spent["jobs"]}
    # Of several units, the total can claim no more than the weakest.
    unit = next((one for one in ("record", "auto", "group") if one in units), "record")
    write_page(path, "statement.html", {"spent": spent, "total": total, "units": units, "unit": unit})
