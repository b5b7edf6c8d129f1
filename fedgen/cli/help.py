"""Help pages as plain text."""

import typer
from typer.core import TyperCommand


class PlainCommand(TyperCommand):
    """Where rich is installed, typer escapes "[default: ...]" for it even if rich prints nothing."""

    def get_help(self, ctx: typer.Context) -> str:  # type: ignore[override]
        return super().get_help(ctx).replace("\\[", "[")
