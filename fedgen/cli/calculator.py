"""`fedgen privacy epsilon` and `fedgen privacy noise`."""

import json
from typing import Annotated, Any

import typer

from fedgen.cli.arguments import AsJson
from fedgen.cli.output import say
from fedgen.config.settings import Accountant
from fedgen.formatting import at_most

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


def _question(*figures: Any) -> Any:
    from fedgen.api.calculator import Question

    question = Question(*figures)
    if question.participations and question.submodels > 1:
        typer.echo("Submodels together with balanced sampling are not analysed, and get no credit.", err=True)
    return question
