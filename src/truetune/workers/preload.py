"""What the server has imported, and whether a new process would still import the same."""

import os
import site
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from truetune.core.imports import FRAMEWORKS, import_ahead
from truetune.workers.surroundings import Surroundings

# Prefixes of the environment variables that compiled code reads. Those reads bypass `os.environ`, so they cannot be
# noted. The CUDA driver's variables are left out, since the driver starts only in a worker.
_READ_NATIVELY = (
    *("LD_", "GLIBC_", "MALLOC_", "LC_", "LANG", "TZ", "HOME", "PYTHON"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO", "BLIS_", "TBB_", "NPY_", "NUMPY_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "DNNL_", "ONEDNN_", "KINETO_", "CUBLAS", "CUDNN_", "NCCL_", "NVIDIA_"),
    *("TRITON_", "LLVM_", "MLIR_"),
)
_READ_LATER = {"KMP_DUPLICATE_LIB_OK", "TRITON_CACHE_DIR"}  # libraries set these in the caller while a job runs
_HARMLESS_DEVICES = "/dev/null", "/dev/random", "/dev/urandom", "/dev/shm/"

_Stamp = tuple[int, int, int] | None
_Values = dict[str, set[str | None]]  # for each variable that has been read: the values that would change nothing


class Preloaded:
    """The server's imports, with the files and variables they depend on. `first` is what the server started with."""

    def __init__(self, first: Surroundings) -> None:
        self._first = first
        self._values: _Values = {name: {first.variables[name]} for name in _read_natively(first)}
        self._stamps: dict[str, _Stamp] = {}  # by file
        self._origins: dict[str, str | None] = {}  # for each top-level module: the file that `sys.path` gives
        self._searched: list[tuple[str, _Stamp]] = []  # the last `sys.path` that was seen to give those files
        self._tried: set[str] = set()  # the names that `add` has been given
        self.is_forkable = True
        self._note_files()

    def add(self, names: Iterable[str]) -> None:
        """Import modules. A name such as `module:function` is also called, so that its cache is filled."""
        new = [name for name in names if name not in self._tried]
        if not new:
            return
        self._tried.update(new)
        with _noting_variables(self._values):
            for name in new:
                module, _, function = name.partition(":")
                import_ahead([module])
                with suppress(Exception):  # whatever needs it meets the same error, and reports it
                    if function:
                        resolve_name(name)()
        self._note_files()
        is_half_imported = any(name in FRAMEWORKS and name not in sys.modules for name in new)
        if is_half_imported or threading.active_count() > 1 or _has_opened_a_device():
            self.is_forkable = False

    def suits(self, wanted: Surroundings) -> bool:
        """Return whether a fork would behave like a new process that is started in the `wanted` surroundings."""
        read = (self._values.keys() | _read_natively(wanted)) - _READ_LATER
        is_same = all(wanted.variables.get(name) in self._values.get(name, {None}) for name in read)
        return is_same and wanted.fixed == self._first.fixed

    def is_current(self, paths: list[str]) -> bool:
        """Return whether no file has changed since it was loaded, and no other file has taken its place on `paths`."""
        if any(_stamp(file) != stamp for file, stamp in self._stamps.items()):
            return False
        searched = [(path, _stamp(path)) for path in paths]
        if searched != self._searched:
            sys.path_importer_cache.clear()
            if any(_origin(name, paths) != origin for name, origin in self._origins.items()):
                return False
            self._searched = searched
        return True

    def _note_files(self) -> None:
        files = [*site.getsitepackages(), site.getusersitepackages(), *_mapped_files()]  # an install changes a folder
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and os.path.isabs(file):
                files.append(file)
                if "." not in name and name not in self._origins:
                    self._origins[name] = _origin(name, sys.path)
        self._stamps |= {file: _stamp(file) for file in files if file not in self._stamps}
        self._searched = [(path, _stamp(path)) for path in sys.path]


def _read_natively(surroundings: Surroundings) -> set[str]:
    return {name for name in surroundings.variables if name.startswith(_READ_NATIVELY)}


@contextmanager
def _noting_variables(values: _Values) -> Iterator[None]:
    """Note each variable that Python code looks up by name.

    If an import sets a variable, the new value is as good as the old, since the same import sets it in the caller.
    """
    plain: Any = type(os.environ)
    before = dict(os.environ)

    class Noting(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            values.setdefault(name, {before.get(name)})
            return super().__getitem__(name)

        def items(self) -> Any:  # not noted: a library that scans all variables, as tqdm does, uses hardly any
            return {name: plain.__getitem__(self, name) for name in self}.items()

    os.environ.__class__ = Noting
    try:
        yield
    finally:
        os.environ.__class__ = plain
    for name, value in os.environ.items() - before.items():
        values.setdefault(name, {before.get(name)}).add(value)


def _stamp(path: str) -> _Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _origin(name: str, paths: list[str]) -> str | None:
    spec = PathFinder.find_spec(name, paths)
    return spec.origin if spec else None


def _mapped_files() -> set[str]:
    """Return the shared libraries that are loaded."""
    with suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        return {line[line.index("/") :] for line in lines if "/" in line and ".so" in line}
    return set()


def _has_opened_a_device() -> bool:
    """Return whether an import, such as a framework's plug-in, has started a driver. That would not work in a fork."""
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            file = os.readlink(descriptor)
            if file.startswith("/dev/") and not file.startswith(_HARMLESS_DEVICES):
                return True
    return False
