"""`fedgen privacy show`: what a ledger, a release or a classifier has spent."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedgen import files
from fedgen.classifier.header import Header
from fedgen.errors import FedgenError, ReleaseError
from fedgen.privacy.ledger import Charge, Cost, Ledger, total
from fedgen.release_header import read_header, untrained


def spent(path: Path) -> dict[str, Any]:
    """For a state folder, a ledger, a release or a classifier. Without privacy, the totals are None."""
    path = files.user_path(path)
    if not path.exists():
        raise FedgenError(f"{path} does not exist; give a site's --state folder, or a release file.")
    if path.is_file() and path.name != "ledger.json":
        with suppress(FedgenError):
            stated = (card := Header.read(path)).model_dump(
                include={"private", "epsilon", "delta", "unit", "sharing"}
            )
            stated["adapted"] = card.is_adapted
            return {"format": 1, "kind": "classifier", "path": str(path), "jobs": [stated]} | stated
        return _summary("release", path, [_of_release(path)])
    ledger = Ledger(path if path.is_dir() else path.parent)
    if (content := ledger.read()) is None:
        raise FedgenError(
            f"There is no ledger in {path}; give the --state folder of a site that has trained."
        )
    return _summary("ledger", ledger.path, [(one.cost, _of_charge(one, ledger)) for one in content.charges])


def _of_charge(charge: Charge, ledger: Ledger) -> dict[str, Any]:
    """The tensors are those of its last release, while that is kept. An older ledger has no hashes."""
    facts = charge.order.model_dump(exclude={"settings"}) | charge.model_dump(include={"time", "released"})
    path = ledger.stored(charge.order, charge.released)
    hashes = charge.sha256
    tensors = []
    if path.exists() and (not hashes or hashes[-1] == files.sha256(path)):
        hashes = hashes or (files.sha256(path),)
        shapes = read_header(path).shapes
        tensors = [
            {"part": name.partition(".")[0], "name": name, "shape": shapes[name]} for name in sorted(shapes)
        ]
    return facts | {"sha256": hashes, "tensors": tensors}


def _of_release(path: Path) -> tuple[Cost, dict[str, Any]]:
    try:
        release = read_header(path)
    except ReleaseError as error:
        raise FedgenError(f"{path} cannot be read, because {error}.") from error
    stated = release.metadata
    facts = stated.model_dump(include={"private", "epsilon", "delta", "events", "sharing"})
    cost = Cost(strategy=stated.job.strategy, unit=stated.job.privacy.unit, **facts)
    return cost, {"site": stated.site, "untrained": untrained(release)}


def _summary(kind: str, path: Path, jobs: list[tuple[Cost, dict[str, Any]]]) -> dict[str, Any]:
    # A stored job can claim privacy and have no ε, if its strategy made a faulty plan.
    jobs = [
        (one.model_copy(update={"private": False}) if one.epsilon is None else one, at) for one, at in jobs
    ]
    costs = [cost for cost, _ in jobs]
    epsilon, delta = total(costs) if all(cost.epsilon is not None for cost in costs) else (None, None)
    is_shared = epsilon is not None and any(cost.sharing for cost in costs)
    alone = (cost.sharing.colluding_epsilon if cost.sharing else cost.epsilon or 0 for cost in costs)
    return {
        "format": 1,
        "kind": kind,
        "path": str(path),
        "private": all(cost.private for cost in costs),
        "epsilon": epsilon,
        "delta": delta,
        "colluding_epsilon": math.fsum(alone) if is_shared else None,
        "jobs": [facts | cost.model_dump() for cost, facts in jobs],
    }
