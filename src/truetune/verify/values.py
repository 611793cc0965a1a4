"""Between bytes and numbers. The types that NumPy lacks come from `ml_dtypes`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.arguments import Layout
from truetune.core.dtypes import DTYPES, FOREIGN, PAIRS, SHORT_INTEGERS, DType, Specials, dtype_named, is_known


def numpy_type(name: str) -> Any:
    """Return the type by which NumPy can hold an element. For one that only torch has, that is an unsigned integer."""
    if name not in FOREIGN:
        return name
    import ml_dtypes  # only now, so that other jobs' workers start sooner

    return getattr(ml_dtypes, name, None) or f"u{dtype_named(name).size}"


def decode(data: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Return the numbers in a flat array of bits. The types that NumPy lacks come as float32."""
    if dtype.name == "bfloat16":  # the top half of a float32. This spares a worker the 0.7 s that `ml_dtypes` takes
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    values: NDArray[Any] = data.view(numpy_type(dtype.name))
    with np.errstate(invalid="ignore"):
        return values.astype(np.float32) if dtype.name in FOREIGN else values


def encode(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Return the bits of the nearest values in a type. Floats of one byte stop at their ends, as a GPU's casts do."""
    with np.errstate(all="ignore"):
        if dtype.kind == "f" and dtype.size == 1:
            stays_infinite = np.isinf(values) & (dtype.specials is Specials.IEEE)
            values = np.where(stays_infinite, values, np.clip(values, dtype.lowest, dtype.largest))
        return values.astype(numpy_type(dtype.name)).view(f"u{dtype.size}")


def numbers_in(data: NDArray[Any], name: str) -> NDArray[Any]:
    """Return the elements in a flat array of bits, for any known type. Packed ones stay unsigned integers."""
    if name in DTYPES:
        return decode(data, DTYPES[name])
    if name in FOREIGN and name in PAIRS:
        return decode(data, dtype_named(name)).astype(np.float32).view(np.complex64)
    elements: NDArray[Any] = data.view(numpy_type(name))
    return elements


def bits_of(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Return numbers in a type that NumPy lacks, as unsigned integers of its size."""
    dtype = dtype_named(name)
    if name in PAIRS:
        parts = encode(np.stack([values.real, values.imag], axis=-1).copy("C"), dtype)
        return parts.view(f"u{2 * dtype.size}")[..., 0]
    return encode(values, dtype) if name in DTYPES else values.astype(numpy_type(name)).view(f"u{dtype.size}")


def as_array(data: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """Return bytes in memory order as the array that a user knows."""
    if is_known(layout.dtype):
        flat = numbers_in(data, layout.dtype)
    elif layout.record is not None:
        flat = data.view(layout.record)
    else:
        flat = data.view(layout.dtype if layout.dtype.startswith("complex") else f"V{layout.itemsize}")
    strides = [stride * flat.itemsize for stride in layout.strides]
    if layout.dtype in SHORT_INTEGERS:  # `as_strided` loses a type of `ml_dtypes`
        return np.lib.stride_tricks.as_strided(data[layout.offset :], layout.shape, strides).view(flat.dtype)
    return np.lib.stride_tricks.as_strided(flat[layout.offset :], layout.shape, strides)
