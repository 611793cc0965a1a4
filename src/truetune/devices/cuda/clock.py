"""Timing ops that are too short for events.

A pair of events adds about 3 µs to a kernel, give or take half a microsecond, and on some GPUs it steps by 2 µs. So
short ops are timed by the device's own records of their kernels or, failing those, by the mean of several readings.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from statistics import fmean, median
from typing import Any
from weakref import WeakSet

from truetune.core.op import Op, Step
from truetune.core.timer import AVERAGED_EVENTS, CUPTI, EVENTS, HOST_CLOCK, Clock, Launch, S
from truetune.devices.cuda import activity
from truetune.devices.cuda.context import Gpu
from truetune.devices.cuda.rates import arithmetic_rate, seconds_on

MARK = "truetune_mark"  # the kernel that runs on both sides of each sample, while there is a recording

# An op is short if the events' overhead, or their step, is more than this share of its time.
_MOST_OVERHEAD, _MOST_STEP = 1 / 12, 1 / 100
_RIVALS = 2  # beside a short op, ops up to this many times the limit are timed in the same way, so that they compare
_CUPTI_TICK = 32e-9  # the step of CUPTI's records, on Hopper and on Blackwell
_JITTER_S = 1.5e-6  # three times the spread of events' readings on Hopper
_AVERAGED, _AVERAGED_IF_COARSE = 4, 16  # readings in a mean: the second count if events' step is not under the jitter


class GpuClock(Clock):
    """A clock that reads events, and changes to a finer method for short ops.

    `step_s` and `overhead_s` are those of events. The timer's readings already leave that overhead out.
    """

    def __init__(self, gpu: Gpu, step_s: float, overhead_s: float, stream: Any = None) -> None:
        super().__init__(EVENTS, step_s)
        self._gpu, self._step_s, self.multiprocessors = gpu, step_s, gpu.sms
        self._stream = stream
        self._short_s = max(overhead_s / _MOST_OVERHEAD, step_s / _MOST_STEP)
        self._short: WeakSet[Any] = WeakSet()  # ops that are known to be short, and so need no first reading
        self.is_recording = False

    def finely(self, launches: Sequence[S], time: Callable[[Sequence[S]], list[float]]) -> list[float]:
        is_known = all(each in self._short and not _waits(each) for each in launches)
        samples = [0.0] * len(launches) if is_known else time(launches)
        seconds = {op: median(own) for op, own in _by_op(launches, samples).items() if not _waits(op)}
        if not any(each < self._short_s for each in seconds.values()):
            self.name, self.tick = (EVENTS if seconds else HOST_CLOCK), self._step_s
            return samples
        short = {op for op, each in seconds.items() if each < _RIVALS * self._short_s}
        self._short |= short
        finer = iter(self._time_short([each for each in launches if each in short], time))
        return [next(finer) if op in short else sample for op, sample in zip(launches, samples, strict=True)]

    def _time_short(self, launches: Sequence[S], time: Callable[[Sequence[S]], list[float]]) -> list[float]:
        """Return times from CUPTI's records or, if those are missing or doubtful, means of several readings."""
        readings: list[list[float]] = []
        recorded = self._recorded(lambda: readings.append(time(launches)))
        if recorded and (spans := self._spans(launches, recorded, readings[0])):
            self.name, self.tick = CUPTI, _CUPTI_TICK
            return spans
        count = _AVERAGED if self._step_s < _JITTER_S else _AVERAGED_IF_COARSE
        readings += [time(launches) for _ in range(count - len(readings))]
        self.name, self.tick = AVERAGED_EVENTS, max(self._step_s / count, min(self._step_s, _CUPTI_TICK))
        return [mean_reading(each, self._step_s) for each in zip(*readings, strict=True)]

    def _spans(self, launches: Sequence[Step], recorded: list[list[Launch]], readings: list[float]) -> list[float]:
        """Return each sample's time from its first start to its last end, or nothing if the records may mislead.

        The records must agree with the events' `readings`, which also cover what leaves no record, such as a wait for
        the host.
        """
        if len(recorded) != len(launches) or not all(recorded):  # there are more if a sample was taken again
            return []
        spans = [(max(each.end_ns for each in own) - own[0].start_ns) / 1e9 for own in recorded]
        excess = _by_op(launches, [reading - span for reading, span in zip(readings, spans, strict=True)])
        agrees = all(abs(median(own)) < self._step_s + _JITTER_S * (1 + 2 / len(own)) for own in excess.values())
        return spans if agrees else []

    def seconds_of(self, work: Callable[[], object], wait: Callable[[], object]) -> float:
        return seconds_on(self._stream, self._gpu, work)

    def arithmetic_rate(self, arithmetic: str) -> float | None:
        return arithmetic_rate(self._gpu, arithmetic)

    def launches_during(self, time: Callable[[], object]) -> list[list[Launch]] | None:
        return self._recorded(time, with_local_bytes=True)

    def _recorded(self, time: Callable[[], object], with_local_bytes: bool = False) -> list[list[Launch]] | None:
        """Return what the device ran for each sample that `time` takes. Without a recorder, `time` is not called."""
        if (recorder := activity.recorder()) is None:
            return None
        recorder.start()
        self.is_recording = True
        try:
            with recorder.local_bytes() if with_local_bytes else nullcontext(dict[int, int]()) as local_bytes:
                time()
            launches = [each._replace(local_bytes=local_bytes.get(each.correlation)) for each in recorder.take()]
        finally:
            self.is_recording = False
            recorder.stop()
        marks = [place for place, each in enumerate(launches) if each.name == MARK]
        if recorder.has_dropped_records() or len(marks) % 2:
            return None
        return [launches[start + 1 : end] for start, end in zip(marks[::2], marks[1::2], strict=True)]


def mean_reading(readings: Sequence[float], step_s: float) -> float:
    """Return the mean of the readings, without those that were delayed. Unlike a median, it can lie between two steps.

    >>> round(mean_reading([2e-6, 4e-6, 4e-6, 4e-6, 90e-6], step_s=2e-6) * 1e6, 2)
    3.5
    """
    most = median(readings) + step_s + _JITTER_S
    return fmean(each for each in readings if each <= most)


def _by_op(launches: Sequence[Step], values: Sequence[float]) -> dict[Step, list[float]]:
    found = defaultdict(list)
    for op, value in zip(launches, values, strict=True):
        found[op].append(value)
    return found


def _waits(launch: Step) -> bool:
    return isinstance(launch, Op) and launch.waits
