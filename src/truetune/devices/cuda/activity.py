"""What ran on the GPU and when, from CUPTI's activity records. They need no special rights."""

import ctypes
import functools
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from truetune.core.timer import Launch
from truetune.devices.cuda.driver import cu

__all__ = ["Launch", "Recorder", "recorder"]

_COPY, _FILL, _KERNEL = 1, 2, 10  # CUpti_ActivityKind
_DRIVER_CALLS = 1  # CUpti_CallbackDomain
_LAUNCH_CALLS, _LAUNCH_EX_CALLS = (307, 442, 477, 478), (652, 653)  # cuLaunchKernel and the like; cuLaunchKernelEx
_BUFFER_BYTES = 4 << 20  # about 20,000 kernels, so that CUPTI seldom calls Python

# The leading fields of CUpti_ActivityKernel9 to 13, and of the records of copies and fills. Releases only append.
_KERNEL_FIELDS = struct.Struct("6xH8x2Q16xI8i8xI8xP")
_TRANSFER_FIELDS = struct.Struct("16x2Q8x2I")
_CALL_FIELDS = struct.Struct("16xP40xI")  # of CUpti_CallbackData: the call's arguments, and its correlation

_Address, _Size = ctypes.c_void_p, ctypes.c_size_t
_WantsBuffer = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Address), ctypes.POINTER(_Size), ctypes.POINTER(_Size))
_SeesCall = ctypes.CFUNCTYPE(None, _Address, ctypes.c_uint32, ctypes.c_uint32, _Address)
_ReturnsBuffer = ctypes.CFUNCTYPE(None, _Address, ctypes.c_uint32, _Address, _Size, _Size)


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
        """Whether no profiler holds CUPTI. A profiler that starts later takes the records that follow."""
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

    def has_dropped_records(self) -> bool:
        """Return whether CUPTI has run out of room since this was last asked."""
        count = _Size()
        self._cupti.cuptiActivityGetNumDroppedRecords(None, 0, ctypes.byref(count))
        return count.value > 0

    @contextmanager
    def local_bytes(self) -> Iterator[dict[int, int]]:
        """Give a dictionary that is filled when the block ends: each launch's local bytes per thread, by correlation.

        Activity records lack that figure, so this notes which function each launch call runs, and asks the driver.
        """
        functions: dict[int, int] = {}
        found: dict[int, int] = {}

        def note(_: int, domain: int, call: int, data: int) -> None:
            arguments, correlation = _CALL_FIELDS.unpack(ctypes.string_at(data, _CALL_FIELDS.size))
            place = arguments + 8 if call in _LAUNCH_EX_CALLS else arguments
            functions[correlation] = _Address.from_address(place).value or 0

        subscriber, callback = _Address(), _SeesCall(note)
        self._cupti.cuptiSubscribe(ctypes.byref(subscriber), callback, None)
        try:
            for call in (*_LAUNCH_CALLS, *_LAUNCH_EX_CALLS):
                self._cupti.cuptiEnableCallback(1, subscriber, _DRIVER_CALLS, call)
            yield found
        finally:
            self._cupti.cuptiUnsubscribe(subscriber)
        sizes = {each: _local_bytes_of(each) for each in set(functions.values())}
        for correlation, function in functions.items():
            if (size := sizes[function]) is not None:
                found[correlation] = size

    def stop(self) -> None:
        if self.is_free:
            for kind in (_KERNEL, _COPY, _FILL):
                self._cupti.cuptiActivityDisable(kind)

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        """CUPTI calls this when it needs a buffer for records."""
        buffer = self._spare.pop() if self._spare else ctypes.create_string_buffer(_BUFFER_BYTES)
        self._lent[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0  # 0 is as many as fit

    def _read(self, context: int, stream: int, address: int, size: int, used: int) -> None:
        """CUPTI calls this to hand back a buffer of records."""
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
    registers, start, end, stream, *sizes, static, dynamic, correlation, name = _KERNEL_FIELDS.unpack_from(
        buffer, offset
    )
    symbol = ctypes.string_at(name).decode(errors="replace") if name else ""
    grid, block = tuple(sizes[:3]), tuple(sizes[3:])
    return Launch(symbol, start, end, grid, block, registers, static + dynamic, None, stream, correlation)


def _local_bytes_of(handle: int) -> int | None:
    """Return the local bytes per thread. The handle is of a function, or of a kernel that belongs to no context."""
    local = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
    error, size = cu.cuFuncGetAttribute(local, cu.CUfunction(handle))
    if error:
        error, size = cu.cuKernelGetAttribute(local, cu.CUkernel(handle), cu.cuCtxGetDevice()[1])
    return None if error else int(size)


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
