"""Between bytes and numbers, also for the float types that NumPy lacks."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.arguments import Layout
from truetune.core.dtypes import DTYPES, DType

FOREIGN = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


@functools.cache
def _float8_table(name: str) -> NDArray[np.float32]:
    codes = np.arange(256, dtype=np.uint16)
    if name == "float8_e5m2":  # the top half of a float16
        return (codes << 8).view(np.float16).astype(np.float32)
    table = (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).view(np.float16).astype(np.float32) * 256
    table[codes & 0x7F == 0x7F] = np.nan
    return table


def decode(data: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Return the numbers in a flat array of bits. The types that NumPy lacks come as float32."""
    if dtype.name == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype.name in FOREIGN:
        return _float8_table(dtype.name)[data.view(np.uint8)]
    return data.view(dtype.name)


def encode(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Return the bits of the nearest values in a type that NumPy lacks."""
    single = values.astype(np.float32)
    if dtype.name == "bfloat16":
        bits = np.where(np.isnan(single), np.float32("nan"), single).view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    table = _float8_table(dtype.name)
    codes = np.argsort(table)[: np.count_nonzero(~np.isnan(table))]
    nearest = codes[np.searchsorted((table[codes][1:] + table[codes][:-1]) / 2, np.nan_to_num(single))]
    return np.where(np.isnan(single), 0x7F, nearest).astype(np.uint8)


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
