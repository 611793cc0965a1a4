"""A kernel launch, prepared once and repeated cheaply."""

import ctypes
from collections.abc import Sequence
from typing import Any

from truetune.devices.cuda.driver import cu, ok

ONE = (1, 1, 1)


class KernelLaunch:
    """`arguments` are the bytes of each parameter. `owner` keeps the code loaded."""

    def __init__(
        self,
        function: Any,
        arguments: Sequence[bytes],
        stream: Any,
        grid: Sequence[int] = ONE,
        block: Sequence[int] = ONE,
        shared_bytes: int = 0,
        owner: object = None,
        cooperative: bool = False,
    ) -> None:
        self._owner = owner
        self._values = [ctypes.create_string_buffer(argument, len(argument)) for argument in arguments]
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._values))
        table = ctypes.addressof(self._pointers) if arguments else 0
        self._call = function, *grid, *block, shared_bytes, stream, table, *([] if cooperative else [0])
        self._launch = cu.cuLaunchCooperativeKernel if cooperative else cu.cuLaunchKernel

    def __call__(self) -> None:
        ok(self._launch(*self._call))


def word(value: int) -> bytes:
    """Return an address or a 64-bit count as a parameter."""
    return value.to_bytes(8, "little")
