"""Sending a user's functions to a worker, with the compiled libraries that they hold."""

import ctypes
import inspect
import pickle
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property, lru_cache, update_wrapper
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pkgutil import resolve_name
from types import BuiltinFunctionType, ModuleType
from typing import Any

import cloudpickle

from truetune.backends.function.reach import users_file
from truetune.backends.triton.transport import KernelPickler, dumps
from truetune.core.errors import InputError
from truetune.workers.pickling import sent_whole

_CACHED: Any = type(cache(len))
_registering = threading.Lock()  # cloudpickle's list of modules to send whole is global


class _Pickler(KernelPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and _is_extension(value):
            return _extension, (value.__name__, value.__file__)
        if isinstance(value, ModuleType) and type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
            return import_module, (value.__name__,)  # such as `torch.ops`
        if type(value).__module__ == "torch._ops" and type(value).__name__.startswith("OpOverload"):
            return resolve_name, (f"torch:ops.{value}",)
        if isinstance(value, BuiltinFunctionType) and _is_extension(module := sys.modules.get(value.__module__ or "")):
            return getattr, (module, value.__name__)
        if isinstance(value, _CACHED) and inspect.isfunction(inner := value.__wrapped__) and _goes_whole(inner):
            return _cached, (value.cache_parameters(),), inner, None, None, _set_cached
        if isinstance(value, ctypes.CDLL):
            typed = {name: (each.argtypes, each.restype) for name, each in vars(value).items() if name[0] != "_"}
            return _library, (value._name, typed)
        return super().reducer_override(value)


def _is_extension(module: ModuleType | None) -> bool:
    """Return whether a module was built for this user, as by torch's `load_inline`, and so may be on no path."""
    return module is not None and (users_file(module) or "").endswith(".so")


def _goes_whole(function: Any) -> bool:
    """Return whether cloudpickle would send a function's code rather than its name."""
    module = function.__module__
    is_local = "<" in function.__qualname__ or module == "__main__" or module not in sys.modules
    return is_local or module in cloudpickle.list_registry_pickle_by_value()


def _cached(parameters: dict[str, Any]) -> Any:
    """Return a `functools.lru_cache` whose function comes later, since that may refer to the cache itself."""

    def late(*arguments: Any, **keywords: Any) -> Any:
        return made.__wrapped__(*arguments, **keywords)

    made: Any = lru_cache(**parameters)(late)
    return made


def _set_cached(made: Any, function: Any) -> None:
    update_wrapper(made, function)


def _extension(name: str, file: str) -> ModuleType:
    if name not in sys.modules:
        spec = spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _library(path: str, typed: dict[str, tuple[Any, Any]]) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    for name, (argument_types, result_type) in typed.items():
        getattr(library, name).argtypes, getattr(library, name).restype = argument_types, result_type
    return library


class Packed:
    """A value that a worker loads only when it needs it, since loading may import a framework."""

    def __init__(self, value: Any, functions: Iterable[Any]) -> None:
        self._source: tuple[Any, list[Any]] | None = value, list(functions)
        self._data = _with_code(*self._source)

    def __getstate__(self) -> dict[str, Any]:
        """For another machine, the modules beside the job are sent whole, so the value is packed again."""
        again = self._source and cloudpickle.list_registry_pickle_by_value()
        return {"_source": None, "_data": _with_code(*self._source) if again and self._source else self._data}

    @cached_property
    def value(self) -> Any:
        try:
            return pickle.loads(self._data)
        except Exception as error:
            raise InputError(f"the function cannot be loaded in a worker: {type(error).__name__}: {error}") from None


def _with_code(value: Any, functions: Iterable[Any]) -> bytes:
    """Pickle a value with the code of these functions as it is in memory, or else with their modules' names."""
    modules = [inspect.getmodule(getattr(each, "func", each)) for each in functions]
    with _registering, suppress(Exception), sent_whole(each for each in modules if each and users_file(each)):
        return dumps(value, _Pickler)
    try:
        return dumps(value, _Pickler)
    except Exception as error:
        raise InputError(
            f"the function cannot be sent to a worker: {error}. "
            "Make that object inside the function, or in a module that the function imports."
        ) from None
