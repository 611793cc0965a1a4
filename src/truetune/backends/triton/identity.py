"""What makes two kernels, values or calls the same, in any process."""

import math
from numbers import Integral, Real
from typing import Any

import triton

from truetune.backends.triton.request import Request
from truetune.backends.triton.sources import functions_reached, values_used
from truetune.capture.call import LiveCall
from truetune.core.users_code import is_device_function
from truetune.devices.torch.devices import wants_gate
from truetune.keys.digest import code_of, digest
from truetune.keys.reach import Reach
from truetune.toolchain.triton.internals import compiler_identity, interpreting
from truetune.toolchain.triton.kernels import constexpr_names, heuristics_of, innermost


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, triton.language.constexpr) else value


def plain(value: Any) -> Any:
    """Return a value as the store shows it. Different values may look alike: `identity` tells them apart."""
    value = _unwrapped(value)
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if hasattr(value, "data_ptr") or hasattr(value, "block_shape"):
        return f"a tensor of shape {tuple(getattr(value, 'shape', ()))}"
    if isinstance(value, tuple):
        return str(tuple(map(plain, value)))
    text = getattr(value, "__name__", None) or str(value)
    return type(value).__name__ if " at 0x" in text else text


def identity(value: Any) -> str:
    """Return a text that differs wherever a kernel could tell two values apart. A tensor counts by its type."""
    value = _unwrapped(value)
    if value is None or isinstance(value, Real | str):
        return repr(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(identity, value))})"
    if hasattr(value, "data_ptr") or hasattr(value, "block_shape"):
        return str(getattr(value, "dtype", None) or getattr(getattr(value, "base", None), "dtype", ""))
    return _function_hash(value) if is_device_function(value) else digest(value)


def _function_hash(function: Any) -> str:
    """Return Triton's hash of a device function. Its interpreter has none, so there the same things are listed."""
    if known := getattr(function, "cache_key", None):
        return str(known)
    return digest([(each.__code__, _constants(values_used(each))) for each in functions_reached(function)])


def _constants(values: list[Any]) -> list[str]:
    return [repr(each) for each in values if isinstance(each, int | float | triton.language.constexpr)]


def _heuristics(kernel: Any) -> list[tuple[str, Any]]:
    return [(name, code_of(rule)) for name, rule in heuristics_of(kernel)]


def kernel_fingerprint(kernel: Any) -> str:
    """Return a hash of the kernel, the functions that it calls, its heuristics, Triton and Triton's settings.

    It must never change. Stores and exported picks name their kernel by it, and nothing else shows an edit.
    """
    if interpreting():
        return digest(_heuristics(kernel), triton.__version__, _function_hash(innermost(kernel)))
    compiler, variables = compiler_identity()
    return digest(_heuristics(kernel), compiler, _function_hash(innermost(kernel)), variables)


def first_interpreted_fingerprint(kernel: Any) -> str:
    """Return the hash by which format 1 names a kernel on the interpreter. A migration lacks the source to redo it."""
    seen = set()

    def listed(function: Any) -> list[Any]:
        seen.add(function)
        used = values_used(function, through_modules=False)
        called = (each.fn for each in used if hasattr(each, "arg_names"))
        return [function.__code__, _constants(used), *(listed(each) for each in called if each not in seen)]

    return digest(_heuristics(kernel), triton.__version__, listed(innermost(kernel).fn))


def request_fingerprint(request: Request) -> str:
    """Return a hash of all that a pick holds for, besides the device and the key's values as `plain` shows them."""
    named, constexprs = request.call.named(), constexpr_names(request.kernel)

    def is_constant(name: str, value: Any) -> bool:
        if name in request.key_names:
            return not isinstance(value, Real | str | None)
        given = value is None or is_device_function(value) or isinstance(value, triton.language.constexpr)
        return given or name in constexprs

    constants = [(name, identity(value)) for name, value in sorted(named.items()) if is_constant(name, value)]
    grid, checks = named.get("grid"), request.checks
    hooks = request.pre_hook, request.post_hook, request.do_bench, callable(grid) and grid
    functions = [checks.reference and Reach(checks.reference, with_state=False).fingerprint, *map(code_of, hooks)]
    settings = checks.tolerance, checks.scratch, request.zeroed, wants_gate(request.device)
    parts = [request.source, constants, functions, settings]
    if request.on_live_tensors:
        parts.append("unchecked")
    if checks.ranges is not None:
        parts.append(checks.ranges)
    return digest(*parts)


def call_fingerprint(call: LiveCall) -> str:
    """Return a hash of all that a check of a call covers, but for its tensors' contents and addresses."""

    def described(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [described(each) for each in value]
        return (*value.shape, *value.strides) if hasattr(value, "block_shape") else identity(value)

    named = call.named()
    scalars = [(name, described(named[name])) for name in sorted(named) if name != "grid" or not callable(named[name])]
    layouts = [
        (span.name, span.live.address % 16, index, each.shape, each.strides, each.offset * each.itemsize % 16)
        for span in call.spans
        for index, each in span.members.items()
    ]
    return digest(scalars, layouts)
