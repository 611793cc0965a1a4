"""Scalar arguments as the bytes that a kernel takes."""

from typing import Any

from truetune.core.arguments import Scalar
from truetune.core.dtypes import DTYPES, FOREIGN
from truetune.core.errors import InputError


def scalar_bytes(scalar: Scalar, declared: str | None, size: int = 8) -> bytes:
    """Convert to the type that the source declares. If that is unknown, a Python number takes `size` bytes."""
    import numpy as np  # builders import this module, and need no NumPy

    from truetune.verify.values import encode

    value: Any = 0 if scalar.value is None else scalar.value
    if declared is None:
        if isinstance(value, np.generic):
            return value.tobytes()
        if isinstance(value, float):
            declared = f"float{8 * size}"
        else:
            declared = "uint64" if size == 8 and value >= 2**63 else f"int{8 * size}"
    dtype = DTYPES.get(declared)
    if dtype is None:
        raise InputError(f"the argument {scalar.name} is a Python number, but the kernel takes {size} bytes there.")
    if dtype.kind == "f":
        return (encode(np.array([value]), dtype) if declared in FOREIGN else np.array(value, declared)).tobytes()
    try:
        return int(value).to_bytes(dtype.size, "little", signed=dtype.kind == "i")
    except OverflowError:
        raise InputError(
            f"the argument {scalar.name} is {value}, which does not fit the kernel's {declared}."
        ) from None
