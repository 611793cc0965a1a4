"""Sending Triton kernels to another process, wherever they were defined."""

import importlib
import io
import linecache
import marshal
from pkgutil import resolve_name
from types import CodeType
from typing import Any

from truetune.backends.triton.sources import is_device_function
from truetune.workers.pickling import Pickler

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class KernelPickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle may drop its file's name, by which compilers find the source
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type) or not is_device_function(value):
            return super().reducer_override(value)
        function = value.fn
        if function.__module__.startswith("triton."):
            return _from_triton, (function.__module__, function.__name__)
        options = {name: getattr(value, name) for name in _OPTIONS if hasattr(value, name)}
        lines = linecache.getlines(function.__code__.co_filename, function.__globals__)
        return _decorated, (_decorator_of(value), function, lines, options)


def _decorator_of(value: Any) -> str:
    if not hasattr(value, "arg_names"):
        return "triton:constexpr_function"
    return "triton.experimental.gluon:jit" if getattr(value, "is_gluon", bool)() else "triton:jit"


def _from_triton(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _decorated(decorator: str, function: Any, lines: list[str], options: dict[str, Any]) -> Any:
    path = function.__code__.co_filename
    linecache.cache[path] = len(lines), None, lines, path  # Triton compiles from the source, as it was when sent
    function.__globals__["_language"] = resolve_name("triton.language")  # the interpreter needs it there, even unused
    return resolve_name(decorator)(function, **options)


def dumps(value: Any, pickler: type[KernelPickler] = KernelPickler) -> bytes:
    """Pickle a value, with each kernel in it as its source."""
    stream = io.BytesIO()
    pickler(stream).dump(value)
    return stream.getvalue()
