"""Importing frameworks quickly."""

import gc
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module


def import_ahead(modules: Iterable[str]) -> None:
    """Import modules that stay for the life of the process, and keep the garbage collector from ever searching them.

    A framework makes so many objects that searching them takes a second during the import, and another at exit.
    """
    if not (modules := [name for name in modules if name not in sys.modules]):
        return
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with suppress(Exception):  # whatever needs them meets the same error, and reports it
            for name in modules:
                import_module(name)
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()
