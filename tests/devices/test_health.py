"""Warnings of a throttled GPU, with a stand-in for NVML."""

import math
from types import SimpleNamespace

import pytest

from truetune.core.notices import Kind

health = pytest.importorskip("truetune.devices.cuda.health")
HEAT, POWER_CAP = 0x20, 0x4


@pytest.mark.parametrize(
    ("reasons", "clock", "rounds", "said"),
    [
        ([0], 2000, 1, []),
        ([HEAT, 0], 2000, 2, []),
        ([HEAT, HEAT], 2000, 2, [Kind.THROTTLED]),
        ([POWER_CAP], 1800, 1, []),
        ([POWER_CAP, POWER_CAP], 1000, 2, [Kind.THROTTLED]),
        (None, 2000, 1, [Kind.NO_NVML]),
    ],
)
def test_a_throttled_round_is_repeated_and_then_warned_of(monkeypatch, reasons, clock, rounds, said):
    nvml = reasons and SimpleNamespace(
        NVMLError=OSError,
        NVML_CLOCK_SM=1,
        nvmlDeviceGetCurrentClocksEventReasons=lambda handle: reasons.pop(0),
        nvmlDeviceGetMaxClockInfo=lambda *_: 2000,
        nvmlDeviceGetClockInfo=lambda *_: clock,
    )
    monkeypatch.setattr(health, "whole_gpu_monitor", lambda uuid: (nvml, None))
    gpu, taken, warnings = SimpleNamespace(device=SimpleNamespace(uuid=""), watched=math.inf), [], []

    samples = health.Health(gpu, None).supervise(lambda: taken.append(1) or [len(taken)], warnings)

    assert (samples, [each.kind for each in warnings]) == ([rounds], said)
