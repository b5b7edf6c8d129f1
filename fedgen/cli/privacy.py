"""`fedgen privacy`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fedgen import files
from fedgen.cli.arguments import AsJson, PlainCommand, Words, settings_from
from fedgen.cli.output import say, table
from fedgen.cli.progress import reporting
from fedgen.config.baselines import caveat
from fedgen.config.privacy import Accountant
from fedgen.errors import FedgenError
from fedgen.formatting import at_most, protected

app = typer.Typer(help="Look into the privacy guarantee.", no_args_is_help=True, rich_markup_mode=None)

Steps = Annotated[int, typer.Option(metavar="T", help="Steps of DP-SGD.")]
Delta = Annotated[float, typer.Option(metavar="D", help="δ.")]
Rate = Annotated[
    float | None, typer.Option(metavar="Q", help="Poisson sampling: a record's chance of joining a step.")
]
Participations = Annotated[
    int | None, typer.Option(metavar="K", help="Balanced sampling: one secret step in each of K epochs.")
]
Submodels = Annotated[
    int, typer.Option(metavar="D", help="Disjoint submodels, of which a record trains one. Dropout is 2.")
]
Shared = Annotated[
    float,
    typer.Option(metavar="F", help="The common weights' part of the squared clip norm. Jobs have 0.25."),
]
Method = Annotated[Accountant, typer.Option(help="Privacy-loss distributions, or the looser Rényi bounds.")]

# Only a site's own ledger knows whether its data named people.
_AT_THE_SITE = {
    "group": "Each person is protected, with all their images at this site.",
    "auto": "Some files here name nobody. A person with several of those has a far weaker guarantee.",
}


def _question(*figures: Any) -> Any:
    from fedgen.privacy.calculator import Question

    question = Question(*figures)
    if question.participations and question.submodels > 1:
        typer.echo("Submodels together with balanced sampling are not analysed, and get no credit.", err=True)
    return question


@app.command(cls=PlainCommand)
def epsilon(
    noise: Annotated[float, typer.Option(metavar="S", help="The noise's spread over the clip norm.")],
    steps: Steps,
    delta: Delta = 1e-5,
    sample_rate: Rate = None,
    participations: Participations = None,
    submodels: Submodels = 1,
    shared: Shared = 0,
    accountant: Method = "pld",
    as_json: AsJson = False,
) -> None:
    """Print the ε of a run of DP-SGD.

    \b
    Example:
      fedgen privacy epsilon --noise 1 --steps 300 --participations 25
    """
    found = _question(steps, delta, sample_rate, participations, submodels, shared, accountant).epsilon(noise)
    if as_json:
        typer.echo(json.dumps({"epsilon": found}))
    else:
        say(f"ε={at_most(found, 4)} at δ={delta:g}")


@app.command(cls=PlainCommand)
def noise(
    epsilon: Annotated[float, typer.Option(metavar="E", help="The ε to stay within.")],
    steps: Steps,
    delta: Delta = 1e-5,
    sample_rate: Rate = None,
    participations: Participations = None,
    submodels: Submodels = 1,
    shared: Shared = 0,
    accountant: Method = "pld",
    as_json: AsJson = False,
) -> None:
    """Print the least noise multiplier with which a run of DP-SGD stays within an ε.

    \b
    Example:
      fedgen privacy noise --epsilon 10 --steps 300 --sample-rate 0.08 --submodels 3
    """
    question = _question(steps, delta, sample_rate, participations, submodels, shared, accountant)
    found = question.noise(epsilon)
    if as_json:
        typer.echo(json.dumps({"noise": found, "epsilon": question.epsilon(found)}))
    else:
        say(f"A noise multiplier of {at_most(found, 4)} stays within ε={epsilon:g} at δ={delta:g}")


@app.command(cls=PlainCommand)
def audit(words: Words = None, as_json: AsJson = False) -> None:
    """Attack the mechanisms of these settings with canaries. Exits with status 1 if that refutes their ε.

    \b
    Example:
      fedgen privacy audit epsilon=1
    """
    settings = settings_from(words)
    with reporting() as progress:
        from fedgen.api.audit import audit_settings

        found = audit_settings(settings, progress)
    if as_json:
        typer.echo(json.dumps({"format": 1} | vars(found)))
    else:
        rows = ((name, *(f"{value:.2f}" for value in part.values())) for name, part in found.parts.items())
        table(("Release", "ε claimed", "ε found"), rows)
        say(f"Claimed: ε={at_most(found.epsilon_claimed)} at δ={found.delta:g}")
        say(
            f"Found:   ε≥{found.epsilon_lower_bound:.2f} for all releases together, with "
            f"{found.confidence:.0%} confidence, from {found.canaries:,} canaries"
        )
        say(
            "THE CLAIM IS REFUTED."
            if found.refuted
            else "The claim stands. An audit can refute one, but not prove it."
        )
    if found.refuted:
        raise typer.Exit(1)


@app.command(cls=PlainCommand)
def show(
    path: Annotated[
        Path | None,
        typer.Argument(help="A site's --state folder (by default, yours), a release or a classifier."),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a ledger as a page for a data-protection officer."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print what a ledger, a release or a classifier has spent."""
    from fedgen.api.privacy import spent

    found = spent(path or files.state_folder())
    if html:
        _write_statement(files.user_path(html), found)
    if as_json:
        typer.echo(json.dumps(found))
        return
    say(f"The {found['kind']} {found['path']}\n")
    if found["kind"] == "ledger":
        rows = (
            (
                job["time"],
                job["federation"][:16],
                job["site"],
                job["strategy"],
                job["unit"],
                _state(job),
                *_price(job),
            )
            for job in found["jobs"]
        )
        table(("Charged", "Federation", "Site", "Strategy", "Unit", "State", "ε", "δ"), rows, left=range(6))
    elif found["kind"] == "release":
        _show_release(found["jobs"][0])
    elif found["adapted"]:
        say("NOT PRIVATE: a site adapted it to its own images, and it can reveal them.")
        return
    else:
        say("As its server states it, for the site with the weakest guarantee:")
    if found["private"]:
        _show_total(found)
        _show_assumptions(found)
        if note := caveat(job["strategy"] for job in found["jobs"] if "strategy" in job):
            say(note)
    else:
        say("NOT PRIVATE: a job had privacy off or seeded noise, and its images have no guarantee.")


