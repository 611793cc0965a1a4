"""Importing frameworks quickly, waiting until the program imports one, and adding to the import path."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from truetune.core.patching import replaced

FRAMEWORKS = "torch", "triton"  # slow to import, and safe to fork after. JAX is set up in a worker before its import


@contextmanager
def on_import_path(folder: str, first: bool = False) -> Iterator[None]:
    sys.path.insert(0 if first else len(sys.path), folder)
    try:
        yield
    finally:
        with suppress(ValueError):  # the user's code has removed it
            sys.path.remove(folder)


def import_ahead(modules: Iterable[str]) -> None:
    """Import modules that stay for the life of the process, and keep the garbage collector from ever searching them.

    A framework makes so many objects that searching them takes a second during the import, and another at exit.
    """
    modules = [name for name in modules if name not in sys.modules]
    if not modules:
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


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with a module once that has been imported, which may be now or never."""
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _ImportHook(name, action))


class _ImportHook:
    """Has the other finders find a module, and makes their loader call `action` once the module has run."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._is_asking = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        with replaced(self, "_is_asking", True):
            spec = find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
