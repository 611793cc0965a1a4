"""`--explain`: the launches of a pick and its baseline, and how far they are from the device's limits."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from truetune.core.backend import Artifact, Device
from truetune.core.explanation import MEMORY, KernelLaunches, Profile, Roofline
from truetune.core.notices import Kind, Notice
from truetune.core.record import Pick
from truetune.core.timer import Launch
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.keys.digest import digest
from truetune.resources.devices import limits_of, resident_blocks
from truetune.toolchain.cache import BuildCache
from truetune.workers.local import usable_cores

_BEYOND_CACHES = 1 << 29  # bytes to copy when the bandwidth of main memory is measured
_LEAST_COPIED_ON_CPU, _LEAST_COPIED_ON_GPU = 1 << 18, 1 << 25  # bytes. A smaller copy would measure only its overhead
# An op may seem to beat the device's limit by this factor, since reading alone is a little quicker than a copy.
# Beyond it, the op must do less work than was counted.
_MOST_SHARE = 1.15
_MOST_SPANS = 200  # launches of one kernel whose start and end are kept


class Explainer:
    def __init__(self, problem: Problem, engine: Engine, worker: DeviceWorker) -> None:
        self._problem, self._engine, self._worker = problem, engine, worker

    async def explained(self, pick: Pick, chosen: Mapping[str, Candidate]) -> Pick:
        """Add to a pick the explanation of the candidate that it has on each workload."""
        base = await self._engine.baseline_on(self._worker)
        kernels: dict[str, list[KernelLaunches]] = {"pick": [], "baseline": []}
        roofline, notices = {}, [*pick.notices]
        for label, candidate in chosen.items():
            ours = await self._profile(candidate, label, counts_bytes=True) or await self._profile(candidate, label)
            if ours is None:
                notices.append(Notice(Kind.NOT_EXPLAINED))
                continue
            theirs = ours
            if candidate.variant != base.variant:
                theirs = await self._profile(base, label) or ours
            if ours.multiprocessors and ours.launches is None:
                notices.append(Notice(Kind.NO_LAUNCHES))
            kernels["pick"] += kernels_of(ours.launches or (), label, self._worker.device)
            kernels["baseline"] += kernels_of(theirs.launches or (), label, self._worker.device)
            timed = pick.each.get(label, pick)
            roofline[label] = await self._roofline(
                label, ours, theirs, timed.times[label], timed.default_times.get(label)
            )
        return replace(pick, kernels=kernels, roofline=roofline, notices=list(dict.fromkeys(notices)))

    async def _profile(self, candidate: Candidate, label: str, counts_bytes: bool = False) -> Profile | None:
        limit_s = self._engine.hang_limit([candidate], label)
        return await self._worker.profile(candidate, label, limit_s, counts_bytes)

    async def _roofline(
        self, label: str, ours: Profile, theirs: Profile, time: float, base_time: float | None
    ) -> Roofline:
        job, (least_bytes, partly_read) = self._problem.job, ours.traffic
        size = _BEYOND_CACHES
        if least_bytes and (ours.is_warm or job.cache == "hot"):  # the limit is that of the cache which holds the data
            rounded_down = 1 << (least_bytes.bit_length() - 1)
            least = _LEAST_COPIED_ON_GPU if self._worker.device.arch else _LEAST_COPIED_ON_CPU
            size = min(size, max(rounded_down, least))
        bandwidth = await self._peak(label, MEMORY, size, (least_bytes or 0) / time) or math.inf
        counts = [each.operations for each in (ours, theirs) if each.operations]
        operations = job.operations_on(self._problem.cases.workload(label)) or min(counts, default=None)
        rate = await self._peak(label, ours.arithmetic, 0, operations / time) if operations else None
        least_s: dict[Literal["memory", "compute"], float] = {"memory": (least_bytes or 0) / bandwidth}
        if operations and rate and operations / rate <= _MOST_SHARE * time:
            least_s["compute"] = operations / rate
        else:
            rate = None
        bound = max(least_s, key=least_s.__getitem__)
        is_known = least_bytes is not None and 0 < least_s[bound] <= _MOST_SHARE * time
        return Roofline(
            bound=bound if is_known else None,
            share=min(least_s[bound] / time, 1.0) if is_known else None,
            baseline_share=min(least_s[bound] / base_time, 1.0) if is_known and base_time else None,
            time=time,
            baseline_time=base_time,
            bytes=least_bytes,
            partly_read=list(partly_read),
            bandwidth=bandwidth if bandwidth < math.inf else 0.0,
            operations=operations,
            arithmetic=ours.arithmetic,
            rate=rate,
            multiprocessors=ours.multiprocessors,
        )

    async def _peak(self, label: str, what: str, size: int, reached: float) -> float | None:
        """Return the device's bandwidth or its rate of arithmetic, which is cached.

        If the op has `reached` the cached figure, that may be from a busy moment, so it is measured again.
        """
        cache, key = BuildCache(), digest("peak", self._worker.device.model, usable_cores(), what, size)
        cached = cache.get(key)
        peak: float = cached.details["peak"] if cached else 0.0
        if peak <= reached:
            measured = await self._worker.peak(label, what, size)
            if measured and measured > peak:
                peak = measured
                cache.put(key, Artifact(key, details={"peak": peak}))
        return peak or None


def kernels_of(launches: Sequence[Launch], workload: str, device: Device) -> list[KernelLaunches]:
    """Sum up a call's launches, which are in the order of starting, by kernel and grid."""
    found: dict[object, KernelLaunches] = {}
    began = busy_until = launches[0].start_ns if launches else 0
    for each in launches:
        key = each.name, each.grid, each.block, each.registers, each.shared_bytes
        kernel = found[key] = found.get(key) or _empty_summary(each, workload, device)
        kernel["count"] += 1
        kernel["time"] += (each.end_ns - each.start_ns) / 1e9
        kernel["gaps"] += max(each.start_ns - busy_until, 0) / 1e9
        if kernel["count"] <= _MOST_SPANS:
            kernel["spans"].append([(each.start_ns - began) / 1e9, (each.end_ns - began) / 1e9])
        busy_until = max(busy_until, each.end_ns)
    return list(found.values())


def _empty_summary(launch: Launch, workload: str, device: Device) -> KernelLaunches:
    limits, threads, occupancy = limits_of(device), math.prod(launch.block), None
    if limits and launch.grid:
        blocks = resident_blocks(limits, threads, launch.registers, launch.shared_bytes)
        occupancy = blocks * math.ceil(threads / 32) * 32 / limits.threads_per_sm
    return KernelLaunches(
        name=plain_name(launch.name),
        workload=workload,
        count=0,
        time=0.0,
        gaps=0.0,
        grid=list(launch.grid),
        block=list(launch.block),
        registers=launch.registers,
        spills=launch.local_bytes,
        shared_memory=launch.shared_bytes,
        occupancy=occupancy,
        spans=[],
    )


def plain_name(symbol: str) -> str:
    """Return a C++ kernel's name without its namespaces, template arguments and parameters.

    >>> plain_name("_ZN2at6native13reduce_kernelILi512EEEvPf"), plain_name("softmax_kernel")
    ('reduce_kernel', 'softmax_kernel')
    """
    if not symbol.startswith("_Z"):
        return symbol
    place, name = len(re.match(r"_ZN?L?", symbol)[0]), symbol  # type: ignore[index]
    while length := re.compile(r"L?(\d+)").match(symbol, place):
        place = length.end() + int(length[1])
        name = symbol[length.end() : place]
        if not symbol.startswith("_ZN"):  # what follows are its parameters
            break
    return name
