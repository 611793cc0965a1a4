"""The Python functions that make up a Triton kernel."""

from contextlib import suppress
from types import ModuleType
from typing import Any

from truetune.core.users_code import is_device_function


def values_used(function: Any, through_modules: bool = True) -> list[Any]:
    """Return what a Python function reads from outside itself."""
    names = function.__code__.co_names
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not yet assigned
            used.append(cell.cell_contents)
    if not through_modules:
        return used
    modules = [each for each in used if isinstance(each, ModuleType) and not each.__name__.startswith("triton.lang")]
    return used + [vars(module)[name] for module in modules for name in names if name in vars(module)]


def functions_reached(device_function: Any) -> list[Any]:
    """Return the Python function of a kernel, and those of all that it calls."""
    found = [device_function.fn]
    for function in found:
        called = dict.fromkeys(each.fn for each in values_used(function) if is_device_function(each))
        found += [each for each in called if each not in found]
    return found
