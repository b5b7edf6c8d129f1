"""`fedgen predict`, `fedgen evaluate` and `fedgen sample`."""

import json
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
from fedgen.errors import FedgenError
from fedgen.formatting import counted, scored_images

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
    threshold: Annotated[
        list[str] | None, typer.Option(metavar="CLASS=P", help="Give this label from this probability up.")
    ] = None,
    by_person: Annotated[bool, typer.Option("--by-person", help="One row for each person.")] = False,
) -> None:
    """Classify every image in SOURCE. Columns: file, label, each class's probability, and unfamiliar.

    \b
    Example:
      fedgen predict north.safetensors new-scans --threshold tumour=0.2 --out predictions.csv
    """
    pairs = [word.rpartition("=")[::2] for word in threshold or ()]
    if not all(name for name, _ in pairs) or len(dict(pairs)) < len(pairs):
        raise FedgenError("Give --threshold as CLASS=P, such as tumour=0.2, once for each class.")
    with reporting() as progress:
        from fedgen.api import out_files, trained

        reading = given_values(None, overrides or ())
        if out:
            out_files.require_free(out, "predictions", source)
        options: dict[str, Any] = {
            "classifier": classifier,
            "thresholds": dict(pairs),
            "by_person": by_person,
        }
        found = trained.predict(run, source, settings=reading, progress=progress, **options)
        table = out_files.predictions_csv(found)
    if out:
        files.write_bytes(out, table)
        typer.echo(f"Wrote {len(found.labels):,} predictions to {out}")
    else:
        sys.stdout.buffer.write(table)


def evaluate(
    run: Trained,
    source: Source,
    overrides: Overrides = None,
    as_json: AsJson = False,
    classifier: Classifier = None,
    sensitivity: Annotated[
        float | None,
        typer.Option(metavar="S", help="Find each class's threshold for this sensitivity, such as 0.9."),
    ] = None,
) -> None:
    """Score the classifier on SOURCE: its test split if it has one. The scores are not private."""
    with reporting() as progress:
        from fedgen.api import trained

        reading = given_values(None, overrides or ())
        scores = vars(
            trained.evaluate(
                run,
                source,
                settings=reading,
                classifier=classifier,
                sensitivity=sensitivity,
                progress=progress,
            )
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
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="folder, npz, or dpimagebench for an .npz of x and y. By default, as --out ends.",
        ),
    ] = None,
    share_score: Annotated[
        bool,
        typer.Option(
            "--share-score", help="Put the picture score in the data card, though it is not private."
        ),
    ] = False,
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
    with reporting() as progress:
        from fedgen.api.export import format_for
        from fedgen.api.sample import sample as draw
        from fedgen.runs.data_card import guarantee
        from fedgen.runs.folder import read_run

        chosen = format_for(out, format)
        if not (folder := read_run(run)).settings.has_pictures:
            raise FedgenError(
                f"{run} was made with codec.pictures=0, so its samples have no pictures to draw; "
                f"their latents are in {folder.synthetic}, and a public.bundle would decode them."
            )
        found = draw(
            run,
            count,
            seed=seed,
            refined=refined,
            share_score=share_score,
            strategy=strategy,
            denoiser=denoiser,
            progress=progress,
        )
        found.save(out, chosen)
    noun = "preview" if folder.settings.picture_kind == "previews" else "synthetic image"
    typer.echo(f"Wrote {counted(len(found), noun)} to {out}")
    privacy = folder.settings.privacy
    stated = guarantee(privacy)
    typer.echo(
        f"Privacy: the run's {stated}; sampling costs no further privacy"
        if privacy.private
        else f"Privacy: {stated}"
    )


_OVERALL = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auroc": "AUROC"}
_BY_CLASS = {"sensitivity": "Sensitivity", "specificity": "Specificity", "auroc": "AUROC"}
_AT_A_POINT = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}


def overall_names(measure: str) -> dict[str, str]:
    """By key, with the headline `measure` first."""
    return {measure: ""} | _OVERALL


def print_scores(scores: Mapping[str, Any]) -> None:
    say(f"{scored_images(scores['images'], scores['people'])}, with 95% intervals\n")
    _print_tables(scores, "Images")
    if people := scores["by_person"]:
        mixed = (
            f"; {people['mixed']:,} whose images have several labels are left out" if people["mixed"] else ""
        )
        say(
            f"{counted(people['images'], 'person', 'people')}, by the mean of their images' "
            f"probabilities{mixed}\n"
        )
        _print_tables(people, "People")
    if scores["unfamiliar"] is not None:
        say(f"Unfamiliar: {scores['unfamiliar']:,} of the {counted(scores['images'], 'image')}")
    if scores["operating_points"]:
        say(
            "Use a threshold with `fedgen predict --threshold CLASS=P`"
            + (", and one for people with --by-person" if people else "")
            + ". It was chosen on these images, so confirm it on others. PPV and NPV need their prevalence."
        )
    say("Not private: these scores come from your images as they are, and no guarantee covers sharing them.")


def _print_tables(scores: Mapping[str, Any], unit: str) -> None:
    from fedgen.metrics import class_sizes, headline

    overall = [
        (name, with_interval(scores, key))
        for key, name in overall_names(headline(class_sizes(scores))).items()
    ]
    table(("Score", "Value"), [*overall, ("Calibration error", f"{scores['calibration_error']:.3f}")])
    rows = (
        (one["name"], f"{one['images']:,}", *(with_interval(one, key) for key in _BY_CLASS))
        for one in scores["classes"]
    )
    table(("Class", unit, *_BY_CLASS.values()), rows)
    if points := scores["operating_points"]:
        rows = (
            (one["name"], f"{one['threshold']:.6g}", *(with_interval(one, key) for key in _AT_A_POINT))
            for one in points
        )
        say("At the sensitivity that you asked for:")
        table(("Class", "Threshold", *_AT_A_POINT.values()), rows)


def with_interval(scores: Mapping[str, Any], key: str) -> str:
    if scores[key] is None:
        return "–"
    low, high = scores["intervals"][key]
    return f"{scores[key]:.3f} ({low:.3f}–{high:.3f})"
