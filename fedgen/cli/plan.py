"""`fedgen plan`."""

from pathlib import Path
from typing import Annotated

import typer

from fedgen import files
from fedgen.cli.arguments import Overrides, Source
from fedgen.cli.output import say, table
from fedgen.cli.progress import reporting
from fedgen.config.loading import given_values
from fedgen.formatting import measure_name, percent


def command(
    source: Source,
    overrides: Overrides = None,
    epsilons: Annotated[str, typer.Option(metavar="E,E", help="The budgets to try.")] = "1,3,10",
    sites: Annotated[str, typer.Option(metavar="N,N", help="The numbers of sites to try.")] = "2,4,8",
    site_size: Annotated[
        int | None,
        typer.Option(min=2, metavar="N", help="Images at each site. By default all that fit, up to 500."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the table and the plot.")] = Path("runs/plan"),
) -> None:
    """Estimate what joining would gain, by simulation. It spends nothing, and its output is not private.

    \b
    Example:
      fedgen plan scans codec.kind=encoder --epsilons 1,10 --sites 2,3
    """
    with reporting() as progress:
        from fedgen.benchmarks import plan_files
        from fedgen.benchmarks.planning import forecast

        plan_files.require_free(out := files.user_path(out))
        given = given_values(None, overrides or ())
        found = forecast(source, given, epsilons.split(","), sites.split(","), site_size, progress)
        plan_files.write_plan(out, found)
    score = measure_name(found.measure).capitalize()
    say(f"{score} on {found.test_images:,} images, for sites of {found.site_size:,} images each\n")
    rows = []
    for one in found.points:
        scores = (
            "–"
            if value is None
            else "{} ({:.0f}–{:.0f})".format(percent(value), *(100 * end for end in found.interval(value)))
            for value in (found.alone, one.federated, one.shared, one.adapted)
        )
        rows.append((f"{one.epsilon:g}", f"{one.sites:,}", *scores))
    table(("ε", "Sites", "Alone", "Local noise", "Shared noise", "Adapted"), rows, left=())
    say("The middle two are the federated classifier's. Shared noise asks the sites to trust each other.")
    if any(None in (one.federated, one.shared) for one in found.points):
        say("A dash means that no class stood out from the noise, or that there is no noise to share.")
    say(
        "The ranges are 95% intervals for so few test images; where two overlap, the gap may be chance. "
        "Each row is one simulation, whose noise adds to that, and its sites are alike, which real ones "
        "are not."
    )
    say(f"Wrote plan.csv, plan.png and plan.pdf in {out}")
    say(
        "NOT PRIVATE: these figures read the images without noise, and no ledger was charged. Settings that "
        "are chosen by them are outside the guarantee, unless the images are public."
    )
