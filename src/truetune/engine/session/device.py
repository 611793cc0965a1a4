"""One device's worker, as the engine sees it. It outlives the death of its process."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from truetune.cases.cases import host_budget
from truetune.cases.recipe import Recipe
from truetune.cases.shelf import Report
from truetune.core.backend import Device, Disagreement, Extra, Overwritten, Passed, Runnable
from truetune.core.config import Config
from truetune.core.errors import InputError, MachineError
from truetune.core.explanation import Profile
from truetune.core.notices import Kind, Notice
from truetune.core.trial import CandidateError, Failure
from truetune.core.worker import Cluster, Worker
from truetune.engine.session.builds import Builds
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.first_worker import died_making
from truetune.engine.session.large_code import Sender
from truetune.engine.session.problem import Problem
from truetune.engine.session.remote import DeviceState, NoRoom, Reply
from truetune.engine.session.tasks import wait
from truetune.engine.session.turns import Turn

_ADOPTION_ATTEMPTS = 5  # to get the right outputs from the baseline, with a new process after each failure
_LAUNCHES_IN_A_CHECK = 60  # a whole check may take this many times the limit of one launch
_OVERHEAD_S = 120  # a request's own limit is a last resort: launches have theirs inside the worker
_MAKING_S = 86_400  # the job's own functions may take as long as they like
_MOVING_S = 1.0  # what a confirmation may spend on moving code and data


class OutOfMemory(InputError, MemoryError):
    """One case alone does not fit on the device."""


class BaselineFails(InputError):
    """The config whose outputs stand in for a reference no longer gives any."""

    def __init__(self, config: Config, failure: Failure) -> None:
        super().__init__(config, failure)
        self.config, self.failure = config, failure

    def __str__(self) -> str:
        return (
            f"{self.config.label} gives the output that others are compared with, but now fails: "
            f"{self.failure.detail} Give the job a reference."
        )


def no_longer_runs(candidate: Candidate, failure: Failure) -> MachineError:
    """Return the error for a config that has passed before, and is now killed or lacks memory."""
    return MachineError(
        f"{candidate.config.label} passed before, and now fails ({failure.status}): {failure.detail.rstrip('.')}. "
        "The machine may be short of memory. Free some, and run again."
    )


class DeviceWorker:
    """Sends checks and timings to a device's process. Each request names its case.

    Whenever the process lacks that case, as after a crash, the case is first opened and given its right outputs.
    """

    def __init__(
        self, problem: Problem, device: Device, cluster: Cluster, longest_s: float, builds: Builds, turn: Turn
    ) -> None:
        self._problem, self._longest_s, self._builds = problem, longest_s, builds
        self.device, self.turn = device, turn
        self._open: set[str] = set()
        self._opening: dict[str, Future[Reply]] = {}
        self._sent: dict[str, Any] = {}  # the inputs' bytes in the case that the process opened last, by name
        self._code = Sender()
        self._adopted: dict[str, str] = {}  # by case: the variant whose outputs it holds as the right ones
        self.launched: set[str] = set()  # the variants that have run in this process
        self.baseline: Candidate | None = None  # its outputs stand in for those that no reference gives
        self._first_tick = 0.0
        self._clocks: dict[str, tuple[str, float]] = {}  # by case: the name and the tick in its latest round
        self.deaths = 0  # how many of its processes have ended
        self.gone = False  # the device itself is lost, as when its node leaves a cluster
        self.notices: dict[Notice, None] = {}
        self.seconds: dict[str, float] = defaultdict(float)
        self._binding: Future[None] | None = None  # the request that gives the job's first worker this device
        self._worker = self._start(cluster)

    def _start(self, cluster: Cluster) -> Worker:
        backend, first = self._problem.backend, self._problem.first_worker
        state = DeviceState(first.maker if first else None, host_budget())
        binding = backend, self.device, self.turn.pause
        state.bind(*binding)
        worker = cluster.measurer(backend, state, self.device)
        if first:
            if first.hand_to(worker, backend.traits.hosting.imports):
                self._binding = worker.submit(DeviceState.start_measuring, *binding, limit_s=_OVERHEAD_S)
            self._problem.cases.ask_worker = self._report
        return worker

    def _report(self, name: str, recipe: Recipe, room: int, repeats: bool | None) -> Report:
        """Have the worker make a further case. This blocks, since nothing can be done without the case's shapes."""
        start = time.perf_counter()
        try:
            request = self._submit(DeviceState.report, name, recipe, room, repeats, limit_s=_MAKING_S)
            found = self._read(request.result())
        except CandidateError as error:
            self._forget_process()
            raise died_making(recipe, error.failure) from None
        finally:
            self.seconds["load"] += time.perf_counter() - start
        if isinstance(found, NoRoom):
            self._refuse_if_alone(found, name)
            return self._report(name, recipe, room, repeats)
        return found  # type: ignore[no-any-return]

    async def ping(self) -> None:
        """Raise `WorkerGone` if the worker is."""
        await self._call("load", DeviceState.warm)

    async def restart(self) -> None:
        """Go on in a process in which nothing has run. In the caller's own process, do nothing."""
        if self.launched and not self._problem.backend.traits.hosting.in_process:
            await self._call("load", DeviceState.retire)

    def begin_opening(self, case: str) -> None:
        """Start the worker and fill its buffers, while the first candidates build."""
        if case not in self._open and not self._opening:
            recipe, unsent = self._problem.cases.recipe(case), {}
            if kept := recipe.kept:  # leave out the bytes that the process has from the last case
                unsent = {name: None for name, data in kept.data.items() if data is self._sent.get(name)}
                recipe, self._sent = replace(recipe, kept=kept.with_data(unsent)), kept.data
            self._opening[case] = self._submit(DeviceState.open, case, recipe, list(unsent), limit_s=_MAKING_S)

    async def open(self, case: str) -> Failure | None:
        """Open a case, after any other that has begun opening. Return the failure if its own request fails."""
        while case not in self._open:
            start = time.perf_counter()
            self.begin_opening(case)
            name, request = self._opening.popitem()
            answer = await self._answer("load", start, name, request)
            if isinstance(answer, NoRoom):
                self._refuse_if_alone(answer, name)
            elif not isinstance(answer, Failure):
                self._first_tick = answer
                self._open.add(name)
            elif name == case:
                return answer
        return None

    async def check(self, candidate: Candidate, case: str, limit_s: float, adopt: bool = False) -> Passed | Failure:
        """With `adopt`, the candidate's outputs become the right ones wherever no reference gives them."""
        runnable = self._runnable(candidate, case)
        if isinstance(runnable, Failure):
            return runnable
        if not adopt and (failure := await self._prepare(case)):
            return failure
        return await self.check_against_adopted(candidate, case, limit_s, adopt)

    async def check_against_adopted(
        self, candidate: Candidate, case: str, limit_s: float, adopt: bool = False
    ) -> Passed | Failure:
        """Check against whichever outputs the case holds, even if they are not the baseline's."""
        runnable = self._runnable(candidate, case)
        assert isinstance(runnable, Runnable)
        if adopt:
            self._adopted.pop(case, None)
        overall_s = _LAUNCHES_IN_A_CHECK * limit_s + runnable.setup_s
        base = self.baseline and self.baseline.builds.get(self._problem.cases.workload(case).label)
        arguments = runnable, base if isinstance(base, Runnable) else None, limit_s, adopt
        outcome = await self._ask("check", [candidate], overall_s, DeviceState.check, case, *arguments)
        if isinstance(outcome, NoRoom):
            self._refuse_if_alone(outcome, case)
            return await self.check(candidate, case, limit_s, adopt)
        if isinstance(outcome, Passed):
            candidate.passed[case] = outcome
            candidate.builds[self._problem.cases.workload(case).label] = replace(runnable, twin=None)
            if adopt:
                self._adopted[case] = candidate.variant
        return outcome  # type: ignore[no-any-return]

    async def check_extra(
        self, extra: Extra, candidate: Candidate, case: str, limit_s: float
    ) -> Passed | Failure | Disagreement | None:
        """Return None if the check cannot be made, as when it does not fit in memory."""
        if extra is not Extra.OTHER_FIRST and (failure := await self._prepare(case)):
            return failure
        pair = [candidate, self.baseline or candidate]
        runnables = [self._runnable(each, case) for each in pair]
        if isinstance(runnables[1], Failure):
            runnables[1] = runnables[0]
        overall_s = _LAUNCHES_IN_A_CHECK * (limit_s + candidate.setup_s)
        outcome = await self._ask("check", pair, overall_s, DeviceState.check_extra, case, extra, *runnables, limit_s)
        if isinstance(outcome, NoRoom):
            if not outcome.alone:
                return await self.check_extra(extra, candidate, case, limit_s)
            self.notices[Notice(Kind.NO_ROOM_FOR_CHECK, check=extra.value)] = None
            return None
        return outcome  # type: ignore[no-any-return]

    async def blind_spots(self, case: str) -> list[Notice] | None:
        """Say which outputs would pass the check even if corrupted. None means that nothing is compared."""
        found = await self._prepare(case) or await self._ask("check", [], 0, DeviceState.blind_spots, case)
        if isinstance(found, NoRoom):
            if not found.alone:
                return await self.blind_spots(case)
            self.notices[Notice(Kind.NO_ROOM_FOR_CHECK, check="corrupted outputs")] = None
        return [] if isinstance(found, Failure | NoRoom) else found

    async def time(self, orders: Sequence[Sequence[Candidate]], case: str, limit_s: float) -> list[float] | Failure:
        """Return the seconds of one launch of each entry. Of several orders, each runs at new places in memory."""
        await self.turn.have_alone()
        candidates = list(dict.fromkeys(each for order in orders for each in order))
        runnables = {each: self._runnable(each, case) for each in candidates}
        launches = [[runnables[each] for each in order] for order in orders]
        overall_s = 4 * (limit_s + max(each.setup_s for each in candidates)) * sum(map(len, orders))
        moving_s = _MOVING_S / len(self._problem.workloads)
        times = await self._ask("time", candidates, overall_s, DeviceState.time, case, launches, limit_s, moving_s)
        if isinstance(times, NoRoom):
            if len(orders) == 1:
                self._refuse_if_alone(times, case)
            return await self.time([[each for order in orders for each in order]], case, limit_s)
        if isinstance(times, Failure):
            return times
        self._clocks[case] = times.timer, times.tick
        return times.samples  # type: ignore[no-any-return]

    @property
    def tick(self) -> float:
        """The step of the timer, in seconds. Short ops may get a finer one, and it is with them that it matters."""
        return min((tick for _, tick in self._clocks.values()), default=self._first_tick)

    @property
    def timer(self) -> str:
        """The names of the timers that took the latest samples."""
        return " and ".join(sorted({name for name, _ in self._clocks.values()}))

    async def energy(
        self, candidate: Candidate, case: str, span_s: float, limit_s: float, moving: bool
    ) -> float | Failure:
        """Return the joules of one launch. With `moving`, code and data first take new places in memory."""
        arguments = self._runnable(candidate, case), span_s, limit_s, moving
        joules = await self._ask(
            "energy", [candidate], _LAUNCHES_IN_A_CHECK * limit_s, DeviceState.energy, case, *arguments
        )
        if isinstance(joules, NoRoom):
            if not moving:
                self._refuse_if_alone(joules, case)
            return await self.energy(candidate, case, span_s, limit_s, moving=False)
        return joules  # type: ignore[no-any-return]

    async def profile(self, candidate: Candidate, case: str, limit_s: float, counts_bytes: bool) -> Profile | None:
        """Return None if profiling fails. That is not held against the candidate, as it runs on artificial inputs."""
        if await self._prepare(case):
            return None
        arguments = self._runnable(candidate, case), limit_s, counts_bytes
        overall_s = _LAUNCHES_IN_A_CHECK * limit_s
        found = await self._ask("explain", [candidate], overall_s, DeviceState.profile, case, *arguments)
        return found if isinstance(found, Profile) else None

    async def peak(self, case: str, what: str, size: int) -> float | None:
        found = await self._ask("explain", [], 0, DeviceState.peak, case, what, size)
        return found if isinstance(found, float) else None

    async def idle_watts(self) -> float:
        """Return the least power that a launch can draw, or 0 if the worker died before it could tell."""
        return await self._call("energy", DeviceState.idle_watts) or 0.0

    async def require_meter(self) -> None:
        """Raise an `InputError` if the device's energy cannot be measured."""
        await self._call("load", DeviceState.require_meter)

    def close(self) -> None:
        self._worker.close()
        if first := self._problem.first_worker:
            self._problem.cases.ask_worker = first.report

    def _runnable(self, candidate: Candidate, case: str) -> Runnable | Failure:
        """Return a candidate's build for a case, with the baseline that it is held to and its tolerance.

        The tolerance is widened for either one's way of summing, but only for the baseline's casts to narrower types.
        """
        label = self._problem.cases.workload(case).label
        own, base = candidate.builds[label], (self.baseline or candidate).builds.get(label)
        if isinstance(own, Failure):
            return own
        model = base.artifact if isinstance(base, Runnable) else own.artifact
        rtol = max(own.artifact.rounding, model.rounding, model.narrowing)
        baseline = None
        if self.baseline:  # on this workload, a stand-in may take the place of the baseline's own config
            baseline = base.config if isinstance(base, Runnable) else self.baseline.config
        drift = max(own.artifact.drift, model.drift)
        if (own.rtol, own.drift, own.setup_s, own.baseline) == (rtol, drift, candidate.setup_s, baseline):
            return own
        return replace(own, rtol=rtol, drift=drift, setup_s=candidate.setup_s, baseline=baseline)

    async def _prepare(self, case: str) -> Failure | None:
        """Open a case, and see that it holds the right outputs."""
        baseline, outcome = self.baseline, None
        if not self._problem.adopts or baseline is None or self._adopted.get(case) == baseline.variant:
            return await self.open(case)
        for _ in range(_ADOPTION_ATTEMPTS):
            if isinstance(outcome := await self.check(baseline, case, self._longest_s, adopt=True), Passed):
                return None
            await self.restart()
        assert isinstance(outcome, Failure)
        if outcome.may_be_outside and case in self._problem.workloads:
            raise no_longer_runs(baseline, outcome)
        raise BaselineFails(baseline.config, outcome)

    def _refuse_if_alone(self, lack: NoRoom, case: str) -> None:
        """Raise if a case ran out of memory with no other open. Otherwise the caller may try again."""
        if lack.alone:
            raise OutOfMemory(
                f"the device has too little free memory for copies of the job's arrays{case and ' on '}{case}. "
                "Free some, or shrink them."
            )

    async def _call(self, stage: str, action: Callable[[DeviceState], Any]) -> Any:
        """Make a request that needs no case. Return None if the process ends."""
        with suppress(CandidateError):
            return await self._wait(stage, time.perf_counter(), self._worker.submit(action, limit_s=_OVERHEAD_S))
        return None

    def _submit(self, action: Callable[..., Any], case: str, *arguments: Any, limit_s: float = 0) -> Future[Reply]:
        parcel = self._code.parcel(arguments)
        return self._worker.submit(DeviceState.answer, action, case, parcel, limit_s=limit_s + _OVERHEAD_S)

    async def _ask(
        self,
        stage: str,
        launched: Sequence[Candidate],
        limit_s: float,
        action: Callable[..., Any],
        case: str,
        *arguments: Any,
    ) -> Any:
        """Open a case, and make a request on it. Return the answer, a `Failure` or `NoRoom`."""
        if failure := await self.open(case):
            return failure
        self.launched.update(each.variant for each in launched)
        request = self._submit(action, case, *arguments, limit_s=limit_s)
        return await self._answer(stage, time.perf_counter(), case, request)

    async def _answer(self, stage: str, start: float, case: str, request: Future[Reply]) -> Any:
        was_building = self._builds.use_the_device
        try:
            reply: Reply = await self._wait(stage, start, request)
        except CandidateError as error:
            if isinstance(error, Overwritten) and error.chunks:
                self._problem.cases.note_written(case, error.chunks)
                return NoRoom(alone=False)  # so the case is opened again, and the request repeated
            return error.failure
        # Do not report our own processes as other GPU users. Builders and spare workers may start at any time.
        return self._read(reply, may_be_ours=stage != "time" or was_building or self._builds.use_the_device)

    def _read(self, reply: Reply, may_be_ours: bool = True) -> Any:
        """Take in a reply's notices and closed cases, and return its value."""
        self.notices |= dict.fromkeys(each for each in reply.notices if not (each.kind is Kind.SHARED and may_be_ours))
        for case in reply.closed:
            self._open.discard(case)
            self._adopted.pop(case, None)
        return reply.value

    def _forget_process(self) -> None:
        self.deaths += 1
        for each in (self._open, self._opening, self._sent, self._code, self._adopted, self.launched):
            each.clear()

    async def _wait(self, stage: str, start: float, request: Future[Any]) -> Any:
        """Wait for a request, and count the time since `start` towards a stage."""
        try:
            if self._binding:
                binding, self._binding = self._binding, None
                with suppress(CandidateError):  # then the request goes to a new process
                    await wait(binding)
            return await wait(request)
        except CandidateError:  # the process has ended
            self._forget_process()
            await self.turn.after_death()
            raise
        finally:
            self.seconds[stage] += time.perf_counter() - start
