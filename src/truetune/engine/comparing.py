"""Running comparisons: several at a time on each device, each in workers of its own, on cases that are made once."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from truetune.cases.cases import host_budget
from truetune.cases.job import Job
from truetune.core.backend import Device
from truetune.core.errors import InputError, MachineError
from truetune.core.faults import faults_explained
from truetune.core.result import Result, with_notices
from truetune.core.worker import Cluster, WorkerGone
from truetune.engine.decide.compare import ComparisonFinal, blaming_old
from truetune.engine.session.engine import unstored_engine
from truetune.engine.session.options import Options
from truetune.engine.session.prepare import end_workers, prepare, with_kernel_of
from truetune.engine.session.problem import Problem
from truetune.engine.session.tasks import Scheduler, until, wait
from truetune.engine.session.turns import DeviceUsers, Turn
from truetune.workers import reads
from truetune.workers.local import LocalCluster, usable_cores
from truetune.workers.pausing import Pause
from truetune.workers.reaper import scratch_folder

Work = Callable[[], Awaitable[None]]  # it judges one candidate, by awaiting `Comparisons.compare`

_COMPARISONS_PER_CORE = 1.5  # on a GPU. More than one, since many are only waiting for their turn
_COPIES = 8  # how many copies of a case a comparison on the CPU may hold
_FILE_CLOCK_NS = 10**7  # how far a file's time stamp may lag behind the clock
_LITTLE_LEFT = 0.2  # a GPU is short of memory once less than this share of what was free at first is left


class _DeviceSlots:
    """A device, and the `most` comparisons that may be under way on it. That is 0 once the device is lost."""

    def __init__(self, device: Device, most: int) -> None:
        self.device, self.most, self.turns = device, most, DeviceUsers()
        self.users = 0
        self.waiting_to_be_alone = 0  # comparisons that are to be repeated with no other under way

    @property
    def has_room(self) -> bool:
        return self.users < self.most and not self.waiting_to_be_alone


class Comparisons:
    """Runs comparisons, as many at a time as the devices have room for.

    `repeats` says that more than one job will come, so the further cases are made ahead and kept too.
    """

    def __init__(self, cluster: Cluster, options: Options, repeats: bool) -> None:
        self._cluster, self._repeats = cluster, repeats
        self._options = replace(options, budget=1, retries_hangs=False)
        self._prepared: dict[Job, Problem] = {}  # for the first job with each set of cases. Candidates get copies
        self._free_bytes: int | None = None  # of the first device, before any candidate ran
        self._enders = futures.ThreadPoolExecutor(thread_name_prefix="truetune")
        self._ending: set[futures.Future[None]] = set()
        self._scheduler, self._count, self._scratch = Scheduler(), 0, ExitStack()
        self._slots: list[_DeviceSlots] = []
        self._began_ns = 0
        self._pauses: list[Pause] = []  # that no comparison is using
        self.latest: Problem | None = None  # of the comparison that started last

    def run(self, works: Sequence[Work], idle: Callable[[], None] = lambda: None) -> None:
        """Start the works in order, as the devices have room. Their workers may still be ending when this returns."""
        self.settle()
        self._scheduler, self._count, self._slots = Scheduler(), len(works), []
        self._began_ns = time.time_ns() - _FILE_CLOCK_NS
        with faults_explained(), ExitStack() as stack:
            if len(works) > 1:
                stack.enter_context(reads.journaled(Path(self._scratch.enter_context(scratch_folder()), "reads")))
            self._scheduler.run(self._start_all(works), idle)

    def settle(self) -> None:
        """Wait until the workers of the last run have ended."""
        while self._ending:
            self._ending.pop().result()
        self._pauses.clear()
        self._scratch.close()

    def close(self) -> None:
        try:
            self.settle()
        finally:
            self._enders.shutdown()
            for problem in self._prepared.values():
                end_workers(problem.job, problem.first_worker)

    async def _start_all(self, works: Sequence[Work]) -> None:
        running = 0

        async def attend(work: Work) -> None:
            nonlocal running
            await work()
            running -= 1

        for work in works:
            await until(lambda: running < (sum(each.most for each in self._slots) or 1))  # noqa: B023
            running += 1
            self._scheduler.spawn(attend(work))
        await until(lambda: not running)

    async def compare(self, job: Job) -> Result:
        """Judge the second of a job's two configs against the first, whose outputs are the right ones."""
        started = time.monotonic()
        if not self._slots:
            self._slots = self._slots_for(self._prepared_for(job))
        result = None
        while not result:
            slots = await self._free_slots()
            result = await self._attempt(job, slots, is_shared=slots.most > 1)
            if not result and slots.most:
                result = await self._again_alone(job, slots)
        result = with_notices(result, [*self._cluster.notices, *result.notices])
        return replace(result, seconds={**result.seconds, "total": time.monotonic() - started})

    async def _free_slots(self) -> _DeviceSlots:
        """Wait until some device has room, and return the least busy of those that do."""

        def all_are_lost() -> bool:
            return not any(each.most for each in self._slots)

        while not (free := [each for each in self._slots if each.has_room]):
            if all_are_lost():
                raise MachineError("every device's worker was lost. Run this again.")
            await until(lambda: any(each.has_room for each in self._slots) or all_are_lost())
        return min(free, key=lambda each: each.users)

    async def _again_alone(self, job: Job, slots: _DeviceSlots) -> Result | None:
        """Repeat a comparison with no other on its device."""
        slots.waiting_to_be_alone += 1
        try:
            while slots.users:
                await until(lambda: not slots.users)
            result = await self._attempt(job, slots, is_shared=False)
        finally:
            slots.waiting_to_be_alone -= 1
        if result and result.verdict != "wrong":  # the others were in its way, so run fewer at a time
            slots.most = max(1, slots.most // 2)
        return result

    async def _attempt(self, job: Job, slots: _DeviceSlots, is_shared: bool) -> Result | None:
        """Return the result, or None if the device was lost or if sharing it may have spoiled the comparison."""
        slots.users += 1
        can_pause = is_shared and _is_timed_beside_compilers(slots.device)
        turn = Turn(slots.turns, self._pause() if can_pause else None)
        closing = ExitStack()
        try:
            await turn.share()
            problem = self.latest = self._problem_for(job, slots.device, is_shared)
            with unstored_engine(problem, self._cluster, scheduler=self._scheduler, turn=turn) as (engine, log):
                try:
                    comparison = ComparisonFinal(problem, engine, log)
                    result = await comparison.run()
                except WorkerGone:
                    slots.most = 0
                    return None
                finally:
                    closing.callback(engine.hand_over_closing())
            if not is_shared:
                return result
            # Two candidates that build to one path may each load the other's code, so go on with one at a time.
            if reads.has_loaded_code_built_since(self._began_ns):
                slots.most = 1
                return None
            is_crowded = result.verdict == "wrong" and (turn.died_in_a_pause or self._is_short_of_memory(problem))
            return None if is_crowded or comparison.may_have_lacked_room else result
        except InputError:
            if is_shared:
                return None
            raise
        finally:
            self._end(closing.close, turn, slots)

    def _end(self, ending: Callable[[], None], turn: Turn, slots: _DeviceSlots) -> None:
        """End a comparison's workers in a thread, since that takes a while on a GPU. It keeps its turn until then."""

        async def leave() -> None:
            await wait(ended)
            self._ending.discard(ended)
            turn.end()
            slots.users -= 1
            if turn.pause:
                self._pauses.append(turn.pause)

        ended = self._enders.submit(ending)
        self._ending.add(ended)
        if self._scheduler.is_running:
            self._scheduler.spawn(leave())

    def _prepared_for(self, job: Job) -> Problem:
        """Return the problem that holds a job's cases. Only the first job with those cases has them made."""
        known = None
        for earlier, problem in self._prepared.items():
            if _have_the_same_cases(earlier, job):
                return problem
            known = problem.devices
        with blaming_old():
            problem, *others = prepare(job, self._options, self._cluster, known)
            self._prepared[job] = problem
            if others and self._count > 1:
                models = " and ".join(each.devices[0].name for each in (problem, *others))
                raise InputError(f"the devices are of different models ({models}). Choose one with --devices.")
            if self._repeats:
                problem.cases.make_ahead()
        return problem

    def _problem_for(self, job: Job, device: Device, is_shared: bool) -> Problem:
        prepared = self._prepared_for(job)
        if prepared.first_worker and device != prepared.devices[0]:  # it holds the cases on the first device
            prepared.first_worker.close()
        problem = replace(with_kernel_of(job, prepared), devices=[device])
        if is_shared:  # a spare worker would open the device out of turn
            traits = problem.backend.traits
            problem.backend.traits = replace(traits, hosting=replace(traits.hosting, spare=False))
        return problem

    def _slots_for(self, problem: Problem) -> list[_DeviceSlots]:
        """Allow each local device as many comparisons as cores and memory permit, and a remote device one."""
        devices, most = problem.devices, 1
        if isinstance(self._cluster, LocalCluster) and self._count > len(devices) and not devices[0].exclusive:
            self._free_bytes = problem.backend.free_bytes(devices[0])
            fitting = problem.backend.traits.building.most
            if fitting is None:
                fitting = host_budget() // (_COPIES * max(1, *(each.nbytes for each in problem.cases.shapes)))
            busy = usable_cores() * (_COMPARISONS_PER_CORE if devices[0].arch else 1)
            most = math.ceil((self._options.jobs or min(busy, fitting * len(devices))) / len(devices))
        return [_DeviceSlots(each, max(1, most)) for each in devices]

    def _is_short_of_memory(self, problem: Problem) -> bool:
        free = problem.backend.free_bytes(problem.devices[0])
        return free is not None and free < _LITTLE_LEFT * (self._free_bytes or 0)

    def _pause(self) -> Pause:
        if not self._pauses:
            self._pauses.append(Pause(Path(self._scratch.enter_context(scratch_folder()), "pause")))
        return self._pauses.pop()


def _is_timed_beside_compilers(device: Device) -> bool:
    """Return whether others may compile while this device is timed. On the CPU, that would slow what is timed."""
    return bool(device.arch)


def _have_the_same_cases(one: Job, other: Job) -> bool:
    """Return whether one job is a copy of the other, in which at most the kernel and the name have been replaced."""
    return all(value is vars(other)[name] for name, value in vars(one).items() if name not in ("kernel", "name"))
