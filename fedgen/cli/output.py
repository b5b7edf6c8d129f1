"""Printing lines and tables. Users' text is never read as markup or as terminal codes."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def say(text: str) -> None:
    Console().print(Text(printable(text)), soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        grid.add_column(Text(header), justify="left" if index in left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(grid, "")


def say_assumed(facts: Sequence[str]) -> None:
    if facts:
        names = ", ".join(f"data.{fact}" for fact in facts)
        say(f"Read from the data and assumed to be public: {names}.")
