"""Sending values to a worker, with help for what pickling cannot rebuild, and the name of a variable that fails."""

import io
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pickle import PickleBuffer, PicklingError
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, ForwardRef, Protocol

import cloudpickle

from truetune.core.errors import InputError, kind_of

# The types of tensor that torch can load from a plain pickle.
_LOADABLE = {"bool", "uint8", "int8", "int16", "int32", "int64", "bfloat16", "float16", "float32", "float64"}
_LOADABLE |= {"complex64", "complex128"}
_MOST_VISITS = 100_000  # objects that `place_of` looks at before it gives up


class OpenFile(Protocol):
    """A user's file that workers can run for themselves."""

    def reference_to(self, value: Any) -> tuple[Any, ...] | None: ...


open_files: dict[int, OpenFile] = {}
_by_value = ContextVar("by_value", default=False)
is_by_value = _by_value.get


@contextmanager
def by_value() -> Iterator[None]:
    """Inside the block, members of the user's files are copied, for a process that cannot run those files."""
    token = _by_value.set(True)
    try:
        yield
    finally:
        _by_value.reset(token)


def reference_to(value: Any) -> tuple[Any, ...] | None:
    """Return how a worker takes a value from its own run of a user's file, if it can."""
    if not is_by_value():
        for file in list(open_files.values()):
            if reference := file.reference_to(value):
                return reference
    return None


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle whose errors say which variable holds the object that cannot be pickled."""

    _latest: Any = None  # the last object that it began to pickle

    def dump(self, value: Any) -> None:
        try:
            super().dump(value)
        except Exception as error:
            raise PicklingError(f"{place_of(self._latest, value)} ({error})") from error

    def reducer_override(self, value: Any) -> Any:
        self._latest = value
        if isinstance(value, type) and (found := reference_to(value)):  # a copy would fail the file's `isinstance`
            return found
        if found := reduced(value):
            return found
        if isinstance(value, ForwardRef):  # a dataclass field's unknown type. Its scope cannot be pickled
            return ForwardRef, (value.__forward_arg__,)
        try:
            return super().reducer_override(value)
        except Exception:
            if not isinstance(value, FunctionType):
                raise
        # Try again without the function's annotations. From Python 3.14 on, they may name what only a type checker
        # imports, and cloudpickle evaluates them.
        bare = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, value.__closure__)
        for name in "__module__", "__qualname__", "__doc__", "__kwdefaults__", "__dict__":
            setattr(bare, name, getattr(value, name))
        return super().reducer_override(bare)


def pack(value: Any, set_aside: Callable[[PickleBuffer], None] | None = None) -> bytes:
    """Return a value pickled for a worker. If `set_aside` is given, it gets each array, which is then not copied."""
    stream = io.BytesIO()
    try:
        Pickler(stream, buffer_callback=set_aside).dump(value)
    except Exception as error:
        raise InputError(
            f"a function of the job cannot be sent to a worker: {error}. "
            "Let it refer only to plain values and importable modules."
        ) from None
    return stream.getvalue()


@contextmanager
def sent_whole(modules: Iterable[ModuleType]) -> Iterator[None]:
    """Inside the block, what these modules define is pickled as its code rather than by its name."""
    with ExitStack() as registered:
        for module in modules:
            if module.__name__ in sys.modules and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def reduced(value: Any) -> Any:
    """Return how to rebuild a value that pickling gets wrong, or None for any other."""
    if isinstance(value, type) and type(value).__module__.startswith(("pybind11", "nanobind")):
        # A class from C++, such as torch's SDPBackend, may go by another name than the one that it states.
        module = sys.modules.get(value.__module__)
        names = [name for name, each in vars(module).items() if each is value] if module else []
        return (getattr, (module, names[0])) if names else None
    torch = sys.modules.get("torch")
    if type(value) is getattr(torch, "Tensor", None) and str(value.dtype).removeprefix("torch.") not in _LOADABLE:
        assert torch
        if value.is_quantized or value.layout != torch.strided:
            return None
        bits = value.detach().resolve_conj().resolve_neg().view(getattr(torch, f"int{8 * value.itemsize}"))
        return _tensor_from, (bits, value.dtype, value.requires_grad)
    return None


def _tensor_from(bits: Any, dtype: Any, requires_grad: bool) -> Any:
    return bits.view(dtype).requires_grad_(requires_grad)


def place_of(culprit: Any, root: Any) -> str:
    """Return a clause that says how the user's code reaches `culprit`, which is held somewhere in `root`.

    >>> state = {"lock": object()}
    >>> place_of(state["lock"], [lambda state=state: 0])
    "<lambda> uses state['lock'], which is an object"
    """
    waiting, seen = deque([(root, "", False)]), set[int]()
    while waiting and len(seen) < _MOST_VISITS:
        value, place, is_used = waiting.popleft()
        if value is culprit and is_used:
            return f"{place}, which is {kind_of(culprit)}"
        if id(value) not in seen:
            seen.add(id(value))
            waiting += _held_by(value, place, is_used)
    return f"it holds {kind_of(culprit)}"


def _held_by(value: Any, place: str, is_used: bool) -> Iterator[tuple[Any, str, bool]]:
    """Yield what a value holds, each with its place and whether that place starts at a function."""
    if isinstance(value, FunctionType):
        yield from ((each, f"{value.__name__} uses {name}", True) for name, each in _variables_of(value))
    elif isinstance(value, dict):
        yield from ((each, f"{place}[{key!r}]", is_used) for key, each in value.items())
    elif isinstance(value, list | tuple):
        yield from ((each, f"{place}[{index}]", is_used) for index, each in enumerate(value))
    elif isinstance(value, MethodType):
        yield value.__func__, place, is_used
        yield value.__self__, f"{value.__name__} uses self", True
    elif isinstance(value, partial):
        yield value.func, place, is_used
        yield value.args, f"{place}.args", is_used
        yield value.keywords, f"{place}.keywords", is_used
    elif not isinstance(value, ModuleType):
        yield from ((each, f"{place}.{name}", is_used) for name, each in getattr(value, "__dict__", {}).items())
        if not isinstance(value, type):
            yield type(value), place, is_used


def _variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals that a function names, the variables of its closure, and its parameters' defaults."""
    code, codes = function.__code__, [function.__code__]
    for each in codes:  # it grows, by the functions inside
        codes += [inner for inner in each.co_consts if isinstance(inner, CodeType)]
        yield from ((name, function.__globals__[name]) for name in each.co_names if name in function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not yet assigned
            yield name, cell.cell_contents
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
