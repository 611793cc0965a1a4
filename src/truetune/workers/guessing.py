"""Guessing from a user's files which frameworks they need, so that those load sooner. Nothing here runs the files."""

import ast
import pkgutil
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from truetune.core.imports import FRAMEWORKS, import_ahead

_SLOW_TO_IMPORT = (*FRAMEWORKS, "cupy", "helion")
_IMPORTS_TORCH = re.compile(rb"^\s*(from|import)\s+(\w+\s*,\s*)*torch\b", re.MULTILINE)


def frameworks_of(paths: Sequence[Path]) -> list[str]:
    """Return the frameworks that these files import.

    torch counts wherever it is imported. Triton counts only among a file's opening imports, since code that comes
    before its import often turns on its interpreter.
    """
    names = {name.partition(".")[0] for path in paths for name in _opening_imports(path)}
    if any(_IMPORTS_TORCH.search(source_of(path)) for path in paths):
        names.add("torch")
    return [name for name in FRAMEWORKS if name in names]


def import_frameworks_of(path: Path) -> None:
    """Make a file's opening imports in this process, up to the last framework, sooner than the file itself would."""
    modules = _opening_imports(path)
    ends = [end for end, name in enumerate(modules, 1) if name.partition(".")[0] in _SLOW_TO_IMPORT]
    import_ahead(modules[: max(ends, default=0)])


def source_of(path: Path) -> bytes:
    """Return a file's bytes, or none if it cannot be read. Whatever loads the file later reports that error."""
    with suppress(OSError):
        return path.read_bytes() if path.is_file() else b""
    return b""


def _opening_imports(path: Path) -> list[str]:
    """Return the modules that a file imports, in order, before any of the user's own code runs."""
    found: list[str] = []
    with suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        module = ast.parse(source_of(path))
        own = {each.name for each in pkgutil.iter_modules([str(path.parent)])}
        statements = module.body if ast.get_docstring(module) is None else module.body[1:]
        for statement in statements:
            if isinstance(statement, ast.Import):
                names = [each.name for each in statement.names]
            elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
                names = [statement.module]
            else:
                break
            if not own.isdisjoint(name.partition(".")[0] for name in names):
                break
            found += names
    return found
