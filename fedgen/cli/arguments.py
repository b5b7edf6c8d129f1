"""The arguments that several commands take, and their help pages."""

from pathlib import Path
from typing import Annotated

import typer
from typer.core import TyperCommand

from fedgen.config.loading import load_settings
from fedgen.config.settings import Settings
from fedgen.errors import FedgenError

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG.yaml] [KEY=VALUE ...]",
        help="A settings file, and settings that override it.",
        show_default=False,
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE ...]", help="Settings, such as data.unreadable=skip.", show_default=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Source = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="A folder, zip, label table or array file, or a data set's name."),
]


def settings_from(words: list[str] | None) -> Settings:
    words = words or []
    if words and ("=" not in words[0] or (words[0].endswith((".yaml", ".yml")) and Path(words[0]).is_file())):
        return load_settings(words[0], words[1:])
    for word in words:
        if "=" not in word and word.endswith((".yaml", ".yml")):
            raise FedgenError(f"{word} comes after a setting; put the settings file first.")
    return load_settings(None, words)


class PlainCommand(TyperCommand):
    """Where rich is installed, typer escapes "[default: ...]" for it even if rich prints nothing."""

    def get_help(self, ctx: typer.Context) -> str:  # type: ignore[override]
        return super().get_help(ctx).replace("\\[", "[")
