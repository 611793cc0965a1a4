"""Importing the modules beside a user's file, even if another folder has modules of the same names."""

import inspect
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from truetune.core.users_code import is_users

Modules = dict[str, ModuleType]  # by full name
_LIBRARIES = {"truetune", "numpy", "torch", "triton", "jax", "cupy", "cuda"}  # a process cannot hold two of one


@dataclass(frozen=True)
class Folders:
    """A finder for `sys.meta_path` that imports `names` from `paths`, whatever else has those names."""

    paths: tuple[str, ...] = ()
    names: frozenset[str] = frozenset()

    @staticmethod
    def of(file: Path) -> "Folders":
        """Return a finder for the modules in a file's folder, and in the folder that holds the file's package.

        A package there hides an installed one of its name, as a checkout should. A single file does not.
        """
        paths = tuple(dict.fromkeys([str(file.parents[len(package_of(file))]), str(file.parent)]))
        installed = [each for each in sys.path if not is_users(os.path.join(each, ""))]
        names = set()
        for entry in (entry for path in paths for entry in _entries(Path(path))):
            name = entry.name if os.path.isdir(entry) else inspect.getmodulename(entry.name)
            if not name or not name.isidentifier() or name in sys.stdlib_module_names or name in _LIBRARIES:
                continue
            is_checkout = str(entry.parent) == paths[0] and os.path.isfile(entry / "__init__.py")
            if not name.startswith("__") and (is_checkout or not PathFinder.find_spec(name, installed)):
                names.add(name)
        return Folders(paths, frozenset(names))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.names:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, Folders))
        spec = next(filter(None, (each.find_spec(name, list(self.paths)) for each in others)), None)
        if spec and not spec.origin:  # a folder without __init__.py
            usual = PathFinder.find_spec(name)
            if usual and usual.origin:
                return None
            folders = [*(spec.submodule_search_locations or ()), *((usual and usual.submodule_search_locations) or ())]
            spec.submodule_search_locations = list(dict.fromkeys(folders))
        return spec


def _entries(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if os.access(folder, os.R_OK) else []


def package_of(file: Path) -> list[str]:
    """Return the parts of the name of the package that a file is in."""
    parts: list[str] = []
    for folder in file.parents:
        if not (folder.name.isidentifier() and os.path.isfile(folder / "__init__.py")):
            break
        parts.insert(0, folder.name)
    return parts


def taken_out(names: Iterable[str]) -> Modules:
    """Remove these top-level modules from `sys.modules`, with their submodules, and return them."""
    found = modules_under(names)
    for name in found:
        del sys.modules[name]
    return found


def modules_under(names: Iterable[str]) -> Modules:
    found = {name: sys.modules[name] for name in names if name in sys.modules}
    if packages := tuple(f"{name}." for name, each in found.items() if "__path__" in getattr(each, "__dict__", ())):
        found |= {name: each for name, each in list(sys.modules.items()) if name.startswith(packages)}
    return found


def place_of(name: str) -> Path | None:
    """Return the file or the folder of an imported top-level module, if it is the user's own."""
    variables = getattr(sys.modules.get(name), "__dict__", {})
    place = next(iter(variables.get("__path__", ())), None) or variables.get("__file__")
    return Path(place) if place and "." not in name and name not in _LIBRARIES and is_users(place) else None
