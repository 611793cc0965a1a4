"""All that a Python function can reach: its code, what that calls, and the values, files and variables that it names.

What is installed counts by its name and version. It is not read further, except for the user's own things inside it.
"""

import dataclasses
import dis
import functools
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from importlib.util import find_spec, resolve_name
from numbers import Number
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from truetune.core.config import Config
from truetune.core.faults import faults_explained
from truetune.core.users_code import is_users, is_users_class, users_file
from truetune.keys.arrays import contents_of
from truetune.keys.records import fields_of

_COMPILE_NOTHING = {"numpy", "scipy", "ml_dtypes", "torch", "truetune", *sys.stdlib_module_names} - {"subprocess"}
_COMPILING_NAMES = {"compile", "load_inline", "cpp_extension", "_dynamo", "_inductor", "_torchdynamo_orig_callable"}
_SOURCES, _HEADERS = (".c", ".cc", ".cpp", ".cu"), (".h", ".hpp", ".cuh")  # a source may include those beside it
_CLASS_BOOKKEEPING = "_abc", "__firstlineno__", "__slotnames__"  # Python sets these; they do not change what it does
_LARGEST_HASHED = 2**25  # bytes. A larger file counts by its size and time


class Reach:
    """Walks all that `root` can reach. `fingerprint` is the hash of what was found.

    Without `with_state`, mutable containers, arrays and other objects that may change count only by their class. That
    suits a function in a running program, which may reach a whole model.

    With `as_copied`, a class counts without what pickling it loses: the order of its attributes, and its outer scopes.
    """

    def __init__(self, root: Any, with_state: bool = True, as_copied: bool = False) -> None:
        self._with_state, self._as_copied = with_state, as_copied
        self._hasher = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # by id: a serial number, and the object so that it lives on
        self.files: set[Path] = set()  # that it names or imports
        self._folders = {Path.cwd(): None}  # where a relative path may start
        self.packages: set[str] = set()  # the installed ones
        self.names: set[str] = set()  # of the variables and attributes that its code reads
        self.imports: set[str] = set()  # the modules that its functions import when they run
        waiting = [root]
        while waiting:
            parts = list(self._parts(waiting.pop()))
            self._hasher.update(b"(%d" % len(parts))
            waiting += reversed(parts)
        self.may_compile = not self.packages <= _COMPILE_NOTHING or not self.names.isdisjoint(_COMPILING_NAMES)
        self.fingerprint = self._hasher.hexdigest()[:32]

    def _note(self, *texts: object) -> None:
        self._hasher.update(repr(texts).encode(errors="backslashreplace"))

    def _parts(self, value: Any) -> Iterable[Any]:
        """Hash what a value is, and return what it holds."""
        if value is None or type(value) in (int, float, complex, bool, range):
            self._note(value)
            return ()
        if isinstance(value, bytes | bytearray):
            self._hasher.update(b"%d:" % len(value))
            self._hasher.update(value)
            return ()
        if isinstance(value, str | os.PathLike):
            self._text(os.fsdecode(value))
            return ()
        if type(value) is tuple:
            return value
        if id(value) in self._seen:
            self._note("again", self._seen[id(value)][0])
            return ()
        self._seen[id(value)] = len(self._seen), value
        if not self._with_state and (constant := _parts_of_constant(value)) is not None:
            return type(value), *constant
        is_code = callable(value) or isinstance(value, CodeType | ModuleType | property | classmethod)
        if not (is_code or self._with_state):
            return (type(value),)
        if type(value) is list:
            return value
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if isinstance(value, Mapping) and value is not os.environ:
            return [dict if type(value) is Config else type(value), *value.items()]
        return self._parts_of_code(value)

    def _parts_of_code(self, value: Any) -> Iterable[Any]:
        if isinstance(value, CodeType):
            self._note(value.co_names, value.co_varnames)
            self.names.update(value.co_names)
            return value.co_code, value.co_consts
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, ModuleType):
            self._module(value.__name__, vars(value).get("__file__"))
            return ()
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, BuiltinFunctionType):
            self._note(value.__qualname__)
            return sys.modules.get(value.__module__ or ""), value.__self__
        return self._object(value)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        self.names.update(vars(function))
        wrapped = vars(function).get("__wrapped__")
        held = [*(_contents(cell) for cell in function.__closure__ or ()), wrapped]
        if not is_users(code.co_filename):
            self._note(function.__qualname__)
            self._installed(function.__globals__.get("__name__"))
            yield from (each for each in held if isinstance(each, FunctionType | int | float | str))
            if isinstance(wrapped, MethodType | functools.partial) or is_users_class(type(wrapped)):
                yield wrapped
            return
        if self._with_state:
            held += [each for name, each in vars(function).items() if not name.startswith("_")]
        self._folders[Path(code.co_filename).absolute().parent] = None
        codes = list(_nested(code))
        names = sorted({name for each in codes for name in each.co_names} - {"__file__"})
        held += [function.__globals__[name] for name in names if name in function.__globals__]
        for name in sorted({name for each in codes for name in _imports(each, function.__globals__)}):
            self.imports.add(name)
            self._import(name)
        modules = [each for each in held if isinstance(each, ModuleType) and users_file(each)]
        for module in modules:  # the list grows as it is read, to follow `package.module.function`
            found = [vars(module)[name] for name in names if name in vars(module)]
            held += found
            modules += [e for e in found if isinstance(e, ModuleType) and e not in modules and users_file(e)]
        yield from (code, function.__defaults__, function.__kwdefaults__, *held)

    def _class(self, kind: type) -> Iterator[Any]:
        self._note(kind.__name__ if self._as_copied else kind.__qualname__)
        module = sys.modules.get(kind.__module__)
        if module and not users_file(module) and kind.__module__ != "__main__":
            self._installed(kind.__module__)
            return
        yield kind.__bases__
        names = sorted(vars(kind)) if self._as_copied else vars(kind)
        yield from ((name, vars(kind)[name]) for name in names if not name.startswith(_CLASS_BOOKKEEPING))

    def _object(self, value: Any) -> Iterable[Any]:
        if contents := fields_of(value) or contents_of(value):
            return contents
        kind = type(value)
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        # A library's wrapper also holds what earlier calls compiled and timed. The user's own may hold its settings.
        if not (self._with_state and is_users_class(kind)) or _is_tritons(kind):
            if hasattr(kind, "cache_key") or (_is_tritons(kind) and hasattr(value, "fn")):
                return kind, *(getattr(value, name, None) for name in ("fn", "configs", "values"))
            if wrapped := getattr(value, "__dict__", {}).get("__wrapped__") or getattr(value, "__func__", None):
                return kind, wrapped, getattr(value, "targetoptions", None)
        if not self._with_state:
            return (kind,)
        try:
            reduced = value.__reduce_ex__(4)
            return kind, reduced if isinstance(reduced, str) else (*reduced[:3], *(list(e or ()) for e in reduced[3:5]))
        except Exception:  # it cannot be pickled
            state = getattr(value, "__dict__", {})
            return kind, {name: each for name, each in state.items() if name not in ("_handle", "_FuncPtr")}

    def _installed(self, module: str | None) -> None:
        package = (module or "builtins").partition(".")[0]
        self._note(module, str(getattr(sys.modules.get(package), "__dict__", {}).get("__version__")))
        self.packages.add(package)
        self.names.update(_COMPILING_NAMES.intersection((module or "").split(".")))

    def _module(self, name: str, file: str | None) -> None:
        """Hash a module. Of the user's own, that is its whole file and all that the file imports."""
        if not (file and is_users(file)):
            self._installed(name)
        elif self._file(Path(file)) and file.endswith(".py"):
            with suppress(SyntaxError, OSError, ValueError):
                package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
                for code in _nested(compile(Path(file).read_bytes(), file, "exec")):
                    for imported in _imports(code, {"__package__": package}):
                        self._import(imported)

    def _import(self, name: str) -> None:
        """Take in a module that is imported by name, and that may not have been loaded yet."""
        with suppress(ImportError, ValueError, AttributeError):
            package = name.partition(".")[0]
            top = find_spec(package)
            self.names.update(name.split("."))
            if top and not is_users(top.origin or next(iter(top.submodule_search_locations or ()), None)):
                self._note(package, top.origin and top.has_location and os.stat(top.origin).st_mtime_ns)
                self.packages.add(package)
            elif (found := find_spec(name)) and found.has_location:
                self._module(name, found.origin)

    def _text(self, text: str) -> None:
        """Hash a string, with the environment variable or the file that it may name."""
        self._note(text, os.environ.get(text) if text.isidentifier() and text.isupper() else None)
        if "." in text and len(text) < 4096 and text.isprintable():
            for path in (folder / text for folder in list(self._folders)):
                if os.path.isfile(path) and self._file(path) and path.suffix in _SOURCES:
                    for header in sorted(each for each in path.parent.iterdir() if each.suffix in _HEADERS):
                        self._file(header)

    def _file(self, path: Path) -> bool:
        """Hash a file, and return whether it is new."""
        if path in self.files:
            return False
        self.files.add(path)
        with suppress(OSError), faults_explained():
            status = path.stat()
            large = status.st_size > _LARGEST_HASHED
            self._hasher.update(b"%d %d" % (status.st_size, status.st_mtime_ns) if large else path.read_bytes())
        return True


