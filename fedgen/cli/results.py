"""What `fedgen run` prints before and after a run."""

from collections.abc import Sequence

import numpy as np

from fedgen.api.simulation.preparing import Simulation
from fedgen.cli.output import say, say_assumed, table
from fedgen.config.privacy import PrivacySettings
from fedgen.formatting import at_most, duration, listing, measure_name, percent, size
from fedgen.privacy.accounting import composition
from fedgen.privacy.accounting.events import mechanism_of
from fedgen.privacy.plan import Plan
from fedgen.runs.result import COMPARED, Client, Result

_MOST_CLIENTS = 30
_MAIN_CLASSES = 3


def print_preview(simulation: Simulation) -> None:
    train = simulation.data.train
    shares = simulation.shares
    height, width = train.size
    say(
        f"{len(train):,} training images of {height}×{width}×{train.channels} in {len(train.classes)} classes"
    )
    say_assumed(simulation.data.assumed_public)
    empty = sum(not len(share) for share in shares.values())
    say(f"\nPartition over {len(shares):,} clients, {empty:,} of them empty (true counts, not private):")
    rows = [
        (name, f"{len(share):,}", _main_classes(train.labels[share], train.classes))
        for name, share in shares.items()
    ]
    table(("Client", "Images", "Classes"), rows, left=(0, 2))
    _print_plan(simulation.plan, simulation.settings.privacy)
    if sharing := simulation.assumption:
        say(f"{sharing.sentence}.")


def _main_classes(labels: np.ndarray, classes: Sequence[str]) -> str:
    counts = np.bincount(labels, minlength=len(classes))
    held = [index for index in np.argsort(-counts, kind="stable") if counts[index]]
    named = [f"{classes[index]} {counts[index]:,}" for index in held[:_MAIN_CLASSES]]
    return ", ".join(named + ([f"and {len(held) - len(named)} more"] if held[_MAIN_CLASSES:] else []))


def _print_plan(plan: Plan, privacy: PrivacySettings) -> None:
    if plan.epsilon is None:
        say("Privacy is off: nothing is clipped or noised.")
        return
    say(f"Each client's budget, ε={at_most(plan.epsilon)} and δ={plan.delta:g} in all:")
    costs = composition.alone(plan.events, plan.delta, privacy.accountant)
    rows = ((event.name, ", ".join(mechanism_of(event)), at_most(epsilon)) for event, epsilon in costs)
    table(("Release", "Mechanism", "ε alone"), rows, left=(0, 1))
    say("Together the releases cost less than the sum of that column.")
    if privacy.reproducible:
        say("NOT PRIVATE: privacy.reproducible=true lets anyone who knows the seed remove the noise.")


def print_result(result: Result) -> None:
    say("")
    table(("Client", "Status", "ε", "δ", "Upload"), _client_rows(result.clients), left=(0, 1))
    stages = [*result.stages.items(), ("total", result.seconds)]
    table(("Stage", "Time"), ((stage, duration(seconds)) for stage, seconds in stages))
    _print_site_scores(result)
    for sentence in result.shortcomings:
        say(f"Warning:  {sentence}")
    say(": ".join(result.score_line("{:.2%}".format)))
    if result.picture_line:
        say(f"Pictures: {result.picture_line}")
    if result.agreement_line:
        say(f"Sites:    agreement {result.agreement_line}")
    say(f"Method:   {result.method}")
    say(f"Privacy:  {result.guarantee}")
    if encoder := result.encoder:
        say(f"Encoder:  {encoder.name} at {encoder.resolution} pixels; its training data counts as public")
    say(f"Folder:   {result.folder}")
    say(f"Report:   {result.folder / 'report.html'}")
    say_assumed(result.assumed_public)
    if missing := [client.name for client in result.clients if client.status != "ok"]:
        say(f"The run went on without {len(missing)} of {len(result.clients)} clients: {listing(missing)}.")


def _print_site_scores(result: Result) -> None:
    if not (means := result.site_scores):
        return
    kinds = [kind for kind in COMPARED if kind in means]
    rows = [
        (one.name, f"{found.images:,} {'own' if found.own_images else 'common'}", found.accuracies)
        for one in result.clients
        if (found := one.comparison)
    ]
    shown = [*(rows if len(rows) <= _MOST_CLIENTS else []), ("mean", "", means)]
    say(f"Each site's {measure_name(result.site_measure)} (not private):")
    table(
        ("Client", "Test images", *map(str.capitalize, kinds)),
        ((name, images, *(percent(scores[kind]) for kind in kinds)) for name, images, scores in shown),
    )


def _client_rows(clients: Sequence[Client]) -> list[Sequence[str]]:
    def row(name: str, client: Client, upload: int) -> Sequence[str]:
        if client.status not in ("ok", "outlier"):
            return name, client.status, "", "", ""
        if client.epsilon is None:
            return name, client.status, "off", "", size(upload)
        return name, client.status, at_most(client.epsilon), f"{client.delta:g}", size(upload)

    done = [client for client in clients if client.status == "ok"]
    if len(done) <= _MOST_CLIENTS:
        return [row(client.name, client, client.upload_bytes) for client in clients]
    weakest = max(done, key=lambda client: client.epsilon or 0)
    together = row(f"{len(done):,} clients, uploads summed", weakest, sum(c.upload_bytes for c in done))
    return [
        together,
        *(row(client.name, client, client.upload_bytes) for client in clients if client.status != "ok"),
    ]
