"""Whether a GPU is fit to be timed on: not throttled, and not shared."""

import time
from collections.abc import Callable
from typing import Any

from truetune.core.notices import Kind, Notice
from truetune.devices.cuda.context import Gpu
from truetune.devices.cuda.driver import cu, ok
from truetune.devices.cuda.launch import KernelLaunch, word
from truetune.devices.cuda.nvml import whole_gpu_monitor

_POWER_CAP = 0x4
_SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80  # NVML's reasons: hardware, heat (two kinds), and the power brake
_LOW_CLOCK = 0.75  # a power cap is normal under load, and matters only below this share of the top clock
_WATCH_NS, _WATCH_EVERY_S = 10_000_000, 2.0  # how long, and how often, a kernel looks for other processes
# The next look comes this soon after another process was seen. That may have been one of our builders, and the final
# may be too short to wait for the usual time.
_WATCH_AGAIN_S = 0.25
_LOST = 2  # the place in `Gpu.flags` where that kernel writes the nanoseconds that it lost to others


class Health:
    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self._gpu, self._stream = gpu, stream
        self._nvml, self._handle = whole_gpu_monitor(gpu.device.uuid)

    def supervise(self, round: Callable[[], list[float]], notices: list[Notice]) -> list[float]:
        """Run a round, once more if it was throttled, and warn of what may have spoilt it."""
        samples = round()
        throttled = self._is_throttled()
        if throttled:
            samples = round()
            throttled = self._is_throttled()
        if throttled is None:
            notices.append(Notice(Kind.NO_NVML))
        elif throttled:
            notices.append(Notice(Kind.THROTTLED))
        if time.monotonic() > self._gpu.watched + _WATCH_EVERY_S:
            shared = all(self._is_shared() for _ in range(3))
            if shared:
                notices.append(Notice(Kind.SHARED))
            self._gpu.watched = time.monotonic() - (_WATCH_EVERY_S - _WATCH_AGAIN_S if shared else 0.0)
        return samples

    def _is_throttled(self) -> bool | None:
        """Return whether heat or power is slowing the GPU, or None if NVML cannot tell."""
        nvml = self._nvml
        if nvml is None:
            return None
        try:
            reasons = nvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
            if reasons & _POWER_CAP and not reasons & _SLOWDOWNS:
                top = nvml.nvmlDeviceGetMaxClockInfo(self._handle, nvml.NVML_CLOCK_SM)
                return bool(nvml.nvmlDeviceGetClockInfo(self._handle, nvml.NVML_CLOCK_SM) < _LOW_CLOCK * top)
        except (nvml.NVMLError, AttributeError):  # an old binding lacks the call
            return None
        return bool(reasons & _SLOWDOWNS)

    def _is_shared(self) -> bool:
        """Return whether another process uses the GPU. Its turns show as gaps to a kernel that reads the clock."""
        gpu = self._gpu
        KernelLaunch(gpu.kernels["watch"], [word(gpu.flags_address + 8 * _LOST), word(_WATCH_NS)], self._stream)()
        ok(cu.cuStreamSynchronize(self._stream))
        return bool(gpu.flags[_LOST] > _WATCH_NS / 6)
