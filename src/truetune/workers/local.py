"""This machine, as a source of workers."""

import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from truetune.core.backend import Backend, Device
from truetune.core.worker import Choice, Worker, select
from truetune.workers.early import started_early
from truetune.workers.inline import InlineWorker, ThreadWorker
from truetune.workers.process import ProcessWorker

_CORES_TO_START_EARLY = 8  # with fewer, the workers' imports would hold up the caller's
_MOST_EARLY_BUILDERS = 16  # the device's memory may not allow more
_BUILDER_NICENESS = 5  # the measuring worker and the tuner must not wait for a core behind compilers
_BUILDER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # or importing NumPy starts a thread for each core
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # where builders open the GPU, that takes a third of the time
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


def workers_importing(modules: Sequence[str], builders: int | None) -> AbstractContextManager[None]:
    """Start a tuning's workers before its job is known, if it will need these modules in them."""
    if not modules or usable_cores() < _CORES_TO_START_EARLY:
        return nullcontext()
    count = min(builders or usable_cores(), _MOST_EARLY_BUILDERS)
    return started_early(modules, [({}, 0), ({}, 0), *[(_BUILDER_ENVIRONMENT, _BUILDER_NICENESS)] * count])


class LocalCluster:
    """With `spares`, a second measuring worker waits ready in case the first dies. Without, a run starts sooner."""

    warnings = ()

    def __init__(self, spares: bool = True) -> None:
        self._spares = spares

    def devices(self, backend: Backend, wanted: Choice) -> list[Device]:
        return select(backend.devices(), wanted)

    def builders(self, backend: Backend, state: Any, device: Device, count: int | None) -> Worker:
        size = count or usable_cores()
        if not backend.traits.hosting.in_process:
            return ProcessWorker(state, size, environment=_BUILDER_ENVIRONMENT, niceness=_BUILDER_NICENESS)
        return (
            InlineWorker(state, size)
            if backend.traits.building.instant
            else ThreadWorker(state, size, waiting=3 * size)
        )

    def measurer(self, backend: Backend, state: Any, device: Device) -> Worker:
        if backend.traits.hosting.in_process:
            return InlineWorker(state)
        return ProcessWorker(state, spare=self._spares and backend.traits.hosting.spare and not device.exclusive)
