"""Pickling a user's code, with the Triton kernels and the compiled libraries that it holds."""

import ctypes
import inspect
import io
import linecache
import marshal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache, update_wrapper
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pickle import PicklingError
from pkgutil import resolve_name
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import IO, Any

import cloudpickle

from truetune.core.users_code import is_device_function, users_file
from truetune.workers.pickling import Pickler, sent_whole

_LRU_CACHE: Any = type(cache(len))
_JIT_OPTIONS = "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline"
_registering = threading.RLock()  # cloudpickle's list of modules to send whole is global


class CodePickler(Pickler):
    """Also pickles Triton kernels, compiled modules, ctypes libraries, torch's operators and cached functions."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and _is_extension(value):
            return _load_extension, (value.__name__, value.__file__)
        if isinstance(value, ModuleType) and type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
            return import_module, (value.__name__,)  # such as `torch.ops`
        if type(value).__module__ == "torch._ops" and type(value).__name__.startswith("OpOverload"):
            return resolve_name, (f"torch:ops.{value}",)
        if isinstance(value, BuiltinFunctionType):
            module = sys.modules.get(value.__module__ or "")
            if _is_extension(module):
                return getattr, (module, value.__name__)
        if isinstance(value, _LRU_CACHE):
            function = value.__wrapped__
            if inspect.isfunction(function) and _is_pickled_by_value(function):
                return _new_cache, (value.cache_parameters(),), function, None, None, _set_cached_function
        if isinstance(value, ctypes.CDLL):
            typed = {name: (each.argtypes, each.restype) for name, each in vars(value).items() if name[0] != "_"}
            return _load_library, (value._name, typed)
        if isinstance(value, CodeType):  # cloudpickle may drop its file's name, by which compilers find the source
            return marshal.loads, (marshal.dumps(value),)
        if not isinstance(value, type) and is_device_function(value):
            return _reduced_kernel(value)
        return super().reducer_override(value)


def dumps(value: Any, pickler: Callable[[IO[bytes]], Pickler] = CodePickler) -> bytes:
    """Pickle a value, with each Triton kernel in it as its source."""
    stream = io.BytesIO()
    pickler(stream).dump(value)
    return stream.getvalue()


def dumps_with_code(
    value: Any, functions: Iterable[Any], pickler: Callable[[IO[bytes]], Pickler] = CodePickler
) -> bytes:
    """Pickle a value, sending the code of the user's modules that define `functions` as it is in memory.

    If that cannot be pickled, those modules are sent by name, and the worker imports them.
    """
    modules = [inspect.getmodule(getattr(each, "func", each)) for each in functions]
    users = [each for each in modules if each and users_file(each)]
    with _registering, suppress(PicklingError), sent_whole(users):
        return dumps(value, pickler)
    return dumps(value, pickler)


def _reduced_kernel(kernel: Any) -> Any:
    function = kernel.fn
    if function.__module__.startswith("triton."):
        return resolve_name, (f"{function.__module__}:{function.__name__}",)
    options = {name: getattr(kernel, name) for name in _JIT_OPTIONS if hasattr(kernel, name)}
    lines = linecache.getlines(function.__code__.co_filename, function.__globals__)
    return _rebuild_kernel, (_decorator_of(kernel), function, lines, options)


def _decorator_of(value: Any) -> str:
    if not hasattr(value, "arg_names"):
        return "triton:constexpr_function"
    is_gluon = hasattr(value, "is_gluon") and value.is_gluon()
    return "triton.experimental.gluon:jit" if is_gluon else "triton:jit"


def _rebuild_kernel(decorator: str, function: Any, lines: list[str], options: dict[str, Any]) -> Any:
    path = function.__code__.co_filename
    linecache.cache[path] = len(lines), None, lines, path  # Triton compiles from the source, as it was when sent
    function.__globals__["_language"] = resolve_name("triton.language")  # the interpreter needs it there, even unused
    return resolve_name(decorator)(function, **options)


def _is_extension(module: ModuleType | None) -> bool:
    """Return whether a module was built for this user, as by torch's `load_inline`, and so may be on no path."""
    return module is not None and (users_file(module) or "").endswith(".so")


def _is_pickled_by_value(function: Any) -> bool:
    """Return whether cloudpickle would send a function's code rather than its name."""
    module = function.__module__
    is_local = "<" in function.__qualname__ or module == "__main__" or module not in sys.modules
    return is_local or module in cloudpickle.list_registry_pickle_by_value()


def _new_cache(parameters: dict[str, Any]) -> Any:
    """Return a `functools.lru_cache` whose function is set later, since the function may refer to the cache."""

    def late(*arguments: Any, **keywords: Any) -> Any:
        return made.__wrapped__(*arguments, **keywords)

    made: Any = lru_cache(**parameters)(late)
    return made


def _set_cached_function(made: Any, function: Any) -> None:
    update_wrapper(made, function)


def _load_extension(name: str, file: str) -> ModuleType:
    if name not in sys.modules:
        spec = spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _load_library(path: str, typed: dict[str, tuple[Any, Any]]) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    for name, (argument_types, result_type) in typed.items():
        getattr(library, name).argtypes, getattr(library, name).restype = argument_types, result_type
    return library
