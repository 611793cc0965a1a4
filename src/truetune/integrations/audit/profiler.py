"""Durations as the device itself records them, which no event, gate or busy host can change."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from truetune.core.errors import InputError


def device_activity(device: Any, work: Callable[[], object]) -> list[tuple[str, float]]:
    """Run `work`, and return the name and the seconds of each kernel, copy and fill that the device ran, in order."""
    if torch.autograd.profiler._is_profiler_enabled:
        raise InputError("an audit uses torch's profiler, so it cannot run inside another profile.")
    module, kind = torch.get_device_module(device), device.type.upper()
    module.synchronize(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
            work()
            module.synchronize(device)
    events = [each for each in profile.profiler.kineto_results.events() if each.device_type().name == kind]
    return [(each.name(), each.duration_ns() / 1e9) for each in sorted(events, key=lambda each: each.start_ns())]
