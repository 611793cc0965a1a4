"""What ran on the GPU and when, from CUPTI's activity records. They need no special rights."""

import ctypes
import functools
import struct
from collections import deque
from typing import Any, NamedTuple

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

_COPY, _FILL, _KERNEL = 1, 2, 10  # CUpti_ActivityKind
_BUFFER_BYTES = 4 << 20  # about 20,000 kernels, so that CUPTI seldom calls Python

# The leading fields of CUpti_ActivityKernel9 to 13, and of the records of copies and fills. Releases only append.
_KERNEL_FIELDS = struct.Struct("6xH8x2Q16xI8iI4xI8xP")
_TRANSFER_FIELDS = struct.Struct("16x2Q8x2I")

_Address, _Size = ctypes.c_void_p, ctypes.c_size_t
_WantsBuffer = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Address), ctypes.POINTER(_Size), ctypes.POINTER(_Size))
_ReturnsBuffer = ctypes.CFUNCTYPE(None, _Address, ctypes.c_uint32, _Address, _Size, _Size)


class Launch(NamedTuple):
    """A kernel, by its symbol. A copy or a fill is named `memcpy` or `memset`, and has an empty grid."""

    name: str
    start_ns: int
    end_ns: int
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    registers: int = 0
    shared_bytes: int = 0
    local_bytes: int = 0  # for each thread
    stream: int = 0
    correlation: int = 0  # rises with the order in which the host made the launches


class Recorder:
    """CUPTI has one client at a time, so a process has one recorder."""

    def __init__(self, cupti: ctypes.CDLL) -> None:
        self._cupti = cupti
        self._lent: dict[int, ctypes.Array[ctypes.c_char]] = {}
        self._spare: list[ctypes.Array[ctypes.c_char]] = []
        self._finished: deque[Launch] = deque()
        self._callbacks = _WantsBuffer(self._lend), _ReturnsBuffer(self._read)

    @property
    def is_free(self) -> bool:
        """Whether no profiler holds CUPTI. One that starts later takes the records that follow."""
        subscriber = _Address()
        if self._cupti.cuptiSubscribe(ctypes.byref(subscriber), None, None):
            return False
        self._cupti.cuptiUnsubscribe(subscriber)
        return True

    def start(self) -> None:
        """Record from now on. If CUPTI cannot, there will be no records."""
        self._finished.clear()
        self._cupti.cuptiActivityRegisterCallbacks(*self._callbacks)
        for kind in (_KERNEL, _COPY, _FILL):
            self._cupti.cuptiActivityEnable(kind)

    def take(self) -> list[Launch]:
        """Return what has finished since the last call, in the order of starting. Wait for the device first."""
        self._cupti.cuptiActivityFlushAll(0)
        return sorted((self._finished.popleft() for _ in range(len(self._finished))), key=lambda each: each.start_ns)

    def stop(self) -> None:
        if self.is_free:
            for kind in (_KERNEL, _COPY, _FILL):
                self._cupti.cuptiActivityDisable(kind)

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = self._spare.pop() if self._spare else ctypes.create_string_buffer(_BUFFER_BYTES)
        self._lent[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0  # 0 is as many as fit

    def _read(self, context: int, stream: int, address: int, size: int, used: int) -> None:
        if (buffer := self._lent.pop(address, None)) is None:  # a profiler lent it before we started
            return
        record = _Address()
        while not self._cupti.cuptiActivityGetNextRecord(_Address(address), _Size(used), ctypes.byref(record)):
            launch = parse(buffer, (record.value or 0) - address)
            if launch and launch.end_ns:  # CUPTI gives no times to a launch that it could not follow
                self._finished.append(launch)
        self._spare.append(buffer)


def parse(buffer: "ctypes.Array[ctypes.c_char]", offset: int) -> Launch | None:
    (kind,) = struct.unpack_from("I", buffer, offset)
    if kind in (_COPY, _FILL):
        start, end, stream, correlation = _TRANSFER_FIELDS.unpack_from(buffer, offset)
        return Launch("memcpy" if kind == _COPY else "memset", start, end, stream=stream, correlation=correlation)
    if kind != _KERNEL:
        return None
    registers, start, end, stream, *sizes, static, dynamic, local, correlation, name = _KERNEL_FIELDS.unpack_from(
        buffer, offset
    )
    symbol = ctypes.string_at(name).decode(errors="replace") if name else ""
    grid, block = tuple(sizes[:3]), tuple(sizes[3:])
    return Launch(symbol, start, end, grid, block, registers, static + dynamic, local, stream, correlation)


@functools.cache
def _loaded() -> Recorder | None:
    try:
        return Recorder(ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path))  # torch's copy, if that is loaded
    except (DynamicLibNotFoundError, OSError):
        return None


def recorder() -> Recorder | None:
    """Return the process's recorder, or None if CUPTI is missing or a profiler holds it."""
    found = _loaded()
    return found if found and found.is_free else None
