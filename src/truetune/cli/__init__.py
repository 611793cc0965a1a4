"""The `truetune` command. Each command's module imports the heavy parts only when it runs."""

import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from truetune import __version__
from truetune.cli.errors import guarded, make_stderr_lossy

_COMMANDS = (
    "demo",
    "capture",
    "tune",
    "run",
    "compare",
    "suite",
    "replay",
    "analyze",
    "report",
    "export",
    "check",
    "mcp",
)

app = typer.Typer(
    help="Find the fastest correct setting of a kernel's parameters, and prove it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for name in _COMMANDS:
    command = getattr(import_module(f"{__name__}.{name}"), name)
    app.command(name, short_help=command.__doc__)(guarded(command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"truetune {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack µ, or a letter of a user's name
    make_stderr_lossy()
    app(prog_name="truetune")
