"""Timing a call that may launch on any stream of the context."""

from collections.abc import Callable, Sequence

from truetune.core.memory import Region
from truetune.core.notices import Kind, Notice
from truetune.devices.cuda.context import Gpu
from truetune.devices.cuda.driver import cu, ok
from truetune.devices.cuda.timer import GatedTimer
from truetune.devices.cuda.versions import driver_version

_WAITS_FOR_CONTEXTS = 12, 5  # the first CUDA with cuCtxWaitEvent


class AllStreamsTimer(GatedTimer):
    """Every stream waits for the start event, and the end event waits for every stream."""

    def __init__(self, gpu: Gpu, flush: Region | None) -> None:
        super().__init__(gpu, cu.CUstream(0), flush)
        self._everything = ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def finish(self) -> None:
        ok(cu.cuCtxSynchronize())

    def sample(self, launch: Callable[[], bool], data: Sequence[Region], patience_s: float) -> float | None:
        """Return the device's time for one call, or None if the call does not return until the device has run.

        The call returns whether its work may be on streams that the default one does not yet wait for.
        """
        if (driver_version() or _WAITS_FOR_CONTEXTS) < _WAITS_FOR_CONTEXTS:
            self.notices.append(Notice(Kind.OLD_DRIVER))
            return None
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
            self._between(start, on_all_streams, end)
        self.finish()
        return None if self._gate_gave_up() else self._seconds(start, end)
