"""Short ops on a scripted GPU, whose events step by 2 µs."""

import math
from contextlib import nullcontext
from random import Random
from types import SimpleNamespace

import pytest

pytest.importorskip("cuda.bindings")

from truetune.core.op import Op
from truetune.core.timer import Launch
from truetune.devices.cuda import activity
from truetune.devices.cuda.clock import MARK, GpuClock

STEP_S = 2e-6


class Work(Op):
    """A kernel, and then a time in which the device records nothing."""

    def __init__(self, micros, unrecorded=0.0):
        self.seconds, self.unrecorded_s = micros * 1e-6, unrecorded * 1e-6


class Gpu:
    def __init__(self, monkeypatch, has_cupti=True, drops=False):
        self.clock, self.records, self.now_ns = GpuClock(SimpleNamespace(sms=1), STEP_S, 3e-6), [], 1
        self.random, self.launches, self.again = Random(0), 0, None
        recorder = SimpleNamespace(
            start=self.records.clear,
            stop=lambda: None,
            take=lambda: self.records,
            has_dropped_records=lambda: drops,
            local_bytes=lambda: nullcontext({}),
        )
        monkeypatch.setattr(activity, "recorder", lambda: recorder if has_cupti else None)

    def ran(self, name, seconds):
        start, self.now_ns = self.now_ns + 1000, self.now_ns + 1000 + round(seconds * 1e9)
        self.records.append(Launch(name, start, self.now_ns))

    def time(self, ops):
        for op in ops:
            for _ in range(2 if op is self.again else 1):
                self.launches += 1
                self.ran(MARK, 6e-7), self.ran("kernel", op.seconds), self.ran(MARK, 6e-7)
        return [math.floor((op.seconds + op.unrecorded_s) / STEP_S + self.random.random()) * STEP_S for op in ops]

    def micros(self, ops, repeats=1):
        times = self.clock.finely(ops * repeats, self.time)
        return [1e6 * sum(times[place :: len(ops)]) / repeats for place in range(len(ops))]


def test_short_ops_are_timed_by_their_records_and_long_ones_only_once(monkeypatch):
    gpu, ops = Gpu(monkeypatch), [Work(2.9), Work(3.05), Work(4000)]

    assert gpu.micros(ops) == pytest.approx([2.9, 3.05, 4000], rel=1e-3)
    assert (gpu.clock.name, gpu.clock.tick, gpu.launches) == ("cupti", 32e-9, 5)
    assert gpu.micros(ops[:2]) == pytest.approx([2.9, 3.05]) and gpu.launches == 7

    gpu.micros(ops[2:])
    assert (gpu.clock.name, gpu.clock.tick) == ("events", STEP_S)


@pytest.mark.parametrize("trouble", [{"has_cupti": False}, {"drops": True}])
def test_without_whole_records_timing_is_still_finer_than_one_event(monkeypatch, trouble):
    gpu = Gpu(monkeypatch, **trouble)

    assert gpu.micros([Work(12.8), Work(13.4)], repeats=24) == pytest.approx([12.8, 13.4], abs=0.15)
    assert gpu.clock.name == "averaged events" and gpu.clock.tick < STEP_S / 10


def test_time_that_leaves_no_record_still_counts(monkeypatch):
    honest, hiding = Gpu(monkeypatch).micros([Work(10), Work(2, unrecorded=20)], repeats=8)

    assert hiding == pytest.approx(22, abs=0.5) and honest == pytest.approx(10, abs=0.5)


def test_a_sample_that_was_taken_again_gives_no_op_the_time_of_another(monkeypatch):
    gpu, ops = Gpu(monkeypatch), [Work(3), Work(4)]
    gpu.again = ops[1]

    assert gpu.micros(ops, repeats=16) == pytest.approx([3, 4], abs=0.2)
