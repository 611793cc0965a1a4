"""Sending Triton kernels to another process, wherever they were defined."""

import importlib
import inspect
import io
import linecache
import marshal
from types import CodeType
from typing import Any

import cloudpickle

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class KernelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle may drop its file's name, by which compilers find the source
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type) or not (
            hasattr(value, "arg_names") and inspect.isfunction(getattr(value, "fn", None))
        ):
            return super().reducer_override(value)
        function = value.fn
        if function.__module__.startswith("triton."):
            return _from_triton, (function.__module__, function.__name__)
        options = {name: getattr(value, name) for name in _OPTIONS if hasattr(value, name)}
        return _jit, (function, linecache.getlines(function.__code__.co_filename, function.__globals__), options)


def _from_triton(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _jit(function: Any, lines: list[str], options: dict[str, Any]) -> Any:
    import triton

    path = function.__code__.co_filename
    linecache.cache[path] = len(lines), None, lines, path  # Triton compiles from the source, as it was when sent
    return triton.jit(function, **options)


def dumps(value: Any, pickler: type[KernelPickler] = KernelPickler) -> bytes:
    """Pickle a value, with each kernel in it as its source."""
    stream = io.BytesIO()
    pickler(stream).dump(value)
    return stream.getvalue()
