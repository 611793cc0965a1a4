"""Deadline twins: kernels rebuilt to stop themselves, so that a slow candidate does not cost a killed worker."""

from dataclasses import replace
from weakref import WeakSet

from truetune.core.backend import Backend, Runnable, StopsItself
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.builds import Builds
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.remote import Builder

_KILL_S = 0.4  # about what it costs to kill a worker and fill its successor's buffers
_TWIN_SHARE = 0.6  # about what building a twin costs, as a share of the kernel's own build


class Twins:
    """Builds twins, once the time lost to slow launches makes them worth their cost."""

    def __init__(self, backend: Backend, log: TrialLog, builds: Builds) -> None:
        self._can_twin, self._log, self._builds = isinstance(backend, StopsItself), log, builds
        self._avoidable_s = 0.0  # the time that twins would have saved so far, or did save
        self._twinned: WeakSet[Candidate] = WeakSet()

    def count_overrun(self, wasted_s: float, launched: Runnable) -> None:
        self._avoidable_s += _KILL_S if launched.twin else max(0.0, wasted_s)

    def are_due(self, candidate: Candidate) -> bool:
        """Return whether a candidate needs twins: slow launches have cost more than twins for all would have."""
        if not self._can_twin or candidate in self._twinned:
            return False
        builds = self._builds
        launched = min(len(self._log.measured) / max(builds.count, 1), 1.0)
        return self._avoidable_s > max(_KILL_S / 8, launched * _TWIN_SHARE * builds.seconds / builds.size)

    async def add_all(self, candidate: Candidate) -> None:
        for workload in candidate.builds:
            await self.add(candidate, workload)
        self._twinned.add(candidate)

    async def add(self, candidate: Candidate, workload: str) -> None:
        """Give a candidate its twin on one workload. If none can be built, a slow launch costs a killed worker."""
        runnable = candidate.builds[workload]
        if self._can_twin and candidate not in self._twinned and isinstance(runnable, Runnable):
            candidate.builds[workload] = replace(runnable, twin=await self._builds.request(Builder.twin, runnable))
