"""NVIDIA's management library, which can describe a GPU without starting the CUDA driver."""

import functools
from contextlib import suppress
from typing import Any


@functools.cache
def monitor(uuid: str) -> tuple[Any, Any]:
    """Return NVML and its handle of a GPU or of a MIG instance, or None for both."""
    try:
        import pynvml
    except ImportError:
        return None, None
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        with suppress(pynvml.NVMLError):
            return pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)
        # CUDA gives an instance's UUID as it does a GPU's, but NVML has another prefix for it.
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid.replace("GPU-", "MIG-"))
    return None, None


def whole_gpu_monitor(uuid: str) -> tuple[Any, Any]:
    """Like `monitor`, but for a MIG instance give its GPU, which alone knows the clocks."""
    nvml, handle = monitor(uuid)
    if nvml:
        with suppress(nvml.NVMLError):
            if nvml.nvmlDeviceIsMigDeviceHandle(handle):
                return nvml, nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    return nvml, handle
