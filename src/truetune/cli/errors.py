"""How every command ends when it cannot finish."""

import functools
import io
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import typer

from truetune.core.errors import InputError
from truetune.core.faults import faults_explained
from truetune.core.text import printable

NO_PICK, BAD_INPUT, INTERRUPTED = 1, 2, 130
_GUARDS = "check", "compare"  # CI acts on their status, so they fail if their output is closed before they finish


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one line and an exit status in place of a traceback."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        _open_closed_streams()
        try:
            with faults_explained():
                command(**arguments)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if command.__name__ in _GUARDS:
                raise typer.Exit(NO_PICK) from None
        except (InputError, OSError, MemoryError) as error:
            show_error(str(error) or "out of memory")
            raise typer.Exit(BAD_INPUT) from None
        except SystemExit as error:  # from a function of the user's. Its status must not pass for ours.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            show_error(f"line {frame.lineno} of {frame.filename} called exit. Remove that call.")
            raise typer.Exit(BAD_INPUT) from None
        except KeyboardInterrupt:
            print("Interrupted. With a store, the same command goes on from the finished trials.", file=sys.stderr)
            raise typer.Exit(INTERRUPTED) from None

    return run


def _open_closed_streams() -> None:
    """Point a closed standard stream at /dev/null. Otherwise the next file or socket to be opened takes its number."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # as Python leaves it after `>&-`
            null = os.open(os.devnull, os.O_RDWR)
            if null != number:
                os.dup2(null, number)
                os.close(null)
            os.set_inheritable(number, True)
            setattr(sys, name, open(number, "w" if number else "r", errors="replace", closefd=False))  # noqa: SIM115


class _Lossy(io.FileIO):
    """A file that drops what it cannot write."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def make_stderr_lossy() -> None:
    """Let a command finish, with its own status, though standard error is a closed pipe or on a full disk."""
    stream = sys.__stderr__
    if stream and sys.stderr is stream:
        buffer = io.BufferedWriter(_Lossy(stream.fileno(), "w", closefd=False))
        sys.stderr = io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)
        vars(sys.stderr)["mode"] = "w"  # or cloudpickle refuses a user's function that holds the stream


def show_error(text: str) -> None:
    print(f"error: {printable(text)}", file=sys.stderr)


def warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)
