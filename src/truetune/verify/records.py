"""Arrays of structs, on the host: each field counts as its own type, and padding not at all."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.arguments import Tolerance
from truetune.core.dtypes import dtype_named
from truetune.core.memory import Limit
from truetune.verify.limits import error_shares, guessed_scale
from truetune.verify.values import decode


def _fields(record: np.dtype[Any], start: int = 0, name: str = "") -> Iterator[tuple[str, slice, np.dtype[Any]]]:
    """Yield each innermost field's name, its bytes within the struct, and its element type."""
    base = record.base
    if base.fields is None:
        yield name, slice(start, start + record.itemsize), base
        return
    for index in range(math.prod(record.shape)):
        for inner, (dtype, offset, *_) in base.fields.items():
            place = f"{name}[{index}]" if record.shape else name
            yield from _fields(dtype, start + index * base.itemsize + offset, f"{place}.{inner}")


def clear_padding(data: NDArray[np.uint8], record: np.dtype[Any]) -> None:
    """Zero the bytes between fields, so that equal arrays hash alike."""
    padding = np.ones(record.itemsize, bool)
    for _, span, _ in _fields(record):
        padding[span] = False
    data.reshape(-1, record.itemsize)[:, padding] = 0


def with_whole_field(marked: NDArray[np.bool_], record: np.dtype[Any]) -> NDArray[np.bool_]:
    """Return, for each struct, whether all the bytes of one of its values are marked."""
    rows = marked.reshape(-1, record.itemsize)
    found = np.zeros(len(rows), bool)
    for _, span, base in _fields(record):
        found |= rows[:, span].reshape(len(rows), -1, base.itemsize).min(axis=2).max(axis=1, initial=False)
    return found


def errors(
    record: np.dtype[Any], got: NDArray[Any], want: NDArray[Any], tolerance: Tolerance | None
) -> Iterator[tuple[str, NDArray[Any], NDArray[Any], NDArray[Any]]]:
    """Yield each field's name, its values on both sides, and their errors as shares of the tolerance."""
    for name, span, base in _fields(record):
        dtype = dtype_named(base.name)
        seen, right = (decode(side.reshape(-1, record.itemsize)[:, span].copy(), dtype) for side in (got, want))
        if not seen.size:
            continue
        if dtype.kind != "f":
            yield name, seen, right, np.where(seen == right, 0.0, np.inf)
            continue
        rtol, atol = (tolerance.rtol, tolerance.atol) if tolerance else (dtype.tolerance, None)
        limit = Limit(rtol, rtol * guessed_scale(right) if atol is None else atol)
        yield name, seen, right, error_shares(seen, right.astype(np.float64), limit)
