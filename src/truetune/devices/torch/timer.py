"""Timing with torch's events, on devices that our gate does not serve."""

from collections.abc import Sequence
from typing import Any

import torch

from truetune.core.memory import Region
from truetune.core.op import Step, make_ready
from truetune.core.timer import EVENTS, Clock
from truetune.devices.host.timer import ClockTimer
from truetune.stats.samples import timer_step
from truetune.workers.alarm import alarm

FLUSH_BYTES = 256 << 20  # more than any device's last cache; clearing it also gives the host time to queue a launch


def synchronize(device: Any) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


class TorchTimer(ClockTimer):
    """Times with torch's events. With no gate, a kernel shorter than the host's delay may read too long."""

    def __init__(self, device: Any, hot: bool) -> None:
        super().__init__(lambda: synchronize(device))
        self._device = device
        self._flush = None if hot else torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device)
        scrap = torch.empty(1 << 22, dtype=torch.uint8, device=device)
        scrap.zero_()
        readings = self.time([scrap[: index << 16].zero_ for index in range(1, 65)], lambda: None, 10)
        self.clock = Clock(EVENTS, timer_step(readings))

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        module = torch.get_device_module(self._device)
        pairs = [(module.Event(enable_timing=True), module.Event(enable_timing=True)) for _ in launches]
        with alarm(2 * limit_s * len(launches)):
            for launch, (start, end) in zip(launches, pairs, strict=True):
                if self._flush is None:
                    make_ready(launch, restore)
                    launch()
                make_ready(launch, restore)
                if self._flush is not None:
                    self._flush.zero_()
                start.record()
                launch()
                end.record()
            synchronize(self._device)
        return [start.elapsed_time(end) / 1e3 for start, end in pairs]
