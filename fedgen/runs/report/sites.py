"""The report's comparison of each site alone, federated and adapted."""

import math
from dataclasses import dataclass

from fedgen.runs.result import COMPARED, Client, Result

_MOST_ROWS, _MOST_COLUMNS = 30, 12


@dataclass(frozen=True)
class Sites:
    """`matrix` has, for each shown site, its scores on the test images of each of the `homes`."""

    means: dict[str, float]
    shown: list[Client]
    omitted: int
    ticks: list[float]
    homes: list[Client]
    matrix: list[tuple[str, list[dict[str, float]]]]

    @property
    def lowest(self) -> float:
        return self.ticks[0]


def sites(result: Result) -> Sites | None:
    scored = [(client, client.comparison) for client in result.clients if client.comparison]
    if not (shown := scored[:_MOST_ROWS]):
        return None
    measure = result.site_measure
    lowest = min(one["intervals"][measure][0] for _, found in shown for one in found.metrics.values())
    step = next(step for step in (0.02, 0.05, 0.1, 0.25) if 1 - lowest <= 4 * step)
    ticks = [1 - step * at for at in range(math.ceil((1 - lowest) / step), -1, -1)]
    homes = [client for client, found in shown if found.own_images][:_MOST_COLUMNS]
    matrix = [
        (client.name, [found.elsewhere.get(home.name, found.accuracies) for home in homes])
        for client, found in shown
        if len(homes) > 1
    ]
    means = {kind: result.site_scores[kind] for kind in COMPARED if kind in result.site_scores}
    return Sites(means, [client for client, _ in shown], len(scored) - len(shown), ticks, homes, matrix)
