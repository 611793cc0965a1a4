"""Reading the value that a function returned."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.memory import Region

# These are the numbers of `__builtin_classify_type`. Those between the integer's and the pointer's are integers too.
NOTHING, _INTEGER, _POINTER, _REAL, _COMPLEX = 0, 1, 5, 8, 9
_FLOATS = {2: "float16", 4: "float32"}  # by size; wider ones are compared as float64


class Slot(ctypes.Structure):
    """`struct truetune_result`, which a call fills in."""

    _fields_ = (
        ("kind", ctypes.c_int),
        ("size", ctypes.c_int),
        ("real", ctypes.c_double),
        ("imaginary", ctypes.c_double),
        ("bits", ctypes.c_ulonglong),
    )

    def value(self, arrays: Mapping[str, Region]) -> NDArray[Any] | None:
        """Return what the call returned, or None if that is nothing that can be compared.

        Addresses change from launch to launch, so a pointer is read as a number for its array and a byte offset.
        """
        if _INTEGER <= self.kind < _POINTER:
            high = round((self.real - self.bits) / 2**64)  # the upper 64 bits; -1 for a small negative number
            if self.size > 8:
                return np.array([self.bits, high % 2**64], np.uint64)
            return np.array(self.bits, np.uint64).view(np.int64)
        if self.kind == _REAL:
            return np.array(self.real).astype(_FLOATS.get(self.size, "float64"))
        if self.kind == _COMPLEX:
            return np.array(complex(self.real, self.imaginary), np.complex64 if self.size <= 8 else np.complex128)
        if self.kind == _POINTER:
            for place, region in enumerate([Region(0, 0), *arrays.values()]):
                if region.address <= self.bits <= region.address + region.size:
                    return np.array([-1 - place, self.bits - region.address], np.int64)
        return None
