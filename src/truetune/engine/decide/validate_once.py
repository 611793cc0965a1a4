"""Validating candidates, each at most once on a workload, and keeping what they passed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from truetune.core.record import Pick
from truetune.core.trial import Failure
from truetune.engine.decide.validate import ValidateStage, Validation, failed_later
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem


class Validator:
    """Validates candidates, and fails those that do not pass.

    With many picks, the checks in a fresh process wait for `finish`, since a restart closes every case.
    """

    def __init__(
        self,
        problem: Problem,
        engine: Engine,
        log: TrialLog,
        worker: DeviceWorker,
        fresh: bool = True,
        fail: Callable[[Candidate, Failure, str | None], None] | None = None,
    ) -> None:
        """Without `fresh`, no check starts a process. If `fail` is given, failures go to it and not to the log."""
        self._log, self._traits = log, problem.backend.traits
        self._stage, self._check = partial(ValidateStage, problem, engine, worker), partial(engine.check, worker)
        self._fail = fail or partial(engine.fail, worker)
        self._fresh_at_once = fresh and not log.goal.has_many_picks
        self._fresh_later = fresh and log.goal.has_many_picks
        self._unfinished: dict[str, tuple[Candidate, str]] = {}  # by variant, each with its first workload
        self.found: dict[str, Validation] = {}  # by variant, of those that have passed
        self.workloads: dict[str, set[str]] = defaultdict(set)  # by variant: where it has passed

    async def passes(self, candidate: Candidate, workloads: Sequence[str], on_all: bool = False) -> bool:
        """Return whether it passes on all the workloads. With `on_all`, none is spared a test for lack of time."""
        variant = candidate.variant
        if not (new := [label for label in workloads if label not in self.workloads[variant]]):
            return True
        stage = self._stage(candidate, self.found.get(variant))
        if isinstance(outcome := await stage.run(new, fresh=self._fresh_at_once, on_all=on_all), Failure):
            self._fail(candidate, outcome, stage.workload)
            return False
        if self._fresh_later and variant not in self.found:
            self._unfinished[variant] = candidate, new[0]
        self.found[variant] = outcome
        self.workloads[variant].update(new)
        return True

    async def finish(self) -> None:
        """Make the checks in a fresh process that were put off."""
        while self._unfinished:
            variant, (candidate, first) = self._unfinished.popitem()
            sound = [label for label in (first, *self.workloads[variant]) if not self._log.has_failed(variant, [label])]
            if not sound:
                del self.found[variant]
            elif failure := await self._stage(candidate, self.found[variant]).run_in_fresh_process(sound[0]):
                self._fail(candidate, failure, None)

    async def check_again(self, candidate: Candidate, workloads: Sequence[str]) -> None:
        """Give a finalist the quick check after its timing, since a data race may show only now and then."""
        if self._traits.sampling.costly and not self._traits.checking.verifies:
            return
        for label in workloads:
            if isinstance(outcome := await self._check(candidate, label), Failure):
                self._fail(candidate, failed_later(outcome), None)
                return

    async def check_alternative(self, candidate: Candidate, workload: str) -> None:
        if failure := await self._stage(candidate).run_as_alternative(workload):
            self._fail(candidate, failure, workload)

    def joint(self, variants: Iterable[str]) -> Validation:
        """Return what several candidates have passed between them."""
        parts = [self.found[variant] for variant in dict.fromkeys(variants)]
        if len(parts) == 1:
            return parts[0]
        return Validation(
            cases=sum(each.cases for each in parts),
            workloads=list(dict.fromkeys(label for each in parts for label in each.workloads)),
            tests={test: None for each in parts for test in each.tests},
            notices=[notice for each in parts for notice in each.notices],
            is_blind=any(each.is_blind for each in parts),
            error=max(each.error for each in parts),
            accuracy=parts[0].accuracy,
        )


def with_validation(pick: Pick, validation: Validation) -> Pick:
    """Return a pick with what its validation found."""
    return replace(
        pick,
        error=validation.error,
        accuracy=validation.accuracy,
        checked=validation.describe(),
        is_blind=validation.is_blind,
        notices=[*pick.notices, *validation.notices],
    )