def _show_total(found: dict[str, Any]) -> None:
    units = {job["unit"] for job in found["jobs"]}
    total = f"ε={at_most(found['epsilon'])}, δ={found['delta']:g}"
    if len(units) > 1:
        whom = "with one image" if "record" in units else "whom the data named in every job"
        say(f"In all: {total}; but the jobs' units differ, so that holds only for a person {whom}")
        return
    unit = min(units, default="record")
    say(f"In all: {total} for {protected(unit)}")
    if found["kind"] == "ledger" and unit in _AT_THE_SITE:
        say(_AT_THE_SITE[unit])


def _show_assumptions(found: dict[str, Any]) -> None:
    from fedgen.privacy.assumption import Assumption

    for sharing in dict.fromkeys(Assumption(**job["sharing"]) for job in found["jobs"] if job["sharing"]):
        say(f"{sharing.sentence}. The roster's fingerprint is {sharing.roster}.")
    if found.get("colluding_epsilon") and found["jobs"][1:]:
        say(f"If all other sites collude, the total is ε={at_most(found['colluding_epsilon'])}.")


def _write_statement(path: Path, found: dict[str, Any]) -> None:
    from fedgen.api.out_files import require_free
    from fedgen.runs.report.statement import write_statement

    if found["kind"] != "ledger":
        raise FedgenError("--html makes its page from a ledger; give a site's --state folder.")
    require_free(path, "statement")
    write_statement(path, found)
    typer.echo(f"Wrote {path}", err=True)


def _show_release(job: dict[str, Any]) -> None:
    from pydantic import TypeAdapter

    from fedgen.privacy.accounting.events import Event, mechanism_of

    say(f"As the site {job['site']} states it, for {job['strategy']}:")
    events = TypeAdapter(list[Event]).validate_python(job["events"])
    rows = ((one.name, ", ".join(mechanism_of(one))) for one in events if one.name not in job["untrained"])
    table(("Release", "Mechanism"), rows, left=(0, 1))
    if job["untrained"]:
        say("The site was too small to train a network. That share went to the prior, or was not spent.")


def _state(job: dict[str, Any]) -> str:
    return ("released" if job["released"] else "unfinished") + ("" if job["private"] else ", NOT PRIVATE")


def _price(job: dict[str, Any]) -> tuple[str, str]:
    return ("off", "") if job["epsilon"] is None else (at_most(job["epsilon"]), f"{job['delta']:g}")
