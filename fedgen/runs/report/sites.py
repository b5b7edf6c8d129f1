"""The report's comparison of each site alone, federated and adapted."""

import math
from typing import Any

from fedgen.runs.result import COMPARED, Result

_MOST_ROWS, _MOST_COLUMNS = 30, 12


def sites(result: Result) -> dict[str, Any] | None:
    """`matrix` has, for each `shown` site, its scores on the test images of each of the `homes`."""
    scored = [(client, client.comparison) for client in result.clients if client.comparison]
    if not (shown := scored[:_MOST_ROWS]):
        return None
    measure = result.site_measure
    lowest = min(one["intervals"][measure][0] for _, found in shown for one in found.metrics.values())
    step = next(step for step in (0.02, 0.05, 0.1, 0.25) if 1 - lowest <= 4 * step)
    homes = [client for client, found in shown if found.own_images][:_MOST_COLUMNS]
    matrix = [
        (client.name, [found.elsewhere.get(home.name, found.accuracies) for home in homes])
        for client, found in shown
        if len(homes) > 1
    ]
    return {
        "means": {kind: result.site_scores[kind] for kind in COMPARED if kind in result.site_scores},
        "shown": [client for client, _ in shown],
        "omitted": len(scored) - len(shown),
        "ticks": [1 - step * at for at in range(math.ceil((1 - lowest) / step), -1, -1)],
        "homes": homes,
        "matrix": matrix,
    }
