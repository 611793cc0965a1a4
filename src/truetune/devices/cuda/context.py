"""What a process keeps for each GPU that it measures on."""

import ctypes
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from truetune.core.backend import Device
from truetune.core.errors import InputError
from truetune.devices.cuda.devices import describe
from truetune.devices.cuda.driver import CudaError, cu, ok
from truetune.devices.cuda.support import KERNELS, support_code
from truetune.devices.cuda.versions import why_driver_is_too_old

_TAKEN = cu.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE, cu.CUresult.CUDA_ERROR_INVALID_DEVICE
_HANDOVER_S = 5.0  # how long the driver may take to free an exclusive GPU, once its last process has ended


def _retained(handle: Any, exclusive: bool) -> Any:
    """Return a device's primary context. For an `exclusive` GPU, wait a while for its last user to let go."""
    end = time.monotonic() + _HANDOVER_S
    while (answer := cu.cuDevicePrimaryCtxRetain(handle))[0] in _TAKEN and exclusive:
        if time.monotonic() > end:
            raise InputError(
                "the GPU is in exclusive-process mode, and another process holds it. "
                "If that is the tuning program, give the job its arrays on the host."
            )
        time.sleep(0.05)
    return ok(answer)


class Gpu:
    """A device's primary context, with our kernels loaded. One thread at a time may measure."""

    def __init__(self, index: int, support: Future[bytes]) -> None:
        self.device, self.index = describe(index), index
        handle, attribute = ok(cu.cuDeviceGet(index)), cu.CUdevice_attribute
        self.context = _retained(handle, self.device.exclusive)
        ok(cu.cuCtxSetCurrent(self.context))
        self.l2_bytes: int = ok(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, handle))
        self.sms: int = ok(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle))
        module = ok(cu.cuModuleLoadData(support.result()))
        self.kernels = {name: ok(cu.cuModuleGetFunction(module, name.encode())) for name in KERNELS}
        # Words in pinned memory that the host and our kernels both see. `timer` and `health` name their places.
        self.flags_address = int(ok(cu.cuMemHostAlloc(64, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        self.flags = (ctypes.c_uint64 * 8).from_address(self.flags_address)
        self.flags[:] = [0] * 8
        self.side_stream = ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.side_event = ok(cu.cuEventCreate(0))
        self.scratch_address = int(ok(cu.cuMemAlloc(8)))  # of 8 bytes on the device, whose value does not matter
        self.events_seen: dict[object, tuple[float, float]] = {}  # events' step and overhead, by the kind of timer
        self.watched = -math.inf  # when `health` last looked for other processes on it
        self._events: list[Any] = []

    def events(self, count: int) -> list[Any]:
        self._events += [ok(cu.cuEventCreate(0)) for _ in range(count - len(self._events))]
        return self._events[:count]


_gpus: dict[tuple[str, int], Gpu] = {}


def gpu_for(device: Device) -> Gpu:
    """Return a device's `Gpu`, and make its context current in this thread."""
    key = device.uuid, device.index
    try:
        if key not in _gpus:
            if reason := why_driver_is_too_old():
                raise InputError(reason)
            with ThreadPoolExecutor(1) as compiler:  # starting the driver takes as long as building our kernels
                support = compiler.submit(support_code, device.arch)
                ok(cu.cuInit(0))
                matching = (index for index in range(ok(cu.cuDeviceGetCount())) if describe(index).uuid == device.uuid)
                _gpus[key] = Gpu(next(matching, device.index), support)
        ok(cu.cuCtxSetCurrent(_gpus[key].context))
    except CudaError as error:
        raise InputError(f"GPU {device.index} ({device.name}) cannot be used: {error}.") from None
    return _gpus[key]


@contextmanager
def same_stack() -> Iterator[None]:
    """After the block, free the stacks that the driver has reserved for kernels that spill. They can take gigabytes."""
    limit = cu.CUlimit.CU_LIMIT_STACK_SIZE
    before = ok(cu.cuCtxGetLimit(limit))
    try:
        yield
    finally:
        if (cu.cuCtxGetLimit(limit)[1] or 0) > before:
            cu.cuCtxSetLimit(limit, before)
