"""Whether a GPU is fit to be timed on: not throttled, and not shared."""

import functools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from truetune.devices.cuda.context import Gpu
from truetune.devices.cuda.driver import cu, ok
from truetune.devices.cuda.launch import KernelLaunch, word

_POWER_CAP = 0x4
_SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80  # NVML's reasons: hardware, heat (two kinds), and the power brake
_LOW_CLOCK = 0.75  # a power cap is normal under load, and matters only below this share of the top clock
_WATCH_NS, _WATCH_EVERY_S, _LOST = 10_000_000, 2.0, 2


@functools.cache
def monitor(uuid: str) -> tuple[Any, Any]:
    """Return NVML and its handle of a GPU. Without NVML, both are None and throttling goes unseen."""
    with suppress(Exception):
        import pynvml

        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)
    return None, None


class Health:
    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self._gpu, self._stream = gpu, stream
        self._watched = 0.0
        self._nvml, self._handle = monitor(gpu.device.uuid)

    def supervise(self, round: Callable[[], list[float]], warnings: list[str]) -> list[float]:
        """Run a round, once more if it was throttled, and warn of what may have spoilt it."""
        samples = round()
        if self._is_throttled():
            samples = round()
            if self._is_throttled():
                warnings.append("The GPU was throttled by heat or power, so its times are slow and may rank wrongly.")
        if time.monotonic() > self._watched + _WATCH_EVERY_S:
            self._watched = time.monotonic()
            if all(self._is_shared() for _ in range(3)):
                warnings.append(
                    "Another process is using the GPU, so its times are unreliable. Tune on an idle device."
                )
        return samples

    def _is_throttled(self) -> bool:
        nvml = self._nvml
        if nvml is None:
            return False
        try:
            reasons = nvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
            if reasons & _POWER_CAP and not reasons & _SLOWDOWNS:
                top = nvml.nvmlDeviceGetMaxClockInfo(self._handle, nvml.NVML_CLOCK_SM)
                return bool(nvml.nvmlDeviceGetClockInfo(self._handle, nvml.NVML_CLOCK_SM) < _LOW_CLOCK * top)
        except nvml.NVMLError:
            return False
        return bool(reasons & _SLOWDOWNS)

    def _is_shared(self) -> bool:
        """Processes take turns on a GPU, so a kernel that reads the clock sees the others' turns as gaps."""
        gpu = self._gpu
        KernelLaunch(gpu.kernels["watch"], [word(gpu.flags_address + 8 * _LOST), word(_WATCH_NS)], self._stream)()
        ok(cu.cuStreamSynchronize(self._stream))
        return bool(gpu.flags[_LOST] > _WATCH_NS / 6)
