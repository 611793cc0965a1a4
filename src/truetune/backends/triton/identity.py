"""What makes two kernels, values or calls the same, in any process."""

import math
from numbers import Integral, Real
from typing import Any

import triton

from truetune.backends.triton.call import Call
from truetune.backends.triton.internals import compiler_identity, interpreting
from truetune.backends.triton.request import Request
from truetune.backends.triton.sources import (
    constexpr_names,
    functions_reached,
    heuristics_of,
    innermost,
    is_device_function,
    values_used,
)
from truetune.devices.torch.devices import wants_gate
from truetune.keys.digest import code_of, digest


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
    if known := getattr(function, "cache_key", None):
        return str(known)
    constant = int | float | triton.language.constexpr  # the interpreter keeps no hash of its own
    reached = functions_reached(function)
    return digest(
        [(each.__code__, [repr(v) for v in values_used(each) if isinstance(v, constant)]) for each in reached]
    )


def kernel_fingerprint(kernel: Any) -> str:
    """Return a hash of the kernel, the functions that it calls, its heuristics, Triton and Triton's settings."""
    heuristics, source = [(name, code_of(rule)) for name, rule in heuristics_of(kernel)], innermost(kernel)
    if interpreting():
        return digest(heuristics, triton.__version__, _function_hash(source))
    compiler, variables = compiler_identity()
    return digest(heuristics, compiler, _function_hash(source), variables)


def request_fingerprint(request: Request) -> str:
    """Return a hash of all that a pick holds for, besides the device and the key's values as `plain` shows them."""
    named, constexprs = request.call.named(), constexpr_names(request.kernel)

    def is_constant(name: str, value: Any) -> bool:
        if name in request.key_names:
            return not isinstance(value, Real | str | None)
        given = value is None or is_device_function(value) or isinstance(value, triton.language.constexpr)
        return given or name in constexprs

    constants = [(name, identity(value)) for name, value in sorted(named.items()) if is_constant(name, value)]
    return fingerprint_with(request, request.source, constants)


def fingerprint_with(request: Request, source: str, constants: list[tuple[str, str]]) -> str:
    grid, checks = request.call.named().get("grid"), request.checks
    functions = checks.reference, request.pre_hook, request.post_hook, request.do_bench, callable(grid) and grid
    settings = checks.tolerance, checks.scratch, request.zeroed, wants_gate(request.device)
    parts = [source, constants, [code_of(each) for each in functions], settings]
    if request.on_live_tensors:
        parts.append("unchecked")
    if checks.ranges is not None:
        parts.append(checks.ranges)
    return digest(*parts)


def call_fingerprint(call: Call) -> str:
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
