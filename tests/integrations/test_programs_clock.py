"""Telling a program's launches apart in the device's records, with a recorder that gives scripted ones."""

import pytest

pytest.importorskip("torch")

from truetune.core.timer import Launch
from truetune.integrations.programs import clock as clocks

GRID = 4, 1, 1


class Recorder:
    def __init__(self):
        self.records, self.now = [], 0

    def ran(self, name, micros, warps=4):
        self.now += 1
        self.records.insert(0, Launch(name, 0, 1000 * micros, GRID, (32 * warps, 1, 1), correlation=self.now))

    def take(self):
        taken, self.records = self.records, []
        return taken

    def start(self):
        pass

    stop = start


def micros(clock, key):
    return round(clock.times[key].seconds * 1e6), [round(each * 1e6) for each in clock.times[key].recent]


def test_launches_that_look_alike_go_by_their_order_and_the_rest_by_name():
    clock = clocks._RecordedClock(recorder := Recorder())

    for key, time in ("short", 1), ("long", 30), ("long", 40), ("short", 2):
        clock.timed(clocks.Tag(key, "k", GRID, 128), lambda time=time: (recorder.ran("k", time), clock.collect()))
        recorder.ran("gemm", 100)
    clock.close()

    assert (micros(clock, "short"), micros(clock, "long")) == ((3, [1, 2]), (70, [30, 40]))
    assert clock.summary() == {"others": {"gemm": [4, pytest.approx(400e-6)]}}


def test_a_graphs_replays_are_measured_only_where_their_launches_differ(monkeypatch):
    clock = clocks._RecordedClock(recorder := Recorder())
    with monkeypatch.context() as patch:
        patch.setattr(clocks, "_is_capturing", lambda: True)
        for key, name, warps in ("own", "k", 4), ("picked", "k", 8), ("one", "twin", 4), ("other", "twin", 4):
            clock.timed(clocks.Tag(key, name, GRID, 32 * warps), lambda: None)

    for name, time, warps in [("k", 9, 4), ("k", 5, 8), ("twin", 7, 4), ("twin", 7, 4)] * 2:
        recorder.ran(name, time, warps)
    clock.close()

    assert (micros(clock, "own"), micros(clock, "picked")) == ((18, [9, 9]), (10, [5, 5]))
    assert micros(clock, "one")[1] == [] and micros(clock, "one")[0] + micros(clock, "other")[0] == 28
