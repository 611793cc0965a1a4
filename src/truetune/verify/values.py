"""Between bytes and numbers. The float types that NumPy lacks come from `ml_dtypes`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.arguments import Layout
from truetune.core.dtypes import DTYPES, DType

FOREIGN = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def numpy_type(name: str) -> Any:
    if name not in FOREIGN:
        return name
    import ml_dtypes  # only now, so that other jobs' workers start sooner

    return getattr(ml_dtypes, name)


def decode(data: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Return the numbers in a flat array of bits. The types that NumPy lacks come as float32."""
    values: NDArray[Any] = data.view(numpy_type(dtype.name))
    with np.errstate(invalid="ignore"):
        return values.astype(np.float32) if dtype.name in FOREIGN else values


def encode(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Return the bits of the nearest values in a type. 8-bit floats stop at their largest, as a GPU's casts do."""
    if dtype.name.startswith("float8"):
        values = np.where(
            np.isinf(values) & (dtype.fraction == 2), values, np.clip(values, -dtype.largest, dtype.largest)
        )
    with np.errstate(all="ignore"):
        return values.astype(numpy_type(dtype.name)).view(f"u{dtype.size}")


def as_array(data: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """Return bytes in memory order as the array that a user knows."""
    if layout.dtype in DTYPES:
        flat = decode(data, DTYPES[layout.dtype])
    elif layout.record is not None:
        flat = data.view(layout.record)
    else:
        flat = data.view(layout.dtype if layout.dtype.startswith("complex") else f"V{layout.itemsize}")
    strides = [stride * flat.itemsize for stride in layout.strides]
    return np.lib.stride_tricks.as_strided(flat[layout.offset :], layout.shape, strides)
