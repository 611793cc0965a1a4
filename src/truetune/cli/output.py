"""Keeping standard output for results alone."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from truetune.core.text import printable


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send to standard error whatever users' code prints, from Python, from C or from a program that it starts."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


def show_plainly(renderable: Any) -> None:
    """Print something of Rich's. Off a terminal, lines are neither wrapped nor padded."""
    from rich.console import Console
    from rich.segment import Segment, Segments

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000
    # Names and details come from users' files and programs, and Rich lets their escape codes through.
    pieces = [Segment(printable(each.text), each.style) for each in console.render(renderable)]
    if console.is_terminal:
        console.print(Segments(pieces), crop=False)
    else:
        print("\n".join(line.rstrip() for line in "".join(each.text for each in pieces).splitlines()), flush=True)
