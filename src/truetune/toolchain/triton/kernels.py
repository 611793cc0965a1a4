"""What a Triton kernel takes, read through any heuristics that wrap it."""

import inspect
from collections.abc import Iterator
from typing import Any


def innermost(kernel: Any) -> Any:
    """Return the function that `triton.jit` made, from under any heuristics."""
    while hasattr(kernel.fn, "arg_names"):
        kernel = kernel.fn
    return kernel


def heuristics_of(kernel: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and the rule of each value that heuristics set, in the order that they do."""
    while hasattr(kernel.fn, "arg_names"):
        yield from getattr(kernel, "values", {}).items()
        kernel = kernel.fn


def constexpr_names(kernel: Any) -> frozenset[str]:
    annotations = innermost(kernel).fn.__annotations__
    return frozenset(name for name, each in annotations.items() if "constexpr" in str(each))


def variadic_name(kernel: Any) -> str | None:
    """Return the name of the kernel's `*args`, if it has them."""
    code = innermost(kernel).fn.__code__
    return code.co_varnames[code.co_argcount + code.co_kwonlyargcount] if code.co_flags & inspect.CO_VARARGS else None
