"""This machine, as a source of workers."""

import math
import os
from pathlib import Path
from typing import Any

from truetune.core.backend import Backend, Device
from truetune.core.worker import Choice, Worker, select
from truetune.workers.inline import InlineWorker, ThreadWorker
from truetune.workers.process import ProcessWorker
from truetune.workers.server import WorkerOptions

_BUILDER_NICENESS = 5  # the measuring worker and the tuner must not wait for a core behind compilers
_BUILDER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # or importing SciPy starts a thread for each core
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # a builder that opens the GPU then does so in a third of the time
    "MALLOC_TRIM_THRESHOLD_": str(2**28),  # a compiler keeps its heap from one build to the next
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}


def usable_cores() -> int:
    """Return how many cores this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


def _imports(backend: Backend, state: Any) -> list[str]:
    """Return the server's imports: our modules that define the state and the backend, and the backend's list."""
    modules = (type(each).__module__ for each in (state, backend))
    return [*(name for name in modules if name.startswith("truetune.")), *backend.traits.hosting.imports]


class LocalCluster:
    """This machine's devices and cores.

    With `spares`, a second measuring worker is kept ready in case the first dies. Without them, a run starts sooner.
    """

    notices = ()

    def __init__(self, spares: bool = True) -> None:
        self._spares = spares

    def devices(self, backend: Backend, wanted: Choice) -> list[Device]:
        return select(backend.devices(), wanted)

    def builders(self, backend: Backend, state: Any, device: Device, count: int | None) -> Worker:
        size = count or usable_cores()
        if not backend.traits.hosting.in_process:
            launch = WorkerOptions(_imports(backend, state), _BUILDER_ENVIRONMENT, _BUILDER_NICENESS)
            return ProcessWorker(state, size, launch=launch)
        if backend.traits.building.instant:
            return InlineWorker(state, size)
        return ThreadWorker(state, size, waiting=3 * size)

    def measurer(self, backend: Backend, state: Any, device: Device) -> Worker:
        if backend.traits.hosting.in_process:
            return InlineWorker(state)
        spare = self._spares and backend.traits.hosting.spare and not device.exclusive
        return ProcessWorker(state, spare=spare, launch=WorkerOptions(_imports(backend, state)))
