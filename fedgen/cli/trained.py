"""`fedgen predict`, `fedgen evaluate` and `fedgen sample`."""

import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fedgen import files
from fedgen.cli.arguments import AsJson, Overrides, Source
from fedgen.cli.output import say, table
from fedgen.cli.progress import reporting
from fedgen.config.loading import given_values
from fedgen.config.privacy import PrivacySettings
from fedgen.errors import FedgenError
from fedgen.formatting import at_most, protected, scored_images

Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a finished run.")]
Trained = Annotated[
    Path, typer.Argument(metavar="RUN", help="The folder of a finished run, or a classifier.safetensors.")
]
Classifier = Annotated[
    str | None,
    typer.Option(
        metavar="MODULE:FUNCTION", help="Builds the classifier, if the run trained one of your own."
    ),
]


def predict(
    run: Trained,
    source: Source,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="By default, standard output.")] = None,
    classifier: Classifier = None,
) -> None:
    """Classify every image in SOURCE. Columns: file, label, and a probability for each class."""
    with reporting() as progress:
        from fedgen.api import out_files, trained

        reading = given_values(None, overrides or ())
        if out:
            out_files.require_free(out, "predictions", source)
        found = trained.predict(run, source, settings=reading, classifier=classifier, progress=progress)
        table = out_files.predictions_csv(found.files, found.classes, found.probabilities)
    if out:
        files.write_bytes(out, table)
        typer.echo(f"Wrote {len(found.files):,} predictions to {out}")
    else:
        sys.stdout.buffer.write(table)


def evaluate(
    run: Trained,
    source: Source,
    overrides: Overrides = None,
    as_json: AsJson = False,
    classifier: Classifier = None,
) -> None:
    """Score the classifier on SOURCE: its test split if it has one. The scores are not private."""
    with reporting() as progress:
        from fedgen.api import trained

        reading = given_values(None, overrides or ())
        scores = vars(
            trained.evaluate(run, source, settings=reading, classifier=classifier, progress=progress)
        )
    if as_json:
        typer.echo(json.dumps(scores))
    else:
        print_scores(scores)


def sample(
    run: Run,
    count: Annotated[int, typer.Option(min=1, max=5_000_000, metavar="N", help="How many images.")],
    out: Annotated[
        Path, typer.Option(metavar="PATH", help="An .npz file, or a new folder for PNGs by class.")
    ],
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**32 - 1, metavar="N", help="Repeat a draw. By default, a new one."),
    ] = None,
    refined: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="The share that the restorer cleans up. By default, the run's.",
        ),
    ] = None,
    denoiser: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="The run's own denoiser, if it had one.")
    ] = None,
    strategy: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="The run's own strategy, if it had one.")
    ] = None,
) -> None:
    """Draw more synthetic images from a run's releases. It costs no further privacy."""
    as_arrays = out.suffix.lower() == ".npz"
    with reporting() as progress:
        from fedgen.api import out_files
        from fedgen.api.sample import sample as draw
        from fedgen.data.images import ImageSet
        from fedgen.data.readers.npz import write_npz
        from fedgen.runs.folder import read_run

        out_files.require_free(out, "synthetic" if as_arrays else "folder")
        if not (folder := read_run(run)).settings.codec.has_pictures:
            raise FedgenError(
                f"{run} was made with codec.pictures=0, so its samples have no pictures to draw; "
                f"their latents are in {folder.synthetic}."
            )
        found = draw(
            run, count, seed=seed, refined=refined, strategy=strategy, denoiser=denoiser, progress=progress
        )
        images = ImageSet(found.images, found.labels, found.classes)
        if as_arrays:
            write_npz(out, images, "synthetic")
        else:
            out_files.write_class_folders(out, images)
    typer.echo(f"Wrote {len(images):,} synthetic images to {out}")
    typer.echo(f"Privacy: {_guarantee(folder.settings.privacy)}")


def _guarantee(privacy: PrivacySettings) -> str:
    if privacy.private:
        budget = f"ε={at_most(privacy.epsilon)}, δ={privacy.delta:g} for {protected(privacy.unit)}"
        return f"the run's {budget}; sampling costs no further privacy"
    cause = "privacy.epsilon=inf" if math.isinf(privacy.epsilon) else "privacy.reproducible=true"
    return f"NOT PRIVATE (the run had {cause}); these images may reveal the real ones"


_OVERALL = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auroc": "AUROC"}
_BY_CLASS = {"sensitivity": "Sensitivity", "specificity": "Specificity", "auroc": "AUROC"}


def overall_names(measure: str) -> dict[str, str]:
    """By key, with the headline `measure` first."""
    return {measure: ""} | _OVERALL


def print_scores(scores: Mapping[str, Any]) -> None:
    from fedgen.metrics import class_sizes, headline

    say(f"{scored_images(scores['images'], scores['people'])}, with 95% intervals\n")
    names = overall_names(headline(class_sizes(scores)))
    table(("Score", "Value"), ((name, with_interval(scores, key)) for key, name in names.items()))
    rows = (
        (one["name"], f"{one['images']:,}", *(with_interval(one, key) for key in _BY_CLASS))
        for one in scores["classes"]
    )
    table(("Class", "Images", *_BY_CLASS.values()), rows)
    say("Not private: these scores come from your images as they are, and no guarantee covers sharing them.")


def with_interval(scores: Mapping[str, Any], key: str) -> str:
    if scores[key] is None:
        return "–"
    low, high = scores["intervals"][key]
    return f"{scores[key]:.3f} ({low:.3f}–{high:.3f})"
