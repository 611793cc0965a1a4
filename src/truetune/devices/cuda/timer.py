"""Timing launches with events.

Launches are queued behind a gate: a kernel that holds the stream until the host has queued them all. They then run
back to back, so the time that the host takes to launch them is not counted.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from truetune.core.memory import Region
from truetune.core.notices import Kind, Notice
from truetune.core.op import Step, make_ready
from truetune.core.trial import OVERDUE, CandidateError
from truetune.devices.cuda.clock import MARK, GpuClock, mean_reading
from truetune.devices.cuda.context import Gpu
from truetune.devices.cuda.driver import cu, ok
from truetune.devices.cuda.health import Health
from truetune.devices.cuda.launch import KernelLaunch, word
from truetune.stats.samples import timer_step
from truetune.workers.alarm import alarm, is_killable

EMPTY_SAMPLES = 32  # this many samples of an empty kernel give the events' overhead to within 0.1 µs

_EMPTY_KERNEL_S = 6.4e-7  # the time of an empty kernel, as CUPTI measured it on Hopper
_DEPTH = 32  # launches behind one gate; many more would fill the driver's queue and block the host
_PATIENCE_S = 0.5  # how long a gate waits for the host, so that a launch that blocks cannot hang the GPU
_GRACE_S = 0.1  # a launch this near its end is cheaper to wait for than to kill
_FAULT_S = 4.0  # the driver takes a while to report a fault
_SPANS, _THREADS = 16, 512  # of one launch of the kernel `demote`
_OPEN, _GAVE_UP, _COPIED = 0, 1, 3  # places in `Gpu.flags`


class GatedTimer:
    """Times launches on one stream. Each must have run once already: loading code behind a shut gate would block.

    With `flush` memory, each launch starts with a cold L2 cache; without, it follows a launch of itself.
    """

    def __init__(self, gpu: Gpu, stream: Any, flush: Region | None) -> None:
        self._gpu, self._stream, self._flush = gpu, stream, flush
        self._depth, self._health = _DEPTH, Health(gpu, stream)
        self.notices: list[Notice] = []
        self._mark = KernelLaunch(gpu.kernels[MARK], [], stream)
        self.clock = GpuClock(gpu, 0.0, 0.0)  # until the step and the overhead have been measured
        kind = type(self), flush is None
        if kind not in gpu.events_seen:
            gpu.events_seen[kind] = self._step_and_overhead()
        step_s, self._overhead_s = gpu.events_seen[kind]
        self.clock = GpuClock(gpu, step_s, self._overhead_s, stream)

    def _step_and_overhead(self) -> tuple[float, float]:
        """Return the step of events, and what they add to a kernel's time."""
        spins = [KernelLaunch(self._gpu.kernels["spin"], [word(41 * index)], self._stream) for index in range(64)]
        spins[0]()
        self._mark()
        step_s = timer_step(self._gated([(lambda: None, spin) for spin in spins], 1.0) or [])
        readings = self._readings_of_nothing()
        if not readings:
            return step_s, 0.0
        return step_s, max(mean_reading(readings, step_s) - _EMPTY_KERNEL_S, 0.0)

    def _readings_of_nothing(self) -> list[float]:
        """Return what events read for an empty kernel."""
        return self._gated([(lambda: self._clear([]), self._mark)] * EMPTY_SAMPLES, 1.0) or []

    def _net(self, reading_s: float) -> float:
        """Leave out the events' overhead, so that times agree with the device's own records."""
        return max(reading_s - self._overhead_s, _EMPTY_KERNEL_S)

    @contextmanager
    def marked(self) -> Iterator[None]:
        """Surrounds a sample, so that it can be found in a recording."""
        if self.clock.is_recording:
            self._mark()
        yield
        if self.clock.is_recording:
            self._mark()

    def once(self, launch: Step, limit_s: float) -> float:
        """Run one launch to its end, and return a time that leaves out all that the host spent starting it."""
        start, end = self._gpu.events(2)
        began = time.perf_counter()
        self._between(start, launch, end)
        on_host = time.perf_counter() - began
        with alarm(limit_s + _GRACE_S + _FAULT_S):
            if is_killable() and not _finishes_within(end, limit_s + _GRACE_S) and self._context_is_alive():
                raise CandidateError(OVERDUE, fatal=True)
            ok(cu.cuEventSynchronize(end))
        return max(self._seconds(start, end) - on_host, 0.0)

    def _context_is_alive(self) -> bool:
        """Return whether a copy on another stream still works. If not, the kernel has faulted rather than run long."""
        gpu = self._gpu
        ok(cu.cuMemcpyDtoHAsync(gpu.flags_address + 8 * _COPIED, gpu.scratch_address, 8, gpu.side_stream))
        ok(cu.cuEventRecord(gpu.side_event, gpu.side_stream))
        return _finishes_within(gpu.side_event, _FAULT_S / 2)

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        demotions = self._demotions(data)

        def lead_in(launch: Step) -> Step:
            def prepare() -> None:
                make_ready(launch, restore)
                self._clear(demotions)
                if not self._flush:
                    launch()
                    make_ready(launch, restore)

            return prepare

        steps = [(lead_in(launch), launch) for launch in launches]
        return self.supervised(lambda: self._round(steps, limit_s))

    def supervised(self, round: Callable[[], list[float]]) -> list[float]:
        return self._health.supervise(round, self.notices)

    def clear_caches(self, data: Sequence[Region]) -> None:
        self._clear(self._demotions(data))

    def _clear(self, demotions: Sequence[Step]) -> None:
        for demote in demotions:
            demote()
        if self._flush:
            ok(cu.cuMemsetD32Async(self._flush.address, 0, self._flush.size // 4, self._stream))

    def _demotions(self, data: Sequence[Region]) -> list[Step]:
        """Return launches that give the data's lines in L2 the normal priority, so that a flush evicts them."""
        return [self._demotion(data[first : first + _SPANS]) for first in range(0, len(data), _SPANS)]

    def _demotion(self, regions: Sequence[Region]) -> Step:
        spans = b"".join(word(each.address) + word(each.size) for each in regions).ljust(16 * _SPANS, b"\0")
        blocks = min(max(each.size for each in regions) // (128 * _THREADS) + 1, 4 * self._gpu.sms)
        grid, block = (blocks, len(regions), 1), (_THREADS, 1, 1)
        return KernelLaunch(self._gpu.kernels["demote"], [spans], self._stream, grid, block)

    def _round(self, steps: Sequence[tuple[Step, Step]], limit_s: float) -> list[float]:
        """Return the samples. Each time a gate gives up, try again with smaller batches, and at last with no gate."""
        while (samples := self._gated(steps, limit_s)) is None:
            self._depth //= 4
            if not self._depth:
                self.notices.append(Notice(Kind.UNGATED))
        return list(map(self._net, samples))

    def _between(self, start: Any, launch: Step, end: Any) -> None:
        ok(cu.cuEventRecord(start, self._stream))
        launch()
        ok(cu.cuEventRecord(end, self._stream))

    def _gated(self, steps: Sequence[tuple[Step, Step]], limit_s: float) -> list[float] | None:
        """Queue batch after batch, each behind a gate of its own. Return None if a gate gave up on the host."""
        gpu, size = self._gpu, self._depth or len(steps)
        events = gpu.events(2 * len(steps))
        pairs = list(zip(events[::2], events[1::2], strict=True))
        self._forget_gates()
        for first in range(0, len(steps), size):
            gate = self._shut_gate(_PATIENCE_S) if self._depth else nullcontext()
            with alarm(2 * size * limit_s), gate:  # the driver blocks here if a launch before these never ends
                for (prepare, launch), (start, end) in zip(steps[first : first + size], pairs[first:], strict=False):
                    prepare()
                    with self.marked():
                        self._between(start, launch, end)
        for _, end in pairs:
            with alarm(2 * limit_s):
                ok(cu.cuEventSynchronize(end))
        if self.clock.is_recording:
            ok(cu.cuStreamSynchronize(self._stream))  # for the last mark
        return None if self._gate_gave_up() else [self._seconds(start, end) for start, end in pairs]

    @contextmanager
    def _shut_gate(self, patience_s: float) -> Iterator[None]:
        """Hold back all that the block queues until it ends, or for `patience_s` at most."""
        gpu, ticket = self._gpu, self._gpu.flags[_OPEN] + 1
        words = [word(gpu.flags_address), word(ticket), word(int(patience_s * 1e9))]
        try:
            KernelLaunch(gpu.kernels["gate"], words, self._stream)()
            yield
        finally:
            gpu.flags[_OPEN] = ticket

    def _forget_gates(self) -> None:
        self._gpu.flags[_GAVE_UP] = 0

    def _gate_gave_up(self) -> bool:
        """Return whether any gate has given up since `_forget_gates`. All gates must have ended."""
        return bool(self._gpu.flags[_GAVE_UP])

    @staticmethod
    def _seconds(start: Any, end: Any) -> float:
        return round(float(ok(cu.cuEventElapsedTime(start, end))) * 1e-3, 12)


def flush_bytes(gpu: Gpu) -> int:
    return 2 * gpu.l2_bytes


def _finishes_within(event: Any, within_s: float) -> bool:
    """Return whether an event happens in time. The wait sleeps, so that it does not take a core from the compilers."""
    start = time.perf_counter()
    while (state := cu.cuEventQuery(event))[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
        waited = time.perf_counter() - start
        if waited > within_s:
            return False
        if waited > 1e-4:
            time.sleep(min(waited / 16, 0.01))
    ok(state)
    return True
