"""The user's modules as they were when a job began, so that an edit during the run reaches none of its workers."""

import linecache
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from truetune.core.users_code import is_users, users_file, users_modules
from truetune.workers import reads


class SentSources:
    """The source of each module in a folder, and of every other module of the user's that has been imported.

    While it is on `sys.meta_path`, imports get those sources, even if the files have changed since.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.read_again()

    def read_again(self) -> None:
        imported = (Path(users_file(module) or "") for module in users_modules().values())
        paths = [path for path in (*self._folder.glob("*.py"), *imported) if path.suffix == ".py"]
        self._sources = {str(path): source for path in paths if (source := _read(path)) is not None}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if not spec:
            return self._find_absent(name, path)
        if not (spec.origin and spec.cached):
            return None
        source = self._sources.get(spec.origin)
        if source is not None and source != _read(Path(spec.origin)):
            reads.note(spec.origin, is_outdated=True)
        elif _has_sound_bytecode(spec.origin, spec.cached):
            return None  # the usual import is right
        else:
            source = Path(spec.origin).read_bytes()
        spec.loader = _Loader(name, spec.origin, source)
        return spec

    def _find_absent(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Serve a module that is not on this machine's disk."""
        if "." in name or not (path is None or str(self._folder) in path):
            return None
        reads.note(file := str(self._folder / f"{name}.py"))  # the user may be about to write it
        if file not in self._sources or os.path.exists(file) or name in sys.builtin_module_names:
            return None
        return spec_from_file_location(name, file, loader=_Loader(name, file, self._sources[file]))


def _has_sound_bytecode(source: str, cached: str) -> bool:
    """Remove bytecode that may be older than its source, and return False if it could not be removed.

    Python itself misses an edit that keeps the file's size and is made within the same second.
    """
    try:
        if source != cached and os.stat(cached).st_mtime < os.stat(source).st_ctime + 1 and is_users(source):
            os.unlink(cached)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compiled(self._source, self.path)


def compiled(source: bytes, path: str) -> CodeType:
    """Compile a file's text, and make it the one that tracebacks show and that compilers such as Triton read."""
    code = compile(source, path, "exec", dont_inherit=True)
    lines = [f"{line}\n" for line in decode_source(source).split("\n")]
    linecache.cache[path] = len(source), None, lines, path  # an entry without a time is never refreshed from disk
    return code


def _read(path: Path) -> bytes | None:
    with suppress(OSError), reads.ignored():
        return path.read_bytes() if path.is_file() else None
    return None
