"""`fedgen pool-scores`: put the sites' scores of the classifier into its run's result and report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedgen import files
from fedgen.errors import FedgenError
from fedgen.runs.aggregate import contents_of, used_releases
from fedgen.runs.changes import is_simulated
from fedgen.runs.folder import RunFolder, claim, read_run
from fedgen.runs.report.page import write_report
from fedgen.runs.sent_scores import add_score, pooled_scores


def pool_scores(path: Path, scores: Sequence[Path]) -> dict[str, Any]:
    run = read_run(path)
    if is_simulated(run.settings) or not run.result.exists():
        raise FedgenError(
            f"{path} is no finished run of real sites; give the one whose classifier they scored."
        )
    if absent := [score for score in scores if not files.user_path(score).is_file()]:
        raise FedgenError(
            f"{absent[0]} does not exist; give the files from `fedgen send-scores --release-to`."
        )
    if scores:
        with claim(run.path):
            for score in scores:
                add_score(run, files.user_path(score))
            return report_scores(run)
    return _required(run)


def report_scores(run: RunFolder) -> dict[str, Any]:
    """The caller must hold the run's folder."""
    pooled = _required(run)
    result = run.read_result().model_copy(update={"pooled_scores": pooled})
    write_report(run.report, contents_of(run, result, used_releases(run)))
    files.write_json(run.result, result.model_dump())
    return pooled


def _required(run: RunFolder) -> dict[str, Any]:
    if (pooled := pooled_scores(run)) is None:
        raise FedgenError(
            f"No site has scored the classifier that {run.path} has now; give the files from `fedgen "
            "send-scores`."
        )
    return pooled
