"""Telling the user's own code from what is installed, without importing anything."""

import functools
import inspect
import os
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

_OURS = str(Path(__file__).parents[1]) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def is_users(file: str | None) -> bool:
    """Return whether a file is the user's own, rather than Python's, truetune's or an installed package's."""
    if not file or file.startswith((*_INSTALLED, _OURS, "<frozen", "built-in", "frozen")):
        return False
    if "/site-packages/" in file or "/dist-packages/" in file:
        return False
    for folder in sys.path:
        if isinstance(folder, str) and folder and file.startswith(folder + os.sep):
            top_level = file[len(folder) + 1 :].partition(os.sep)[0]
            if top_level in _installed_in(folder):
                return False
    return True


@functools.cache
def _installed_in(folder: str) -> set[str]:
    """Return the names in a folder that its distributions own. The rest may be the user's."""
    from importlib.metadata import distributions  # slow to import, and most workers never come here

    records = (each.read_text("RECORD") or "" for each in distributions(path=[folder]))
    return {line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines()}


def users_file(module: ModuleType) -> str | None:
    """Return the file of a module of the user's own."""
    file: str | None = vars(module).get("__file__")
    return file if is_users(file) else None


def is_device_function(value: Any) -> bool:
    """Return whether `triton.jit` or `triton.constexpr_function` made a value."""
    return type(value).__module__.startswith("triton.") and inspect.isfunction(getattr(value, "fn", None))


def users_modules() -> dict[str, ModuleType]:
    """Return the imported modules that are the user's own, apart from the program itself."""
    return {
        name: each
        for name, each in list(sys.modules.items())
        if isinstance(each, ModuleType) and users_file(each) and not name.startswith("__")
    }


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)  # a job file's module is gone once the file has run
    return module is None or kind.__module__ == "__main__" or bool(users_file(module))
