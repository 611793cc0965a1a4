"""The user's modules as they were when a job began, so that an edit during the run reaches none of its workers."""

import linecache
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType

from truetune.core.users_code import users_file, users_modules


class SentSources:
    """Holds the modules in a folder, and the user's others that are imported. On `sys.meta_path`, it serves them."""

    def __init__(self, folder: Path) -> None:
        imported = (Path(users_file(module) or "") for module in users_modules().values())
        paths = [path for path in (*folder.glob("*.py"), *imported) if path.suffix == ".py"]
        self._sources = {str(path): source for path in paths if (source := _read(path)) is not None}
        self._names = {path.parent.name if path.stem == "__init__" else path.stem for path in paths}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.rpartition(".")[2] in self._names else None
        if not (spec and spec.origin in self._sources) or _read(Path(spec.origin)) == self._sources[spec.origin]:
            return None  # the usual import is right, and may use bytecode
        spec.loader = _Loader(name, spec.origin, self._sources[spec.origin])
        return spec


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
    linecache.cache[path] = len(source), None, lines, path  # with no time, it is never read again
    return code


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes() if path.is_file() else None
    return None
