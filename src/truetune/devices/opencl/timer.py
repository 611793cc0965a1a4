"""Timing launches by the device's own record of when each began and ended, which leaves out the host's delays."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from truetune.core.memory import Memory, Region
from truetune.core.notices import Notice
from truetune.core.op import Step, make_ready
from truetune.core.timer import EVENTS, Clock
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.opencl.context import Context
from truetune.devices.opencl.driver import cl, name_of
from truetune.stats.samples import timer_step
from truetune.workers.alarm import alarm

Flush = Callable[[Sequence[Region]], object]  # evicts these arrays from every cache

_GRACE_S = 0.25  # a driver may load code at the first launch, and killing the worker costs as much
_COMPILING_S = 100.0  # the limit on what the driver does before a launch starts to run
_LEAST_FLUSH = 256 << 20  # for a GPU, since the cache size that NVIDIA's driver reports is not the last level's


def flush_by_filling(context: Context, memory: Memory) -> Flush:
    """Return a flush that writes more than any cache holds."""
    handle = context.handle
    wanted = max(2 * handle.global_mem_cache_size, 0 if context.is_cpu else _LEAST_FLUSH)
    room = memory.allocate(min(wanted, handle.max_mem_alloc_size, handle.global_mem_size // 8) // 4 * 4)
    return lambda data: memory.fill(room, 0)


class OpenCLTimer:
    """Counts only the kernels given to `enqueue`. Without `flush`, each timed launch follows a launch of itself."""

    def __init__(self, context: Context, flush: Flush | None) -> None:
        self._context, self._queue, self._flush = context, context.queue, flush
        self._latest: Any = None  # the event of the last launch
        self.notices: list[Notice] = []
        buffer = cl.Buffer(context.context, cl.mem_flags.READ_WRITE, 4 << 20)
        fills = [cl.enqueue_fill_buffer(self._queue, buffer, bytes(4), 0, count << 17) for count in range(1, 33)]
        cl.wait_for_events(fills)
        # The resolution that a driver states can be 30 times too coarse.
        self.clock = Clock(EVENTS, timer_step(map(_seconds, fills)))

    def enqueue(self, kernel: Any, grid: Sequence[int], block: Sequence[int]) -> None:
        items = [groups * size for groups, size in zip(grid, block, strict=True)]
        try:
            self._latest = cl.enqueue_nd_range_kernel(self._queue, kernel, items, block)
        except cl.Error as error:
            self._queue.finish()  # this raises if an earlier fault is the cause
            if error.code == cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE:
                raise
            detail = f"the driver refused its launch ({name_of(error)})."
            if error.code == cl.status_code.OUT_OF_RESOURCES:
                detail += " Its work-group may need too many registers."
            raise CandidateError(Failure(Status.LAUNCH_FAILED, detail)) from None

    def once(self, launch: Step, limit_s: float) -> float:
        with alarm(_COMPILING_S):
            self._queue.finish()
            launch()
            self._queue.flush()
            # A CPU's driver may compile for the work-group's shape first. That is no part of the launch.
            while self._context.is_cpu and self._latest.command_execution_status > cl.command_execution_status.RUNNING:
                time.sleep(2e-4)
        return self._waited_for(self._latest, limit_s)

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        events = []
        for launch in launches:
            with alarm(4 * (limit_s + _GRACE_S)):  # a full queue blocks here, behind a launch that never ends
                make_ready(launch, restore)
                if self._flush:
                    self._flush(data)
                else:
                    self._start(launch)
                    make_ready(launch, restore)
                events.append(self._start(launch))
        return [self._waited_for(event, 2 * limit_s) for event in events]

    def _start(self, launch: Step) -> Any:
        launch()
        if self._context.is_cpu:  # the host is about to write to the arrays itself
            self._latest.wait()
        return self._latest

    def _waited_for(self, event: Any, limit_s: float) -> float:
        with alarm(limit_s + _GRACE_S):
            event.wait()
        return _seconds(event)


def _seconds(event: Any) -> float:
    return float(event.profile.end - event.profile.start) / 1e9
