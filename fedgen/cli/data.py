"""`fedgen data`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedgen import files
from fedgen.cli.arguments import Overrides, Source
from fedgen.cli.output import say, say_assumed, table
from fedgen.cli.progress import reporting
from fedgen.config.loading import load_settings
from fedgen.config.settings import Settings
from fedgen.errors import FedgenError
from fedgen.formatting import listing
from fedgen.progress import Progress

if TYPE_CHECKING:
    from fedgen.data.sources import Inspection

_SHEET = "contact-sheet.png"
_SKIPPED_SHOWN = 5


def command(
    source: Source,
    overrides: Overrides = None,
    export: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Write images, labels, classes, people and file names."),
    ] = None,
    sheet: Annotated[Path | None, typer.Option(metavar="FILE.png", help=f"By default {_SHEET}.")] = None,
    client: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Only this client's share of a simulation's partition, from 0."
        ),
    ] = None,
) -> None:
    """Show SOURCE as fedgen reads it: counts per class, skipped files and a contact sheet."""
    settings = load_settings({"data.source": source}, overrides or ())
    sheet = sheet or _default_sheet(source)
    with reporting() as progress:
        from fedgen.api import out_files
        from fedgen.data import sources
        from fedgen.data.readers import npz

        out_files.require_free(sheet, "sheet", source)
        if export:
            out_files.require_free(export, "real", source)
        found = (
            sources.inspect(settings.data, progress) if client is None else _share(settings, client, progress)
        )
        shown, images = next(iter(found.splits.items()))
        if export:
            npz.write_npz(export, images, "real")
        out_files.write_sheet(sheet, images, owner_only=True)

    total = sum(map(len, found.splits.values()))
    (height, width) = images.size
    say(f"{total:,} images of {height}×{width}×{images.channels} in {len(images.classes):,} classes\n")
    columns = [[*part.counts(), len(part)] for part in found.splits.values()]
    rows = zip((*images.classes, "(all)"), *columns, strict=True)
    table(("Class", *found.splits), ((name, *(f"{count:,}" for count in counts)) for name, *counts in rows))
    if "train" in found.splits and (people := found.splits["train"].people) is not None:
        sizes = Counter(people.tolist()).values()
        say(f"People in the training images: {len(sizes):,}; most images of one: {max(sizes, default=0):,}")
        if found.identifiers:
            say(f"The first are named {listing(found.identifiers)}.")
        if nameless := len({number for number in people.tolist() if number < 0}):
            say(f"Files that name nobody, each of which counts as a person: {nameless:,}")
        say("")
    elif "train" in found.splits and settings.data.finds_people:
        say("No people are named, so the unit is an image; if anyone has several, set data.group.\n")
    if found.sites:
        table(("Site", "Images"), ((name, f"{len(share):,}") for name, share in found.sites.items()))
    if found.skipped:
        first = found.skipped[:_SKIPPED_SHOWN]
        table(("Skipped", "Cause"), ((one.file, one.cause) for one in first), left=(0, 1))
        if more := len(found.skipped) - len(first):
            say(f"And {more:,} more.\n")
    say_assumed(found.assumed_public)
    say(f"Contact sheet of real {shown} images: {sheet}")
    if export:
        say(f"Wrote {len(images):,} {shown} images to {export}")


def _share(settings: Settings, client: int, progress: Progress) -> "Inspection":
    from fedgen.data import sources

    data = sources.load(settings.data, settings.seed, progress)
    shares = list(data.shares(settings.partition, settings.seed).values())
    if client >= len(shares):
        raise FedgenError(
            f"--client cannot be {client}; the clients are numbered from 0 to {len(shares) - 1}."
        )
    return sources.Inspection(
        {"train": data.train.subset(shares[client])}, data.skipped, data.assumed_public, None, None
    )


def _default_sheet(source: str) -> Path:
    """In the working folder, unless the sheet would then be read as one of the source's images."""
    inside = Path.cwd().is_relative_to(Path(source).resolve())
    return files.cache_folder() / _SHEET if inside else Path(_SHEET)
