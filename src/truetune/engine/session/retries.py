"""Telling a candidate's own failure from a mishap of the machine, or from the doing of another candidate."""

import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from truetune.core.backend import Passed, Runnable
from truetune.core.trial import Failure, Status
from truetune.engine.explore.queue import CandidateQueue
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.deadlines import Deadlines
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.problem import Problem
from truetune.engine.session.twins import Twins

T = TypeVar("T")

_VAIN_RETRIES = 3  # stop retrying in a fresh process if the first three retries all fail again


class Retries:
    def __init__(self, problem: Problem, twins: Twins, deadlines: Deadlines, queue: CandidateQueue) -> None:
        self._problem, self._deadlines, self._traits = problem, deadlines, problem.backend.traits
        self._twins, self._queue = twins, queue
        self._retries_left: float = _VAIN_RETRIES  # without limit, once a retry has passed
        self._controls: dict[str, list[Candidate]] = {}  # by case: the last two candidates that passed on it

    async def attempt(
        self,
        worker: DeviceWorker,
        candidate: Candidate,
        case: str,
        limit_s: float,
        check: Callable[[], Coroutine[Any, Any, T]],
    ) -> T:
        """Run a check. If it fails, and the candidate may not be to blame, run it once more."""
        workload = self._problem.cases.workload(case).label
        build = candidate.builds[workload]
        is_newcomer = bool(worker.launched) and candidate.variant not in worker.launched
        start, deaths = time.perf_counter(), worker.deaths
        outcome = await check()
        if isinstance(outcome, Failure) and isinstance(build, Runnable) and not self._traits.hosting.in_process:
            died = worker.deaths > deaths
            if self._is_mishap(outcome, died, limit_s):
                candidate.setup_s = self._deadlines.setup(limit_s)
                if outcome.status is Status.TIMEOUT and case not in candidate.passed:
                    worker.begin_opening(case)
                    await self._twins.add(candidate, workload)  # which may spare a second kill
                await self._queue.quiet()
                outcome = await check()
            elif self._traits.checking.validates and outcome.status is not Status.TIMEOUT:
                # An earlier candidate may have damaged the process. On a GPU, where a restart costs more, see first
                # whether a candidate that passed now fails too.
                is_restart_cheap = died or not self._traits.hosting.gpus
                may_be_a_victim = is_newcomer and outcome.status is not Status.UNSTABLE
                retries_at_once = may_be_a_victim and is_restart_cheap and self._retries_left > 0
                if retries_at_once or (not died and await self._control_fails(worker, candidate, case)):
                    candidate.setup_s = self._deadlines.setup(limit_s)
                    await worker.restart()
                    outcome = await check()
                    self._retries_left = self._retries_left - 1 if isinstance(outcome, Failure) else float("inf")
            if isinstance(outcome, Failure) and outcome.status is Status.TIMEOUT:
                self._twins.count_overrun(time.perf_counter() - start - limit_s, build)
        if isinstance(outcome, Passed):
            others = [each for each in self._controls.get(case, ()) if each.variant != candidate.variant]
            self._controls[case] = [candidate, *others[:1]]
        return outcome

    def _is_mishap(self, failure: Failure, died: bool, limit_s: float) -> bool:
        """Return whether a timeout or a kill may be the machine's doing, and is worth a second try.

        A kernel that was slow but not killed has had two launches already.
        """
        if failure.status is Status.TIMEOUT:
            if limit_s >= self._deadlines.longest_s and not self._problem.options.retries_hangs:
                return False
            return died or not self._traits.checking.validates
        return failure.status is Status.CRASHED and failure.may_be_outside

    async def _control_fails(self, worker: DeviceWorker, candidate: Candidate, case: str) -> bool:
        """Return whether a candidate that passed earlier now fails too, which shows that the process is at fault."""
        control = next((each for each in self._controls.get(case, ()) if each.variant != candidate.variant), None)
        if control is None:
            return False
        limit_s = self._deadlines.later_launch(case, control.passed[case].seconds if case in control.passed else 0.0)
        return isinstance(await worker.check(control, case, limit_s), Failure)
