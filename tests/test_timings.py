"""The script that times the commands stays complete, and its rows stay valid."""

import shlex
from importlib import import_module
from pathlib import Path

import typer

from fedgen.cli import app


def test_every_command_has_a_row_whose_words_it_accepts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments")
    timings = import_module("timings")
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"privacy {name}": one for name, one in commands.pop("privacy").commands.items()}
    lines = [row.command.format_map(timings.blanks(10)) + " " for row in timings.ROWS.values()]
    for name, command in commands.items():
        rows = [line.removeprefix(name) for line in lines if line.startswith(f"{name} ")]
        assert rows, name
        for words in rows:
            command.make_context(name, shlex.split(words))
