"""Timing calls that run on the host and may launch anything: Python functions, and launchers in C++."""

import functools
import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from statistics import median
from time import perf_counter  # bound now, so that a function that replaces `time.perf_counter` changes nothing here
from typing import TYPE_CHECKING, Any

from truetune.core.backend import Device
from truetune.core.memory import Memory, Region
from truetune.core.notices import Notice
from truetune.core.op import Op, Step, make_ready
from truetune.core.timer import Clock
from truetune.devices.host.memory import HostMemory
from truetune.devices.threads import finish_threads
from truetune.workers.alarm import alarm

if TYPE_CHECKING:
    from truetune.devices.cuda.streams import AllStreamsTimer

_FAULT_S = 4.0  # the driver takes a while to report a fault
# A gate waits for the host to queue a call's work for this long, plus this many times the call's untimed duration.
_PATIENCE_S, _PATIENCE_FACTOR = 0.02, 4


class HostCall(Op):
    """What a `CallTimer` times."""

    seconds = 0.0  # of its latest untimed call
    is_all_jax = False  # whether all the arrays that it last returned are JAX's

    def checked(self) -> AbstractContextManager[None]:
        """Surrounds a call whose outputs are judged, and whose time is no sample."""
        return nullcontext()

    def note_waiting(self) -> Notice:
        """Note that this call waits for the GPU, and so is timed by the clock. Return the notice for the result."""
        raise NotImplementedError


class CallTimer:
    """Times `HostCall`s by the clock."""

    gpu: int | None = None

    def __init__(self, hot: bool) -> None:
        self._hot = hot
        self.notices: list[Notice] = []
        self.clock = Clock(tick=median(self._by_clock(lambda: None) for _ in range(101)))

    def finish(self) -> None:
        """Wait for all work that the device has been given."""

    def once(self, launch: Any, limit_s: float) -> float:
        with launch.checked():
            return self._once(launch, limit_s)

    def _once(self, launch: Any, limit_s: float) -> float:
        self.finish()
        with alarm(self._alarm_s(limit_s)):
            seconds = launch.seconds = self._by_clock(launch)
        return seconds

    def time(self, launches: Sequence[Any], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        def ready(launch: Step) -> None:
            if self._hot:
                make_ready(launch, restore)
                self._once(launch, limit_s)
            make_ready(launch, restore)
            self.finish()

        return [self._sample(each, functools.partial(ready, each), limit_s, data) for each in launches]

    def _alarm_s(self, limit_s: float) -> float:
        """Return after how long the worker is killed, for a call with this limit."""
        return limit_s

    def _by_clock(self, launch: Step) -> float:
        """Return the time of one call, with all the work that it leaves to the device or to other threads."""
        gc.disable()
        try:
            start = perf_counter()
            launch()
            self.finish()
            seconds = perf_counter() - start
            if late_s := finish_threads():
                start = perf_counter()
                self.finish()  # what those threads launched
                late_s += perf_counter() - start
            return seconds + late_s
        finally:
            gc.enable()

    def _sample(self, launch: HostCall, ready: Step, limit_s: float, data: Sequence[Region]) -> float:
        """Return one sample of a call's time. `ready` must run before each try."""
        ready()
        with alarm(limit_s):
            return self._by_clock(launch)


class GpuCallTimer(CallTimer):
    """Times `HostCall`s by the GPU's events.

    A call that waits for the GPU is timed by the host's clock instead. If the baseline is such a call, all calls are.
    """

    def __init__(self, timer: "AllStreamsTimer", gpu: int, hot: bool) -> None:
        self._timer, self.gpu, self._hot = timer, gpu, hot
        self.clock, self.notices = timer.clock, timer.notices

    def finish(self) -> None:
        self._timer.finish()

    def time(self, launches: Sequence[Any], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        round = functools.partial(super().time, launches, restore, limit_s, data)
        # If a call is found to wait during the round, its earlier samples came from the other clock, so repeat it.
        waiting = [each.waits for each in launches]
        samples = self._timer.supervised(round)
        return samples if waiting == [each.waits for each in launches] else round()

    def _alarm_s(self, limit_s: float) -> float:
        return limit_s + _FAULT_S

    def _sample(self, launch: HostCall, ready: Step, limit_s: float, data: Sequence[Region]) -> float:
        def whole() -> bool:
            launch()
            finish_threads()
            # JAX follows its kernels with callbacks to the host, which would count if every stream were waited for.
            return not launch.is_all_jax

        patience_s = _PATIENCE_S + _PATIENCE_FACTOR * launch.seconds
        if not launch.waits:
            for gate_s in (patience_s, 4 * patience_s):  # on the first try, the call may have had to allocate
                ready()
                with alarm(self._alarm_s(limit_s) + gate_s):
                    seconds = self._timer.sample(whole, data, gate_s)
                if seconds is not None:
                    return seconds
        self.notices.append(launch.note_waiting())
        ready()
        self._timer.clear_caches(data)
        self.finish()
        with alarm(self._alarm_s(limit_s)), self._timer.marked():
            seconds = self._by_clock(launch)
        self.finish()
        return seconds


@functools.cache
def instruments(device: Device, hot: bool) -> tuple[Memory, CallTimer]:
    """Return this process's memory and timer for the CPU or an NVIDIA GPU."""
    if not device.arch:
        return HostMemory(), CallTimer(hot)
    from truetune.devices.cuda.context import gpu_for
    from truetune.devices.cuda.driver import as_candidate_failure, cu
    from truetune.devices.cuda.memory import CudaMemory
    from truetune.devices.cuda.streams import AllStreamsTimer
    from truetune.devices.cuda.timer import flush_bytes

    gpu = gpu_for(device)
    with as_candidate_failure():
        memory = CudaMemory(gpu, cu.CUstream(0))
        timer = AllStreamsTimer(gpu, None if hot else memory.allocate(flush_bytes(gpu)))
    return memory, GpuCallTimer(timer, gpu.index, hot)
