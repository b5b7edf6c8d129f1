"""`fedgen status`: each site's state in a run, while its server runs or after."""

from pathlib import Path
from typing import Any

from fedgen.runs.folder import is_in_use, read_latest
from fedgen.runs.rosters import lacking


def status(path: Path) -> dict[str, Any]:
    """`stage` is `collecting`, `aggregating` or `finished`. A site's `since` is None if it is not known."""
    run = read_latest(path)
    sites: list[dict[str, Any]] = []
    state = run.state
    running = is_in_use(run.path)
    clients = {one.name: one for one in run.read_result().clients} if run.result.exists() else {}
    known: dict[str, str] = dict.fromkeys(state.answered, "ok") | dict(state.sites or {})
    for name in sorted(known | state.activity):
        seen, since = state.activity.get(name, (known.get(name, ""), None))
        # What a stopped server last saw of a connection no longer holds.
        is_live = seen in ("connected", "ready", "training", "uploading")
        client = clients.get(name)
        guarantee = {"epsilon": client and client.epsilon, "delta": client and client.delta}
        now = "not connected" if is_live and not running else seen
        now = "outlier" if client and client.status == "outlier" else now
        sites.append({"name": name, "status": now, "since": since if now == seen else None} | guarantee)
    awaits = state.sites is None or not state.activity.keys() <= state.sites.keys()
    pending = [
        one["name"] for one in sites if one["status"] not in ("ok", "ready", "revoked", "rejected", "outlier")
    ]
    uploaded = {one["name"] for one in sites if one["status"] == "ok"}
    unfinished = [roster for roster in state.rosters if awaits and not roster.sites.keys() <= uploaded]
    return {
        "format": 1,
        "path": str(run.path),
        "running": running,
        "stage": "collecting" if awaits else "finished" if clients else "aggregating",
        "keeps_earlier_result": run.is_draft and not run.result.exists(),
        "round": state.round,
        "rounds": run.settings.rounds,
        "sites": sites,
        "awaited": pending if awaits else [],
        "notices": [lacking(roster, uploaded, run.settings.privacy.epsilon) for roster in unfinished],
    }
