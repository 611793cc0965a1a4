"""The Python functions that make up a Triton kernel."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from truetune.core.users_code import is_device_function as is_device_function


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


def values_used(function: Any) -> list[Any]:
    """Return what a Python function reads from outside itself, also by way of a module."""
    names = function.__code__.co_names
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not yet assigned
            used.append(cell.cell_contents)
    modules = [each for each in used if isinstance(each, ModuleType) and not each.__name__.startswith("triton.lang")]
    return used + [vars(module)[name] for module in modules for name in names if name in vars(module)]


def functions_reached(device_function: Any) -> list[Any]:
    """Return the Python function of a kernel, and those of all that it calls."""
    found = [device_function.fn]
    for function in found:
        called = dict.fromkeys(each.fn for each in values_used(function) if is_device_function(each))
        found += [each for each in called if each not in found]
    return found
