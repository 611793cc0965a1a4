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
from truetune.engine.decide.compare import Comparison, blaming_old
from truetune.engine.session.engine import unstored_engine
from truetune.engine.session.options import Options
from truetune.engine.session.prepare import end_workers, prepare, with_kernel_of
from truetune.engine.session.problem import Problem
from truetune.engine.session.tasks import Scheduler, until, wait
from truetune.engine.session.turns import Turn, Turns
from truetune.workers import reads
from truetune.workers.local import LocalCluster, usable_cores
from truetune.workers.pausing import Pause
from truetune.workers.reaper import scratch_folder

Work = Callable[[], Awaitable[None]]  # it judges one candidate, by awaiting `Comparisons.compare`

_FOR_A_CORE = 1.5  # comparisons on a GPU, since many are only waiting for their turn
_COPIES = 8  # of a case, that a comparison on the CPU may hold
_FILE_CLOCK_NS = 10**7  # by which a file's time may lag
_LITTLE_LEFT = 0.2  # of the memory that a GPU had free at first


class _Place:
    """A device, and how many comparisons may be under way on it: none, once it is lost."""

    def __init__(self, device: Device, most: int) -> None:
        self.device, self.most, self.turns = device, most, Turns()
        self.users = 0
        self.wanting_all = 0  # comparisons that are to be repeated with no other under way

    @property
    def has_room(self) -> bool:
        return self.users < self.most and not self.wanting_all


class Comparisons:
    """With `repeats`, more than one job will come, so the further cases are made ahead and kept too."""

    def __init__(self, cluster: Cluster, options: Options, repeats: bool) -> None:
        self._cluster, self._repeats = cluster, repeats
        self._options = replace(options, budget=1, retries_hangs=False)
        self._prepared: dict[Job, Problem] = {}  # for the first job with each set of cases. Candidates get copies
        self._free_bytes: int | None = None  # of the first device, before any candidate ran
        self._enders = futures.ThreadPoolExecutor(thread_name_prefix="truetune")
        self._ending: set[futures.Future[None]] = set()
        self._scheduler, self._count, self._scratch = Scheduler(), 0, ExitStack()
        self._places: list[_Place] = []
        self._began_ns = 0
        self._pauses: list[Pause] = []  # that no comparison is using
        self.latest: Problem | None = None

    def run(self, works: Sequence[Work], idle: Callable[[], None] = lambda: None) -> None:
        """Start the works in order, as the devices have room. Their workers may still be ending when this returns."""
        self.settle()
        self._scheduler, self._count, self._places = Scheduler(), len(works), []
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
            await until(lambda: running < (sum(each.most for each in self._places) or 1))  # noqa: B023
            running += 1
            self._scheduler.spawn(attend(work))
        await until(lambda: not running)

    async def compare(self, job: Job) -> Result:
        """Judge the second of a job's two configs against the first, whose outputs are the right ones."""
        started = time.monotonic()
        if not self._places:
            self._places = self._places_for(self._prepared_for(job))
        result = None
        while not result:
            place = await self._free_place()
            result = await self._attempt(job, place, is_shared=place.most > 1)
            if not result and place.most:
                result = await self._again_alone(job, place)
        result = with_notices(result, [*self._cluster.notices, *result.notices])
        return replace(result, seconds={**result.seconds, "total": time.monotonic() - started})

    async def _free_place(self) -> _Place:
        while not (free := [each for each in self._places if each.has_room]):
            if not any(each.most for each in self._places):
                raise MachineError("every device's worker was lost. Run this again.")
            await until(lambda: any(e.has_room for e in self._places) or not any(e.most for e in self._places))
        return min(free, key=lambda each: each.users)

    async def _again_alone(self, job: Job, place: _Place) -> Result | None:
        place.wanting_all += 1
        try:
            while place.users:
                await until(lambda: not place.users)
            result = await self._attempt(job, place, is_shared=False)
        finally:
            place.wanting_all -= 1
        if result and result.verdict != "wrong":  # so the others were in its way
            place.most = max(1, place.most // 2)
        return result

    async def _attempt(self, job: Job, place: _Place, is_shared: bool) -> Result | None:
        """Return None if the device was lost, or if it went badly and the other comparisons there may be why."""
        place.users += 1
        turn = Turn(place.turns, self._pause() if is_shared and _is_timed_beside_compilers(place.device) else None)
        closing = ExitStack()
        try:
            await turn.share()
            problem = self.latest = self._problem_for(job, place.device, is_shared)
            with unstored_engine(problem, self._cluster, scheduler=self._scheduler, turn=turn) as (engine, log):
                try:
                    result = await (comparison := Comparison(problem, engine, log)).run()
                except WorkerGone:
                    place.most = 0
                    return None
                finally:
                    closing.callback(engine.hand_over_closing())
            if not is_shared:
                return result
            if reads.has_loaded_code_built_since(self._began_ns):  # two may build to one path, and swap their code
                place.most = 1
                return None
            is_crowded = result.verdict == "wrong" and (turn.died_in_a_pause or self._is_short_of_memory(problem))
            return None if is_crowded or comparison.may_have_lacked_room else result
        except InputError:
            if is_shared:
                return None
            raise
        finally:
            self._end(closing.close, turn, place)

    def _end(self, ending: Callable[[], None], turn: Turn, place: _Place) -> None:
        """End a comparison's workers in a thread, since that takes a while on a GPU. It keeps its turn until then."""

        async def leave() -> None:
            await wait(ended)
            self._ending.discard(ended)
            turn.end()
            place.users -= 1
            if turn.pause:
                self._pauses.append(turn.pause)

        self._ending.add(ended := self._enders.submit(ending))
        if self._scheduler.is_running:
            self._scheduler.spawn(leave())

    def _prepared_for(self, job: Job) -> Problem:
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
        if is_shared:  # a spare would open the device out of turn
            traits = problem.backend.traits
            problem.backend.traits = replace(traits, hosting=replace(traits.hosting, spare=False))
        return problem

    def _places_for(self, problem: Problem) -> list[_Place]:
        """A device of another machine has one worker at a time. Here, there are as many as cores and memory allow."""
        devices, most = problem.devices, 1
        if isinstance(self._cluster, LocalCluster) and self._count > len(devices) and not devices[0].exclusive:
            self._free_bytes = problem.backend.free_bytes(devices[0])
            fitting = problem.backend.traits.building.most
            if fitting is None:
                fitting = host_budget() // (_COPIES * max(1, *(each.nbytes for each in problem.cases.shapes)))
            busy = usable_cores() * (_FOR_A_CORE if devices[0].arch else 1)
            most = math.ceil((self._options.jobs or min(busy, fitting * len(devices))) / len(devices))
        return [_Place(each, max(1, most)) for each in devices]

    def _is_short_of_memory(self, problem: Problem) -> bool:
        free = problem.backend.free_bytes(problem.devices[0])
        return free is not None and free < _LITTLE_LEFT * (self._free_bytes or 0)

    def _pause(self) -> Pause:
        if not self._pauses:
            self._pauses.append(Pause(Path(self._scratch.enter_context(scratch_folder()), "pause")))
        return self._pauses.pop()


def _is_timed_beside_compilers(device: Device) -> bool:
    """Only a GPU is. On the CPU, they would slow what is timed."""
    return bool(device.arch)


def _have_the_same_cases(one: Job, other: Job) -> bool:
    """Return whether one job is a copy of the other, in which at most the kernel and the name have been replaced."""
    return all(value is vars(other)[name] for name, value in vars(one).items() if name not in ("kernel", "name"))
