"""Timing a call that may launch on any stream of the context."""

from collections.abc import Callable, Sequence

from truetune.core.memory import Region
from truetune.core.notices import Kind, Notice
from truetune.devices.cuda.context import Gpu
from truetune.devices.cuda.driver import cu, ok
from truetune.devices.cuda.timer import EMPTY_SAMPLES, GatedTimer
from truetune.devices.cuda.versions import driver_version

_WAITS_FOR_CONTEXTS = 12, 5  # the first CUDA with cuCtxWaitEvent


def _can_wait_for_contexts() -> bool:
    return (driver_version() or _WAITS_FOR_CONTEXTS) >= _WAITS_FOR_CONTEXTS


class AllStreamsTimer(GatedTimer):
    """Every stream waits for the start event, and the end event waits for every stream."""

    def __init__(self, gpu: Gpu, flush: Region | None) -> None:
        self._everything = ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        super().__init__(gpu, cu.CUstream(0), flush)

    def _readings_of_nothing(self) -> list[float]:
        def nothing() -> bool:
            self._mark()
            return True

        if not _can_wait_for_contexts():
            return []
        readings = (self._reading(nothing, (), 1.0) for _ in range(EMPTY_SAMPLES))
        return [each for each in readings if each is not None]

    def finish(self) -> None:
        ok(cu.cuCtxSynchronize())

    def sample(self, launch: Callable[[], bool], data: Sequence[Region], patience_s: float) -> float | None:
        """Return the device's time for one call, or None if the call does not return until the device has run.

        `launch` returns whether its work may be on streams that the default stream does not yet wait for.
        """
        if not _can_wait_for_contexts():
            self.notices.append(Notice(Kind.OLD_DRIVER))
            return None
        reading = self._reading(launch, data, patience_s)
        return None if reading is None else self._net(reading)

    def _reading(self, launch: Callable[[], bool], data: Sequence[Region], patience_s: float) -> float | None:
        context, (start, end) = self._gpu.context, self._gpu.events(2)

        def on_all_streams() -> None:
            ok(cu.cuCtxWaitEvent(context, start))
            if launch():
                ok(cu.cuCtxRecordEvent(context, self._everything))
                ok(cu.cuStreamWaitEvent(self._stream, self._everything, 0))

        self.finish()
        self._forget_gates()
        cu.cuCtxResetPersistingL2Cache()  # lines that an access policy has pinned; not every device has any
        with self._shut_gate(patience_s):
            self.clear_caches(data)
            with self.marked():
                self._between(start, on_all_streams, end)
        self.finish()
        return None if self._gate_gave_up() else self._seconds(start, end)
