"""From the values that a user gives to the arrays and scalars of a case."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from truetune.cases.arrays import (
    LIBRARIES,
    HostArray,
    has_gaps,
    in_memory_order,
    is_array,
    layout_of,
    origin_of,
    row_major,
    strided_view,
    to_host,
)
from truetune.cases.libraries import lend_once_written
from truetune.cases.on_gpu import GpuArray, gpu_memory, on_gpu
from truetune.cases.storage import filled, gpu_holding, put_elements
from truetune.core.arguments import Array, Layout, Marked, Role, Scalar
from truetune.core.dtypes import FOREIGN
from truetune.core.errors import InputError, kind_of
from truetune.core.memory import LARGE, Bytes, Parts, Region
from truetune.verify.chunks import copy_of
from truetune.verify.values import as_array, numpy_type

_POISON = 0xFF


def unmarked(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.array if isinstance(value, Marked) else value for name, value in given.items()}


def kernel_argument(name: str, value: Any, gpu: int | None) -> Array | Scalar:
    """Return an argument of a kernel that gets only pointers and numbers. Arrays on this `gpu` stay there."""
    if _is_opencl_vector(value):
        return Scalar(name, value[()])
    if is_array(value.array if isinstance(value, Marked) else value):
        return _array(name, value, gpu, allow_gaps=False)
    if isinstance(value, Marked):
        marker = f"tt.{type(value).__name__}"
        raise InputError(f"{marker} takes an array, such as np.zeros(n), but {name} has {kind_of(value.array)}.")
    if value is None or isinstance(value, int | float | np.generic):
        return Scalar(name, value)
    if type(value).__name__ == "LocalMemory":
        way = "its size as the kernel's shared_bytes instead"
    elif hasattr(value, "nnz"):
        way = "its parts, such as indptr, indices and data"
    else:
        way = "a NumPy array or a number"
    raise InputError(f"the argument {name} is {kind_of(value)}. Pass {way}.")


def _is_opencl_vector(value: Any) -> bool:
    """Return whether a value is like pyopencl's `make_float2(3, 1)`: an array with no axes, which goes by value."""
    return isinstance(value, np.ndarray) and not value.ndim and "s0" in (value.dtype.fields or ())


def python_array(name: str, value: Any, gpu: int | None) -> Array:
    """Return an array that a Python function takes, with any strides."""
    array = _array(name, value, gpu, allow_gaps=True)
    if array.role is Role.CONSTANT or array.origin.library not in LIBRARIES:
        what = "a tt.Constant" if array.role is Role.CONSTANT else f"an array of {array.origin.library}"
        raise InputError(f"the argument {name} is {what}. A function takes arrays of NumPy, torch, CuPy or JAX.")
    return array


def _array(name: str, value: Any, gpu: int | None, allow_gaps: bool) -> Array:
    """Convert an array. An output must leave its gaps alone, so one with gaps becomes in-out, and starts as poison."""
    role, plain = (value.role, value.array) if isinstance(value, Marked) else (Role.IN, value)
    what, data = f"the argument {name}", None
    if there := on_gpu(plain, what, gpu):
        layout, is_strided = there.layout, there.has_gaps
        if is_strided and not allow_gaps:
            raise strided_view(what)
        if role is not Role.OUT:
            data = _kept_on_gpu(there)
        elif is_strided:
            data = filled(layout.nbytes, _POISON, gpu)
    else:
        host = to_host(plain, what)
        layout, is_strided, values = layout_of(host, what, allow_gaps), has_gaps(host.values), host.values
        if role is not Role.OUT:
            data = in_memory_order(values, values)
        elif is_strided:
            data = in_memory_order(np.full(values.itemsize, _POISON, np.uint8).view(values.dtype), values)
    role = Role.IN_OUT if role is Role.OUT and is_strided else role
    return with_misalignment(Array(name, role, layout, data, origin=origin_of(plain)))


def _kept_on_gpu(array: GpuArray) -> Bytes:
    """Return an array's bytes. A small one is copied, since `arguments` may fill it again for the next case."""
    if array.region.size >= LARGE:
        return array.region
    if not array.has_gaps:
        return filled(array.region.size, array.region, array.gpu)
    put_elements(data := filled(array.region.size, 0, array.gpu), 0, array.layout, array.region)
    return data


