"""The key under which a tuner keeps a call's pick. It may be made on every launch, so it must be quick."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from truetune.backends.triton.identity import plain
from truetune.core.config import Config
from truetune.toolchain.triton.internals import constant_names
from truetune.toolchain.triton.kernels import innermost, variadic_name

SIMPLE = frozenset([int, bool, str, type(None)])
OWN_ENTRY = SIMPLE - {bool}  # the types whose values stand for themselves where True must differ from 1
_DTYPE_NAMES: dict[Any, str] = {}


class _Flag:
    """Stands for True or False, and is written like it, but equals no number."""

    def __init__(self, value: bool) -> None:
        self._value = value

    def __repr__(self) -> str:
        return repr(self._value)


FLAGS = _Flag(False), _Flag(True)  # indexed by the value


def _types(value: Any) -> str:
    """Return the name of a tensor's or a descriptor's dtype, or of each in a tuple. It is empty for other values."""
    if (dtype := getattr(value, "dtype", None)) is not None:
        return _DTYPE_NAMES.get(dtype) or _DTYPE_NAMES.setdefault(dtype, str(dtype))
    if isinstance(value, tuple):
        return " ".join(filter(None, map(_types, value)))
    return _types(value.base) if hasattr(value, "block_shape") else ""


def _entry(value: Any) -> Any:
    """Return what stands for a value in a key: no tensor is kept alive, 1.0 is not 1, and NaN equals itself."""
    if isinstance(value, float):
        return value if value % 1 > 0 else repr(value)
    if isinstance(value, tuple):
        return tuple(map(_entry, value))
    return plain(value) if hasattr(value, "data_ptr") or hasattr(value, "block_shape") else value


def _is_numbers(value: Any) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, tuple) else isinstance(value, int | float)


class KeyMaker:
    """Makes a tuner's keys: the values that its `key` names, and then the dtypes in the kernel's order of arguments."""

    def __init__(self, tuner: Any, buckets: Mapping[str, Callable[[Any], Any]]) -> None:
        self._names, self._rest, self._buckets = tuner.arg_names, variadic_name(tuner.fn), buckets
        self._positional = self._names[: self._names.index(self._rest)] if self._rest else self._names
        self._spellings: dict[tuple[str, Any], str] = {}  # the first `repr` of each value of each constant

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._positional, args, strict=False))
        later = self._names[len(named) :]
        if self._rest:
            named[self._rest] = args[len(named) :]
        for name in later:
            if name in kwargs:
                named[name] = kwargs[name]
        return named

    def of(self, keys: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        named, buckets, key = self._named(args, kwargs), self._buckets, []
        for name in keys:
            if name in named:
                value = buckets[name](named[name]) if name in buckets else named[name]
                key.append(value if type(value) in SIMPLE else _entry(value))
        for value in named.values():
            if type(value) not in SIMPLE and (types := _types(value)):
                key.append(types)
        return tuple(key)

    def as_triton_has_it(self, keys: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return the key under which a user or a library would put a pick in `cache`."""
        named = dict(zip(self._names, args, strict=False)) | {k: v for k, v in kwargs.items() if k in self._names}
        types = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        return *(named[name] for name in keys if name in named), *types

    def has_look_alikes(self, tuner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Return whether a constant of this call or of a config equals an earlier one that differs, as 1.0 does 1."""
        constants = constant_names(innermost(tuner.fn))
        return any(
            self._spellings.setdefault((name, value), repr(value)) != repr(value)
            for values in (self._named(args, kwargs), *(config.kwargs for config in tuner.configs))
            for name, value in values.items()
            if name in constants and _is_numbers(value)
        )

    def workload(self, keys: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Config:
        """Return the key by name, as the store keeps it."""
        named, values = self._named(args, kwargs), {}
        for name in keys:
            if name in named:
                values[name] = plain(self._buckets[name](named[name]) if name in self._buckets else named[name])
        return Config(values | {f"{name}.dtype": types for name, value in named.items() if (types := _types(value))})
