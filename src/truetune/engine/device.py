"""One device, as the loop sees it: checks and rounds that survive the death of its worker."""

import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from random import Random
from typing import Any

from truetune.core.backend import Device, Passed, Runnable
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.worker import Worker
from truetune.engine.candidate import Entry
from truetune.engine.deadlines import Deadlines
from truetune.engine.problem import Problem
from truetune.engine.remote import Station
from truetune.engine.tasks import wait
from truetune.measure.race import grouped, interleave

_ATTEMPTS = 5
_LAUNCHES_IN_A_CHECK = 25  # at most, counted in first-launch limits
_OVERHEAD_S = 120  # a request's own limit is a last resort: launches have theirs inside the worker


class Lane:
    def __init__(self, problem: Problem, device: Device, worker: Worker, deadlines: Deadlines) -> None:
        self._problem, self._deadlines = problem, deadlines
        self.device, self.worker = device, worker
        self._random = Random(problem.options.seed)
        self._open: set[str] = set()
        self._opening: dict[str, Future[float]] = {}
        self._adopted: dict[str, str] = {}
        self.witness: Entry | None = None  # whose output stands in for a missing reference
        self.leader: Entry | None = None  # whom newcomers are timed beside
        self.tick = 0.0
        self.gone = False
        self.warnings: list[str] = []
        self.seconds: dict[str, float] = defaultdict(float)

    def _submit(self, method: Any, *arguments: Any, limit_s: float = 0) -> Future[Any]:
        return self.worker.submit(method, *arguments, limit_s=limit_s + _OVERHEAD_S)

    async def _answer(self, stage: str, start: float, request: Future[Any]) -> Any:
        try:
            return await wait(request)
        except CandidateError as error:
            if error.fatal:
                self._open.clear()
                self._opening.clear()
                self._adopted.clear()
            raise
        finally:
            self.seconds[stage] += time.perf_counter() - start

    async def ping(self) -> None:
        """Raise `WorkerGone` if the worker is."""
        with suppress(CandidateError):
            await self._answer("load", time.perf_counter(), self._submit(Station.warm))

    def begin_opening(self, workload: str) -> None:
        """Start the worker and fill its buffers, while the first variants build."""
        if workload not in self._open and workload not in self._opening:
            self._opening[workload] = self._submit(Station.open, self._problem.cases[workload])

    async def open(self, workload: str) -> Failure | None:
        if workload not in self._open:
            start = time.perf_counter()
            self.begin_opening(workload)
            try:
                self.tick = await self._answer("load", start, self._opening.pop(workload))
            except CandidateError as error:
                return error.failure
            self._open.add(workload)
        return None

    async def _prepare(self, workload: str) -> Failure | None:
        """Open a workload's bench, and see that it knows the right output."""
        witness, outcome = self.witness, None
        for _ in range(_ATTEMPTS):
            if not self._problem.adopts or witness is None or self._adopted.get(workload) == witness.variant:
                return await self.open(workload)
            outcome = await self.check(witness, workload, self._deadlines.longest_s, adopt=True)
            if isinstance(outcome, Passed):
                return None
        assert witness is not None and isinstance(outcome, Failure)
        raise InputError(
            f"{witness.config.label} gives the output that others are compared with, but now fails: "
            f"{outcome.detail} Give the job a reference."
        )

    async def check(self, entry: Entry, workload: str, limit_s: float, adopt: bool = False) -> Passed | Failure:
        variant = entry.builds[workload]
        if isinstance(variant, Failure):
            return variant
        if failure := await (self.open(workload) if adopt else self._prepare(workload)):
            return failure
        if adopt:
            self._adopted.pop(workload, None)
        start = time.perf_counter()
        try:
            overall_s = _LAUNCHES_IN_A_CHECK * limit_s
            request = self._submit(Station.check, workload, variant, limit_s, adopt, limit_s=overall_s)
            outcome: Passed | Failure = await self._answer("check", start, request)
        except CandidateError as error:
            outcome = error.failure
        if isinstance(outcome, Passed):
            entry.passed[workload] = outcome
            entry.builds[workload] = Runnable(variant.config, variant.artifact, variant.launch)
            if adopt:
                self._adopted[workload] = entry.variant
            return outcome
        if outcome.status is Status.TIMEOUT:
            self._deadlines.count_overrun(time.perf_counter() - start - limit_s, variant.twin is not None)
        return self._deadlines.explain(outcome, workload, limit_s)

    async def time(
        self, counts: Mapping[Entry, int], workload: str, limit_s: float
    ) -> tuple[dict[str, list[float]], dict[Entry, Failure]]:
        """Time entries in one round. If it dies, find the culprits singly and run it again without them."""
        failures = {entry: built for entry in counts if isinstance(built := entry.builds[workload], Failure)}
        for attempt in range(_ATTEMPTS):
            field = {entry: count for entry, count in counts.items() if entry not in failures}
            outcome = await self._round(field, workload, limit_s) if field else {}
            if not isinstance(outcome, Failure):
                return outcome, failures
            for entry, count in field.items():
                alone = outcome if len(field) == 1 else await self._round({entry: count << attempt}, workload, limit_s)
                if isinstance(alone, Failure):
                    failures[entry] = alone
        raise InputError(
            f"timing keeps failing on {self.device.name}, though no variant fails alone: {outcome.detail} "  # type: ignore[union-attr]
            "One variant may be damaging another's memory."
        )

    async def _round(
        self, counts: Mapping[Entry, int], workload: str, limit_s: float
    ) -> dict[str, list[float]] | Failure:
        if failure := await self.open(workload):
            return failure
        order = interleave(counts, self._random)
        variants = [entry.builds[workload] for entry in order]
        start = time.perf_counter()
        try:
            request = self._submit(Station.time, workload, variants, limit_s, limit_s=2 * limit_s * len(order))
            times, warnings = await self._answer("time", start, request)
        except CandidateError as error:
            return self._deadlines.explain(error.failure, workload, limit_s)
        self.warnings += [warning for warning in warnings if warning not in self.warnings]
        return grouped((entry.variant for entry in order), times)
