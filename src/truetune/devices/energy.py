"""An NVIDIA GPU's energy counter. It is only read: no clock or power limit is ever changed."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from threading import Event

from truetune.core.backend import Device
from truetune.core.energy import Draw, Meter
from truetune.core.errors import InputError
from truetune.devices.cuda.nvml import monitor
from truetune.workers.alarm import alarm

_SETTLING_S = 0.05  # the work runs this long before a step of the counter may open the window
_POLL_S = 5e-4
_STUCK_S = 2.0  # a counter that has not moved for this long is broken. An H200's steps every 100 ms
_ENOUGH = 0.8  # a window may close at this share of the span that was asked for, since a step may be seen early


@functools.cache
def meter_for(device: Device) -> Meter | None:
    """Return the device's energy meter, or None if it has none that NVML can read."""
    if not device.uuid:
        return None
    nvml, handle = monitor(device.uuid)
    if nvml is None:
        if find_spec("pynvml"):  # it is installed, and does not know this GPU
            return None
        raise InputError("energy is read through NVML: pip install nvidia-ml-py.")

    def read() -> float:
        try:
            return float(nvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1000
        except nvml.NVMLError as error:
            raise InputError(f"the energy counter of {device.name} stopped answering: {error}.") from None

    with suppress(InputError):
        read()
        return CounterMeter(read)
    return None


class CounterMeter:
    """Reads a counter of joules that is seldom updated. A window runs between two updates, so no energy is missed."""

    def __init__(self, read: Callable[[], float]) -> None:
        self._read = read

    def window(self, work: Callable[[], int], span_s: float, limit_s: float) -> Draw:
        ends = [(time.perf_counter(), 0)]  # when each call of `work` ended, and the repeats up to then
        stop = Event()
        with ThreadPoolExecutor(1) as thread:
            watching = thread.submit(self._watch, ends[0][0] + _SETTLING_S, span_s, stop)
            try:
                while len(ends) < 2 or not watching.done():
                    with alarm(limit_s):
                        repeats = work()
                    ends.append((time.perf_counter(), ends[-1][1] + repeats))
            finally:
                stop.set()
        opened, watts = watching.result()
        first = max(each for each in ends[:-1] if each[0] <= opened)
        return Draw(watts, (ends[-1][0] - first[0]) / (ends[-1][1] - first[1]))

    def _watch(self, earliest: float, span_s: float, stop: Event) -> tuple[float, float]:
        """Return when the window opened, and the mean power in it."""
        steps: list[tuple[float, float]] = []  # the time and the joules of each
        last, stepped = self._read(), time.perf_counter()
        while not stop.wait(_POLL_S):
            joules, now = self._read(), time.perf_counter()
            if joules != last:
                if now >= earliest and joules > last:
                    steps.append((now, joules))
                else:  # it is too early, or the counter has gone back
                    steps.clear()
                last, stepped = joules, now
                if steps and (seconds := now - steps[0][0]) >= _ENOUGH * span_s:
                    return steps[0][0], (joules - steps[0][1]) / seconds
            elif now > stepped + _STUCK_S:
                raise InputError("the device's energy counter does not move, as on some virtual GPUs. Tune for time.")
        return earliest, 0.0
