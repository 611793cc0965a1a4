"""The `truetune` command. Each command's module imports the heavy parts only when it runs."""

from importlib import import_module
from importlib.util import find_spec

import typer

from truetune.cli.errors import guarded

_COMMANDS = ("demo", "tune", "suite", "replay", "analyze", "report", "export", "check")  # each in its own module

app = typer.Typer(
    help="Find the fastest correct setting of a kernel's parameters, and prove it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for name in _COMMANDS:
    if find_spec(f"{__name__}.{name}"):
        app.command(name)(guarded(getattr(import_module(f"{__name__}.{name}"), name)))


def main() -> None:
    app(prog_name="truetune")
