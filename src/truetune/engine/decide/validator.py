"""Which candidates have been validated, and on which workloads. None is validated twice."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from truetune.core.record import Pick
from truetune.core.trial import Failure
from truetune.engine.decide.validate import ValidateStage, Validation
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem


class Validator:
    """A candidate that fails here is failed in the log.

    Where each workload has its pick, the checks in a fresh process wait for `finish`, as a restart closes every case.
    """

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self.found: dict[str, Validation] = {}  # by variant, of those that have passed
        self.workloads: dict[str, set[str]] = defaultdict(set)  # by variant: where it has passed
        self._unfinished: dict[str, tuple[Candidate, str]] = {}  # by variant

    async def passes(self, candidate: Candidate, workloads: Sequence[str], on_all: bool = False) -> bool:
        """Return whether it passes on all the workloads. With `on_all`, none is spared a test for lack of time."""
        variant, each = candidate.variant, self._problem.job.each
        if not (new := [workload for workload in workloads if workload not in self.workloads[variant]]):
            return True
        stage = ValidateStage(self._problem, self._engine, self._worker, candidate, self.found.get(variant))
        if isinstance(outcome := await stage.run(new, fresh=not each, on_all=on_all), Failure):
            self._engine.fail(self._worker, candidate, outcome, stage.workload)
            return False
        if each and variant not in self.found:
            self._unfinished[variant] = candidate, new[0]
        self.found[variant] = outcome
        self.workloads[variant].update(new)
        return True

    async def finish(self) -> None:
        while self._unfinished:
            variant, (candidate, workload) = self._unfinished.popitem()
            workload = next(
                (e for e in (workload, *self.workloads[variant]) if not self._log.has_failed(variant, [e])), ""
            )
            stage = ValidateStage(self._problem, self._engine, self._worker, candidate, self.found[variant])
            if workload not in self.workloads[variant]:
                del self.found[variant]
            elif failure := await stage.run_in_fresh_process(workload):
                self._engine.fail(self._worker, candidate, failure)

    def joint(self, variants: Iterable[str]) -> Validation:
        """Return what several candidates have passed between them."""
        parts = [self.found[variant] for variant in variants]
        workloads = list(dict.fromkeys(workload for each in parts for workload in each.workloads))
        return Validation(
            cases=sum(each.cases for each in parts),
            workloads=workloads,
            tests={test: None for each in parts for test in each.tests},
            warnings=[warning for each in parts for warning in each.warnings],
            is_blind=any(each.is_blind for each in parts),
            error=max((each.error for each in parts), default=0.0),
        )


def with_validation(pick: Pick, validation: Validation) -> Pick:
    """Return a pick with what its validation found."""
    return replace(
        pick,
        error=validation.error,
        checked=validation.describe(),
        is_blind=validation.is_blind,
        warnings=[*pick.warnings, *validation.warnings],
    )
