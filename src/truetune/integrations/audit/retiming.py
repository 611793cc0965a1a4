"""Timing a pick's candidates in this process, by other means than any tuner's."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from truetune.core.errors import InputError
from truetune.devices.host.timer import ClockTimer
from truetune.devices.torch.instruments import instruments
from truetune.devices.torch.timer import FLUSH_BYTES
from truetune.integrations.audit.profiler import device_activity
from truetune.integrations.audit.record import Retiming
from truetune.integrations.audit.rounds import retime
from truetune.integrations.launches import Launches

_ATTEMPTS = 3  # the profiler now and then drops a record
_MARK = "FillFunctor<c10::complex<double>"  # the kernel that flushes the cache. No candidate is expected to run it


def examine(launches: Launches) -> Retiming:
    on_host = launches.device.type == "cpu"
    with instruments(launches.device, hot=True) as (_, timer):  # no tuner of ours measures meanwhile
        times = retime(launches.each, functools.partial(_by_clock if on_host else _by_profiler, launches))
        return Retiming(times, timer.clock.tick, launches.label)


def _by_clock(launches: Launches, order: Sequence[Any]) -> list[float]:
    return ClockTimer().time([launches.each[key] for key in order], launches.restore, math.inf)


def _by_profiler(launches: Launches, order: Sequence[Any]) -> list[float]:
    """Return how long each launch keeps the device busy, from a cold cache. A fill marks its start and its end."""
    flush = torch.empty(FLUSH_BYTES // 32, dtype=torch.complex128, device=launches.device)

    def work() -> None:
        for key in order:
            launches.restore()
            flush.fill_(1)
            launches.each[key]()
            flush[:4096].fill_(1)

    for _ in range(_ATTEMPTS):
        activity = device_activity(launches.device, work)
        marks = [index for index, (name, _) in enumerate(activity) if _MARK in name]
        if len(marks) == 2 * len(order):
            spans = itertools.islice(itertools.pairwise(marks), 0, None, 2)
            return [sum(seconds for _, seconds in activity[start + 1 : end]) for start, end in spans]
    raise InputError(f"torch's profiler saw {len(marks) // 2} of {len(order)} launches, so no pick can be audited.")
