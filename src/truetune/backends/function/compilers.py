"""Noticing when a function enters a compiler, so that its worker can leave the device to others meanwhile."""

import functools
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from truetune.core.imports import when_imported
from truetune.workers.pausing import Pause

_PROGRAMS = re.compile(r"(\S*/)?(ninja|c?make|nvcc|gcc|g\+\+|cc|c\+\+|clang|clang\+\+)(\s|$)")
_may_pause = ContextVar("may_pause", default=False)  # another thread starts without it


@contextmanager
def pausing_allowed(is_allowed: bool = True) -> Iterator[None]:
    """Allow pauses in a block. They may be long, so use it only where time in a compiler counts towards no limit."""
    token = _may_pause.set(is_allowed)
    try:
        yield
    finally:
        _may_pause.reset(token)


def pause_in_compilers(pause: Pause, finish: Callable[[], None]) -> None:
    """Patch this process to give up the device while it compiles. `finish` waits for the device's queued work."""

    def pausing(function: Callable[..., Any], compiles: Callable[..., bool]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*values: Any, **named: Any) -> Any:
            if not (_may_pause.get() and compiles(*values, **named)):
                return function(*values, **named)
            finish()
            with pausing_allowed(False), pause.compiling():  # one compiler may start another
                return function(*values, **named)

        return call

    def watch_triton(triton: Any) -> None:
        triton.compiler.compile = pausing(triton.compiler.compile, lambda *_, **__: True)

    for name in ("run", "call"):  # the module's other functions use these
        setattr(subprocess, name, pausing(getattr(subprocess, name), _is_a_compiler))
    when_imported("triton", watch_triton)


def _is_a_compiler(args: Any = "", *_: Any, **__: Any) -> bool:
    """Return whether these arguments of `subprocess.run` start a compiler.

    >>> _is_a_compiler(["/usr/bin/ninja", "-v"]), _is_a_compiler("nvcc k.cu", shell=True), _is_a_compiler(["./bench"])
    (True, True, False)
    """
    return bool(_PROGRAMS.match(str(args[0] if isinstance(args, list | tuple) and args else args)))
