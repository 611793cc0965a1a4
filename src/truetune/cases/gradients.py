"""The gradients of a torch function's outputs, and the weights that a function holds."""

import functools
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from truetune.cases.trees import arrays_in
from truetune.core.arguments import GRADIENT
from truetune.core.errors import InputError
from truetune.core.users_code import is_users

_PERIOD = 65_521  # of a cotangent's values. It is a prime, so that no two rows or blocks get the same
_DEEPEST = 5  # how far functions that refer to other functions are followed


def requiring_grad(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tensors among some values that require a gradient, each under its first name."""
    torch, found = sys.modules.get("torch"), dict[int, tuple[str, Any]]()
    for name, value in values.items():
        if torch and isinstance(value, torch.Tensor) and value.requires_grad:
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def differentiable(returned: Mapping[str, Any]) -> dict[str, Any]:
    """Return the outputs that a backward can start from."""
    if "torch" not in sys.modules or not sys.modules["torch"].is_grad_enabled():
        return {}
    return {name: value for name, value in returned.items() if requiring_grad({name: value})}


def seeds_of(returned: Mapping[str, Any]) -> dict[str, int]:
    """Return the seed of each differentiable output's cotangent. The name of an only output does not matter."""
    return {name: zlib.crc32(name.encode()) if len(returned) > 1 else 0 for name in differentiable(returned)}


def reference_name(name: str, seeds: Mapping[str, int]) -> str:
    """Return what a reference's gradient is kept under. It serves only a function that has the same cotangents."""
    return f"{name} for the seeds {sorted(seeds.values())}"


def cotangent(seed: int, shape: Any, dtype: Any, device: Any) -> Any:
    """Return a new tensor each time, since a backward may overwrite it."""
    count, pattern = shape.numel(), _pattern(seed, dtype, device)
    return pattern[:count].repeat(-(-count // _PERIOD))[:count].view(shape)


@functools.lru_cache(maxsize=64)
def _pattern(seed: int, dtype: Any, device: Any) -> Any:
    """Return a cotangent's values. All are exact in bfloat16, so each type gets the same. 0 and 1 hide faults."""
    random = np.random.default_rng(seed)
    values = random.choice([*range(-96, -16), *range(17, 64), *range(65, 97)], (2, _PERIOD)) / 64
    tensor = sys.modules["torch"].from_numpy(values[0] + 1j * values[1] if dtype.is_complex else values[0])
    return tensor.to(dtype).to(device)


def run_backward(outputs: Sequence[Any], cotangents: Sequence[Any], leaves: Sequence[Any] = ()) -> Any:
    """Return the gradients of some `leaves`. Without any, add every gradient to its tensor's `.grad`.

    It runs outside autocast, as torch asks, and on this thread, where its compiling and its time are seen. It calls the
    engine itself, since `autograd.backward` first imports SymPy, which takes each worker seconds.
    """
    torch = sys.modules["torch"]
    with ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        return torch.autograd.Variable._execution_engine.run_backward(
            tuple(outputs),
            tuple(cotangents),
            False,
            False,
            tuple(leaves),
            allow_unreachable=True,
            accumulate_grad=not leaves,
        )


def dense(gradient: Any) -> Any:
    return gradient.to_dense() if gradient.is_sparse else gradient


def reference_gradients(
    reference: Callable[..., Any], returned: Mapping[str, Any], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the gradients of a reference's outputs. `.grad` is left alone, as the weights may be the caller's."""
    if not (seeds := seeds_of(returned)):
        return {}
    leaves = requiring_grad({**arguments, **held_tensors(reference)})
    outputs = [returned[name] for name in seeds]
    cotangents = [cotangent(seeds[name], e.shape, e.dtype, e.device) for name, e in zip(seeds, outputs, strict=True)]
    try:
        found = run_backward(outputs, cotangents, list(leaves.values())) if leaves else ()
    except RuntimeError:  # it has no backward, or has already run it
        return {}
    named = zip(leaves, found, strict=True)
    return {reference_name(GRADIENT + name, seeds): dense(each) for name, each in named if each is not None}


def held_tensors(function: Any) -> dict[str, Any]:
    """Return the leaf tensors that a function is seen to hold, by paths such as `layer.weight`."""
    tensor, found = sys.modules["torch"].Tensor, dict[int, tuple[str, Any]]()
    for name, value in _held("", function, {}, _DEEPEST):
        within = {name: value}
        with suppress(InputError):  # it is nested too deeply to search
            within |= {path: each.value for path, each in arrays_in(name, value).items()}
        for path, each in within.items():
            if isinstance(each, tensor) and each.is_leaf:
                found.setdefault(id(each), (path.removeprefix("."), each))
    named: dict[str, Any] = {}
    for path, each in found.values():
        named[f"{path} ({len(named)})" if path in named else path] = each
    return named


def _held(name: str, value: Any, seen: dict[int, Any], depth: int) -> Iterator[tuple[str, Any]]:
    """Yield a value and all that it refers to, if it is callable, each with its name."""
    if id(value) in seen:
        return
    seen[id(value)] = value
    yield name, value
    if depth and callable(value) and not isinstance(value, type):
        for inner, each in _referred_to(name, value):
            yield from _held(inner, each, seen, depth - 1)


def _referred_to(name: str, function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, MethodType):
        yield from ((name, function.__self__), (name, function.__func__))
    elif isinstance(function, functools.partial):
        yield name, function.func
        yield from ((f"args[{index}]", each) for index, each in enumerate(function.args))
        yield from function.keywords.items()
    elif isinstance(function, FunctionType):
        code, defaults = function.__code__, function.__defaults__ or ()
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                yield variable, cell.cell_contents
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
        yield from (function.__kwdefaults__ or {}).items()
        if is_users(code.co_filename):
            yield from ((each, function.__globals__[each]) for each in _names(code) if each in function.__globals__)
    else:
        yield from ((f"{name}.{key}", each) for key, each in getattr(function, "__dict__", {}).items())


def _names(code: Any) -> list[str]:
    """Return the global names that some code reads, with those of the functions that it defines."""
    return [*code.co_names, *(name for each in code.co_consts if hasattr(each, "co_names") for name in _names(each))]
