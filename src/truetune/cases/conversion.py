"""From the values that a user gives to the arrays and scalars of a case."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from truetune.cases.arrays import (
    HostArray,
    in_memory_order,
    layout_of,
    library_of,
    row_major,
    to_host,
)
from truetune.core.arguments import Array, Layout, Marked, Origin, Role, Scalar
from truetune.core.errors import InputError, kind_of


def copier(arrays: Mapping[str, Any]) -> Callable[[str], HostArray]:
    """Return a function that gives an argument's values on the host, and copies each only once."""
    return cache(lambda name: to_host(arrays[name], f"the argument {name}"))


def unmarked(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.array if isinstance(value, Marked) else value for name, value in given.items()}


def right_return(name: str, value: Any) -> Array:
    host = to_host(value, f"the reference's {name}")
    values = host.values
    layout = Layout(host.dtype, values.itemsize, values.shape, row_major(values.shape))
    return Array(name, Role.OUT, layout, None, in_memory_order(values, np.empty(values.shape, values.dtype)))


def kernel_argument(name: str, value: Any, host: HostArray | None) -> Array | Scalar:
    if host is None:
        if isinstance(value, Marked):
            marker = f"tt.{type(value).__name__}"
            raise InputError(f"{marker} takes an array, such as np.zeros(n), but {name} has {kind_of(value.array)}.")
        if not (value is None or isinstance(value, int | float | np.generic)):
            way = (
                "its parts, such as indptr, indices and data" if hasattr(value, "nnz") else "a NumPy array or a number"
            )
            way = "its size as the kernel's shared_bytes instead" if type(value).__name__ == "LocalMemory" else way
            raise InputError(f"the argument {name} is {kind_of(value)}. Pass {way}.")
        return Scalar(name, value)
    role = value.role if isinstance(value, Marked) else Role.IN
    layout = layout_of(host, f"the argument {name}")
    data = None if role is Role.OUT else in_memory_order(host.values, host.values)
    return Array(
        name, role, layout, data, origin=Origin(library_of(value.array if isinstance(value, Marked) else value))
    )


def expected_bytes(name: str, value: Any, output: HostArray) -> Any:
    """Return a reference's values in the type and memory order of the output."""
    given = to_host(value, f"the reference's {name}")
    if given.values.dtype.kind == "c" and output.values.dtype.kind != "c":
        raise InputError(
            f"reference returns {name} as {given.dtype}, but the argument is {output.dtype}. Make them alike."
        )
    shape, wanted = given.values.shape, output.values.shape
    reshaped = sum(extent > 1 for extent in shape) > 1 and sum(extent > 1 for extent in wanted) > 1
    if given.values.size != output.values.size or (
        reshaped and given.values.squeeze().shape != output.values.squeeze().shape
    ):
        raise InputError(f"reference returns {name} with shape {shape}, but the argument has shape {wanted}.")
    return in_memory_order(given.converted(output.dtype, output.values.dtype).reshape(wanted), output.values)
