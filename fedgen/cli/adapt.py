"""`fedgen adapt`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedgen.cli.arguments import AsJson, Overrides
from fedgen.cli.output import say, table
from fedgen.cli.progress import reporting
from fedgen.cli.trained import Classifier, overall_names, with_interval
from fedgen.config.loading import given_values
from fedgen.formatting import listing, scored_images


def command(
    model: Annotated[
        Path,
        typer.Argument(metavar="MODEL", help="A run's folder, or the classifier that this site fetched."),
    ],
    data: Annotated[str, typer.Option(metavar="SOURCE", help="This site's labelled images.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The new classifier. Its ONNX copy goes beside it.")
    ],
    overrides: Overrides = None,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="This site's name, to leave out its own samples.")
    ] = None,
    as_json: AsJson = False,
    classifier: Classifier = None,
) -> None:
    """Train a site's own classifier on its images and the other sites' samples. It is not private.

    \b
    Example:
      fedgen adapt north.safetensors --data scans --site north --out own.safetensors
    """
    with reporting() as progress:
        from fedgen.api.adapt import adapt

        given = given_values(None, overrides or ())
        made = adapt(model, data, out, site=site, settings=given, classifier=classifier, progress=progress)
    found = made.comparison
    if as_json:
        facts = {
            "format": 1,
            "private": False,
            "measure": found and found.measure,
            "scores": made.scores,
            "weight": made.weight,
            "unseen": made.unseen,
            "comparison": found and found.model_dump(),
        }
        typer.echo(json.dumps(facts))
        return
    if found is None:
        say("There is no test split, and no image was held out, so nothing is scored.")
    else:
        images = scored_images(found.images, found.people, "held-out" if made.held_out else "test")
        names = overall_names(found.measure)
        say(f"{images}, with 95% intervals\n")
        rows = (
            (kind, *(with_interval(found.metrics[kind], key) for key in names))
            for kind in ("alone", "federated", "adapted")
        )
        table(("Classifier", *names.values()), rows)
    if made.held_out:
        say(
            "There is no test split. The saved classifier was then trained on the held-out images too. "
            "If they were in this site's release, they flatter the federated and adapted scores."
        )
    say(f"The synthetic samples weigh {made.weight:g} times as much as the real images.")
    if made.unseen:
        say(
            f"It also knows {listing(made.unseen)}, of which this site has no image. Alone, it could never "
            "name those, and so could never mistake one of the site's images for them."
        )
    say(f"Wrote {made.file} and {made.onnx}" if made.onnx else f"Wrote {made.file}")
    say("NOT PRIVATE: these files and scores can reveal your images. Keep them as you do the images.")