def with_misalignment(array: Array) -> Array:
    """Note the address modulo 256 of an array on a GPU, so that its copies are aligned as it is."""
    return replace(array, misalignment=array.data.address % 256 if isinstance(array.data, Region) else 0)


def right_return(name: str, value: Any, gpu: int | None) -> Array:
    """Return an array that a function must return, in the reference's own type."""
    what = f"the reference's {name}"
    given = on_gpu(value, what, gpu) or to_host(value, what)
    if isinstance(given, HostArray):
        values = given.values
        layout = Layout(given.dtype, values.itemsize, given.shape, row_major(given.shape))
        return Array(name, Role.OUT, layout, None, in_memory_order(values, np.empty(values.shape, values.dtype)))
    layout = replace(given.layout, strides=row_major(given.shape))
    return Array(name, Role.OUT, layout, None, _laid_out(given, layout, 0), origin_of(value))


def returned_as(right: Array, dtype: str) -> Bytes:
    """Return the bytes of what `right_return` gave, in another type."""
    data, layout = right.expected, right.layout
    assert data is not None and not isinstance(data, Parts)
    if dtype == layout.dtype:
        return data
    gpu = gpu_holding(data)
    itemsize = 2 if dtype == "bfloat16" else np.dtype(numpy_type(dtype)).itemsize
    values = lend_once_written(data, layout, right.origin, gpu) if isinstance(data, Region) else as_array(data, layout)
    return expected_bytes(values, replace(right, layout=replace(layout, dtype=dtype, itemsize=itemsize)), gpu)


def expected_bytes(value: Any, output: Array, gpu: int | None) -> Bytes:
    """Return a reference's values in the type and memory order of an output."""
    name, layout, what = output.name, output.layout, f"the reference's {output.name}"
    if output.data is not None:
        gpu = gpu_holding(output.data)
    given = on_gpu(value, what, gpu) or to_host(value, what)
    if "complex" in given.dtype and "complex" not in layout.dtype:
        raise InputError(
            f"reference returns {name} as {given.dtype}, but the argument is {layout.dtype}. Make them alike."
        )
    extents, wanted = ([each for each in shape if each != 1] for shape in (given.shape, layout.shape))
    if math.prod(extents) != math.prod(wanted) or (len(extents) > 1 and len(wanted) > 1 and extents != wanted):
        raise InputError(
            f"reference returns {name} with shape {given.shape}, but the argument has shape {layout.shape}."
        )
    if isinstance(given, GpuArray):
        if cast := given.cast(layout.dtype):
            return _laid_out(cast, layout, output.data or 0)
        given = to_host(value, what)
    holder = layout.record or _holder(layout)
    values = given.converted(layout.dtype, holder).reshape(layout.shape)
    if isinstance(output.data, Region):
        assert gpu is not None
        dense = copy_of(gpu_memory(gpu), np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        uploaded = GpuArray(None, dense, replace(layout, strides=row_major(layout.shape)), gpu)
        return _laid_out(uploaded, layout, output.data)
    strides = [stride * layout.itemsize for stride in layout.strides]
    return in_memory_order(values, np.lib.stride_tricks.as_strided(np.empty(1, holder), layout.shape, strides))


def _holder(layout: Layout) -> str:
    """Return the NumPy type that holds an array's elements."""
    if layout.dtype in FOREIGN:
        return f"u{layout.itemsize}"
    return f"V{layout.itemsize}" if layout.dtype.startswith("void") else layout.dtype


def _laid_out(values: GpuArray, layout: Layout, gaps: Bytes | int) -> Region:
    """Return a copy of an array's elements in another layout."""
    is_alike = values.layout == layout and not values.has_gaps
    data = filled(layout.nbytes, values.region if is_alike else gaps, values.gpu)
    assert isinstance(data, Region)
    if not is_alike:
        gpu_memory(values.gpu).copy_elements(data, layout, values.region, values.layout)
    gpu_memory(values.gpu).wait()  # the library may reuse the array's memory on a stream of its own
    return data
