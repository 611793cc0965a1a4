"""NVIDIA's management library, which tells of a GPU without starting the driver."""

import functools
from contextlib import suppress
from typing import Any


@functools.cache
def monitor(uuid: str) -> tuple[Any, Any]:
    """Return NVML and its handle of a GPU, or None for both."""
    try:
        import pynvml
    except ImportError:
        return None, None
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)
    return None, None
