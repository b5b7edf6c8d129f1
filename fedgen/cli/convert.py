"""`fedgen convert`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedgen.cli.output import say
from fedgen.cli.progress import reporting
from fedgen.files import user_path


def command(
    checkpoint: Annotated[Path, typer.Argument(metavar="FILE", help="A model's .bin or .pth file.")],
    out: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new folder for the encoder.")],
    architecture: Annotated[
        str | None, typer.Option(help="timm's name for the ViT, where no config file lies beside it.")
    ] = None,
    heads: Annotated[
        int | None, typer.Option(min=1, help="Its attention heads, where they are not those of that name.")
    ] = None,
) -> None:
    """Turn a pickled checkpoint into a folder that codec.model takes. None of its code is run.

    \b
    Examples:
      fedgen convert UNI/pytorch_model.bin uni
      fedgen convert RETFound_mae_natureCFP.pth retfound --architecture vit_large_patch16_224
    """
    from fedgen.encoders.converting import convert

    with reporting() as progress:
        encoder = convert(user_path(checkpoint), user_path(out), architecture, heads, progress)
    say(f"The encoder has {encoder.width} features, and was trained at {encoder.resolution} pixels.")
    say(f"Its hash is {encoder.weights.digest}.")
    say(f"Use it with: codec.kind=encoder codec.model={shlex.quote(str(out))}")
