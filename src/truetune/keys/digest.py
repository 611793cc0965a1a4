"""Content hashes: what decides whether stored work still answers a question."""

import functools
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def digest(*parts: Any) -> str:
    """Return a hash of plain data, arrays and functions that is the same in every process.

    A user's function counts by its code and by the values it reads, not by where it stands in its file.

    >>> digest(lambda x: x + 1) == digest(lambda x: x + 1) != digest(lambda x: x + 2)
    True
    """
    hasher = hashlib.sha256()
    _feed(hasher, parts, {})
    return hasher.hexdigest()[:32]


def code_of(function: Any) -> Any:
    """Return what stands for a function whose variables change from call to call: its code alone."""
    inner = getattr(function, "func", function)
    return getattr(inner, "__code__", None) or (inner and type(inner).__qualname__)


def _feed(hasher: Any, value: Any, seen: dict[int, Any]) -> None:
    if value is None or isinstance(value, str | int | float | complex | range):
        hasher.update(f"{value!r};".encode(errors="backslashreplace"))
    elif isinstance(value, bytes | bytearray | memoryview):
        hasher.update(b"%d:" % len(value))
        hasher.update(value)
    elif isinstance(value, tuple):
        hasher.update(b"(%d" % len(value))
        for item in value:
            _feed(hasher, item, seen)
    elif id(value) in seen:
        hasher.update(b"cycle")
    else:
        _feed(hasher, _contents(value), seen | {id(value): value})


def _contents(value: Any) -> tuple[Any, ...]:
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, Mapping):
        return tuple(value.items())
    if isinstance(value, set | frozenset):
        return tuple(sorted(map(repr, value)))
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, FunctionType):
        return _function_contents(value)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, ModuleType | type):
        return (value.__name__,)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return str(value.dtype), value.shape, value.tobytes()
    text = repr(value)
    if " at 0x" not in text:
        return text, *_users_attributes(type(value), ["__call__"])
    return type(value).__qualname__, vars(type(value)).get("__call__"), getattr(value, "__dict__", None)


def _function_contents(function: FunctionType) -> tuple[Any, ...]:
    code = function.__code__
    if code.co_filename.startswith(_INSTALLED):
        inner = inspect.unwrap(function)  # an installed decorator may wrap a function of the user's
        wraps_users = isinstance(inner, FunctionType) and not inner.__code__.co_filename.startswith(_INSTALLED)
        return function.__module__, function.__qualname__, code, *[inner] * wraps_users
    names = sorted(_names_in(code))
    read = [function.__globals__[name] for name in names if name in function.__globals__]
    for module in [item for item in read if isinstance(item, ModuleType)]:
        if not (getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED):
            read += [vars(module)[name] for name in names if name in vars(module)]
    for cell in function.__closure__ or ():
        try:
            read.append(cell.cell_contents)
        except ValueError:  # a variable that is not yet assigned
            continue
    kinds = [item if isinstance(item, type) else type(item) for item in read]
    read += [attribute for kind in kinds for attribute in _users_attributes(kind, names)]
    return code, function.__defaults__, function.__kwdefaults__, read


def _users_attributes(kind: type, names: Sequence[str]) -> list[Any]:
    """Return what the user's own classes, among this one and its bases, define under these names."""
    found = (vars(base)[name] for base in kind.__mro__ if is_users_class(base) for name in names if name in vars(base))
    return [getattr(each, "__func__", None) or getattr(each, "fget", each) for each in found]


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)  # a job file's is gone once the file has run
    if module is None or kind.__module__ == "__main__":
        return True
    return not (getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