def _parts_of_constant(value: Any) -> Iterable[Any] | None:
    """Return what a value holds if it cannot change, as a dtype or an enum's member cannot. Otherwise return None."""
    kind = type(value)
    classes = {each.__name__ for each in kind.__mro__}  # by name, since their libraries may not be imported
    if isinstance(value, Enum):
        return value.name, value.value
    if "constexpr" in classes and _is_tritons(kind):
        return (value.value,)
    if isinstance(value, tuple):
        return value
    if isinstance(value, frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Number | slice) or not classes.isdisjoint(("dtype", "generic")):  # NumPy's scalars are generic
        return (repr(value),)
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return [getattr(value, each.name, None) for each in dataclasses.fields(kind)]
    return None


def _is_tritons(kind: type) -> bool:
    return any(str(base.__module__).startswith("triton.") for base in kind.__mro__)


def _contents(cell: Any) -> Any:
    with suppress(ValueError):  # the variable is not yet assigned
        return cell.cell_contents


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


def _imports(code: CodeType, variables: Mapping[str, Any]) -> Iterator[str]:
    """Yield the full name of each module that the code's own `import` statements may load."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[index - 2].argval, steps[index - 1].argval
            with suppress(ImportError):
                name = resolve_name("." * level + step.argval, variables.get("__package__"))
                yield from (name.partition(".")[0], name, *(f"{name}.{each}" for each in members or ()))
