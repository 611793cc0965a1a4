"""Both sides of a comparison run in one process, which holds one module of each name."""

import ast
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from truetune.core.errors import InputError


def require_own_modules(files: Sequence[Path]) -> None:
    """Refuse a file that imports a module beside it, if it might get another folder's module of that name.

    With two checkouts, the new function would otherwise call the old one's code, and so agree with it.
    """
    searched = {Path(each).resolve() for each in sys.path if not each.startswith((sys.prefix, sys.base_prefix))}
    searched |= {file.parent.resolve() for file in files}
    for file in files:
        others = sorted(searched - {file.parent.resolve()})
        for name, own in _imported_beside(file):
            if other := _place_of(name, others):
                raise InputError(
                    f"{file} imports {name} from {own}, but {other} has that name too, and one process can hold only "
                    "one of them. Rename one, or remove one if they are the same."
                )


def _imported_beside(file: Path) -> Iterator[tuple[str, Path]]:
    """Yield the name and the place of each module in a file's folder that it imports, also by way of others."""
    pending, seen = [file], set[str]()
    while pending:
        for name in sorted(_names_imported(pending.pop()) - seen):
            seen.add(name)
            if place := _place_of(name, [file.parent]):
                yield name, place
                pending += place.rglob("*.py") if place.is_dir() else [place]


def _names_imported(file: Path) -> set[str]:
    names = []
    with suppress(OSError, SyntaxError, ValueError):  # a file that is broken is reported when it is loaded
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _place_of(name: str, folders: Sequence[Path]) -> Path | None:
    """Return a module's file, or a package's folder."""
    spec = PathFinder.find_spec(name, list(map(str, folders)))
    return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")) if spec else None
