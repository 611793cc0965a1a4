"""The checks that only candidates about to be picked or shipped pay for."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from truetune.core.accuracy import Accuracy
from truetune.core.backend import OUT_OF_RANGE, Disagreement, Extra, Passed, Runnable
from truetune.core.memory import Change
from truetune.core.notices import Kind, Notice
from truetune.core.trial import Failure, Status
from truetune.core.units import counted
from truetune.core.workload import spread_out
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import BaselineFails, DeviceWorker, OutOfMemory
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem

_FEWEST_WORKLOADS, _THOROUGH_S = 8, 5.0  # after so many workloads and seconds, the rest get only the quick check
_REPEATS = 4  # of the quick check, since a data race may show only now and then
_REPEATED_S = 0.02  # a launch that takes longer than this is checked only once
_SIZES_NAMED = 4
_IN_RANGE = Extra.RESCALED, Extra.SHUFFLED  # the checks on derived inputs within the range of the given ones
_IN_FAILURES = {Extra.SIGNS: "both positive and negative inputs", Extra.LARGER: "inputs 16 times as large"}
_DERIVED = *_IN_RANGE, *OUT_OF_RANGE
_STATE_THE_RANGE = 'If such inputs cannot occur, state their range, as in ranges={"x": (0, 1)} for an input x.'
_LARGE_ERRORS = "it has large errors that terms which cancel might explain."
# Failing any other check is forgiven if the baseline fails it too.
_NO_EXCUSE = Extra.TIMED, Extra.MOVED, Extra.IN_A_ROW
_FRESH = "a fresh process"


class _Refused(Exception):
    """Ends a validation at its first failure."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass
class Validation:
    """What a candidate passed."""

    cases: int = 0
    workloads: list[str] = field(default_factory=list)
    thorough: int = 0  # how many of the workloads had every test
    tests: dict[str, None] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)
    is_blind: bool = False  # the checks would have passed a wrong output too, so they verify nothing
    has_outputs: bool = False  # some value was compared
    error: float = 0.0  # the worst on the timed cases, as a share of the tolerance
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict)  # on the first workload

    def describe(self) -> str:
        """Return it in one line.

        >>> Validation(3, ["n=8"], 1, {"new addresses": None}).describe()
        '3 cases on n=8; new addresses'
        """
        text = counted(self.cases, "case")
        if any(self.workloads):
            text += f" on {', '.join(self.workloads[:_SIZES_NAMED])}"
        if len(self.workloads) > _SIZES_NAMED:
            text += f" and {len(self.workloads) - _SIZES_NAMED:,} more"
        among = f" (on {self.thorough:,} of them)" if 0 < self.thorough < len(self.workloads) else ""
        tests = ", ".join(self.tests) + among
        return f"{text}; {tests}" if tests else text


def while_time_lasts(workloads: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Yield the workloads from all over their range, each with whether time is left to be thorough on it."""
    closes = time.monotonic() + _THOROUGH_S
    for done, workload in enumerate(spread_out(workloads)):
        yield workload, done < _FEWEST_WORKLOADS or time.monotonic() < closes


class ValidateStage:
    """Validates one candidate on a worker that has its baseline."""

    def __init__(
        self,
        problem: Problem,
        engine: Engine,
        worker: DeviceWorker,
        candidate: Candidate,
        found: Validation | None = None,
    ) -> None:
        """`found` is what the candidate has passed so far, and is added to."""
        assert worker.baseline is not None
        self._problem, self._engine, self._worker = problem, engine, worker
        self._candidate, self._base, self._traits = candidate, worker.baseline, problem.backend.traits
        self._found = found or Validation()
        self.workload: str | None = None  # the timed workload that `run` has reached; after a failure, the one at fault

    async def run(self, workloads: Sequence[str], fresh: bool = True, on_all: bool = False) -> Validation | Failure:
        """Give the candidate every check on these workloads, which come cheapest first.

        Without `fresh`, the check in a fresh process is left out. With `on_all`, every workload gets every test,
        however long that takes.
        """
        checking, found = self._traits.checking, self._found
        if self._traits.sampling.costly and not checking.verifies:
            return found
        try:
            for workload, has_time in while_time_lasts(workloads):
                self.workload = workload
                await self._check_again(workload, has_time or on_all)
                if has_time or on_all:
                    await self._check_thoroughly(workload)
            self.workload = None
            await self._check_further_workloads()
        except _Refused as refused:
            return refused.failure
        if fresh and (failure := await self.run_in_fresh_process(workloads[0])):
            return failure
        found.workloads = list(dict.fromkeys([*workloads, *found.workloads]))
        if checking.verifies and not found.has_outputs:
            found.is_blind = True
            found.notices.append(Notice(Kind.NOTHING_COMPARED))
        return found

    async def run_quickly(self, workloads: Sequence[str]) -> Validation | Failure:
        """Give a candidate that an earlier run validated the quick check alone, on the cases that the job names."""
        try:
            for workload, has_time in while_time_lasts(workloads):
                await self._check_further_case(workload, required=True)
                if has_time:
                    await self._note_blind_spots(workload)
            await self._check_further_workloads()
        except _Refused as refused:
            return refused.failure
        self._found.workloads[:0] = workloads
        return self._found

    async def run_as_alternative(self, workload: str) -> Failure | None:
        """Give a candidate that is reported beside the pick the further checks that cost least and find most."""
        try:
            for extra in (Extra.RESCALED, Extra.EDGES, *OUT_OF_RANGE):
                await self._check_extra(extra, workload)
        except _Refused as refused:
            return refused.failure
        return None

    async def test_the_baseline(self, workload: str) -> None:
        """Compare a validated candidate with the baseline on the derived cases, only to note the baseline's faults."""
        if not self._traits.checking.validates:
            return
        for extra in _DERIVED:
            with suppress(_Refused):
                await self._check_extra(extra, workload)

    async def run_untuned(self, workload: str, compares: bool, limit_s: float | None = None) -> Failure | None:
        """Check on a workload that was not tuned. Without `compares`, no right outputs are known for it."""
        try:
            outcome = await self._engine.check(self._worker, self._candidate, workload, limit_s, adopt=not compares)
            if isinstance(outcome, Passed) and compares and self._traits.checking.validates:
                await self._check_extra(Extra.EDGES, workload)
        except _Refused as refused:
            return refused.failure
        return outcome if isinstance(outcome, Failure) else None

    def _is_base(self, case: str) -> bool:
        """Return whether the candidate is itself the baseline on this case."""
        built = self._base.builds.get(self._problem.cases.workload(case).label)
        return (built if isinstance(built, Runnable) else self._base).config == self._candidate.config

    async def _check_again(self, workload: str, has_time: bool) -> None:
        quick = self._engine.seconds(self._candidate, workload) < _REPEATED_S and not self._traits.sampling.costly
        needs_jiggling = False
        for _ in range(_REPEATS if quick and has_time else 1):
            outcome = await self._engine.check(self._worker, self._candidate, workload)
            if isinstance(outcome, Failure):
                raise _Refused(failed_later(outcome))
            self._found.error = max(self._found.error, outcome.error)
            needs_jiggling |= outcome.needs_jiggling
        self._found.cases += 1
        if needs_jiggling:
            await self._check_jiggled(workload)

    async def _check_jiggled(self, case: str) -> None:
        """Raise unless the candidate is right on jiggled inputs. The reference judges, if it gives outputs for them."""
        outcome = await self._extra(Extra.JIGGLED, self._candidate, case)
        # Where the reference gives only some of the outputs, it cannot excuse a difference from the baseline.
        is_open = isinstance(outcome, Passed) or not self._problem.adopts
        changes = outcome.changes if is_open and isinstance(outcome, Passed | Disagreement) else {}
        if changed := self._changed_case(changes, case):
            limit_s = self._engine.hang_limit([self._candidate, self._base], case)
            outcome = await self._worker.check(self._candidate, changed, limit_s, adopt=self._problem.adopts)
        if isinstance(outcome, Disagreement):
            outcome = outcome.failure
        if isinstance(outcome, Failure):
            raise _Refused(naming_the_check(Extra.JIGGLED, self._engine.naming_the_case(outcome, case)))
        if outcome and (changed or not self._is_base(case)):  # it was compared with more than itself
            self._found.tests[Extra.JIGGLED.value] = None

    async def _note_blind_spots(self, workload: str) -> None:
        """Note whether the check would accept corrupted outputs on this workload."""
        if self._traits.checking.verifies and (spots := await self._worker.blind_spots(workload)) is not None:
            self._found.has_outputs = True
            self._found.is_blind |= bool(spots)
            self._found.notices += spots

    async def _check_thoroughly(self, workload: str) -> None:
        found = self._found
        found.thorough += 1
        await self._note_blind_spots(workload)
        if not self._traits.checking.validates:
            return
        found.tests["poison and guard zones"] = None
        derived = []
        for extra in (*_NO_EXCUSE, *_IN_RANGE, Extra.UNSEEN, Extra.EDGES, *OUT_OF_RANGE):
            if (passed := await self._check_extra(extra, workload)) and extra in _DERIVED:
                derived.append(passed)
        may_ignore_inputs = await self._may_ignore_its_inputs(workload, derived)
        measured = await self._measured(workload) if may_ignore_inputs or not found.accuracy else None
        found.accuracy = found.accuracy or (measured.accuracy if measured else {})
        for case in self._problem.cases.seeded(workload):
            if await self._check_further_case(case):
                found.tests["other seeds"] = None
                may_ignore_inputs = may_ignore_inputs and not _outputs_differ(measured, await self._measured(case))
        if may_ignore_inputs:
            found.is_blind = True
            found.notices.append(Notice(Kind.INPUTS_IGNORED))

    async def _may_ignore_its_inputs(self, workload: str, derived: Sequence[Passed]) -> bool:
        """Return whether every input has been changed, and no output with it."""
        if not derived or any(each.tells_apart for each in derived):
            return False
        if frozenset.intersection(*(each.unchanged for each in derived)):
            return False
        # Scrambling may break what a kernel can rightly assume, so a failure here is no fault. It only settles nothing.
        outcome = await self._extra(Extra.SCRAMBLED, self._candidate, workload)
        return not (isinstance(outcome, Passed) and outcome.tells_apart)

    async def _measured(self, case: str) -> Passed | None:
        """Check the candidate on a case once more, for its errors and a sample of the right outputs."""
        if isinstance(outcome := await self._extra(Extra.ACCURACY, self._candidate, case), Failure):
            raise _Refused(failed_later(outcome))
        return outcome if isinstance(outcome, Passed) else None

    async def _check_further_workloads(self) -> None:
        """Build for the workloads of `check_on`, and check on them."""
        further = self._problem.job.check_on
        for candidate in (self._candidate, self._base):
            if unbuilt := [each for each in further if each.label not in candidate.builds]:
                candidate.builds |= (await self._engine.builds.runnables(candidate.config, unbuilt))[0]
        for label in (each.label for each in further if not self._problem.breaks_a_rule(self._candidate.config, each)):
            if label not in self._found.workloads and await self._check_further_case(label):
                self._found.workloads.append(label)
                self._found.thorough += 1
                if self._traits.checking.validates:
                    await self._check_extra(Extra.EDGES, label)

    async def _check_further_case(self, case: str, required: bool = False) -> bool:
        """Give the candidate the quick check on a case, and return whether its values were compared.

        If the case does not fit in memory, or the baseline fails on it, that is a notice unless the case is `required`.
        """
        try:
            outcome = await self._engine.check(self._worker, self._candidate, case)
        except OutOfMemory:
            if required:
                raise
            self._found.notices.append(Notice(Kind.NO_ROOM_FOR_CASE, case=case))
            return False
        except BaselineFails:
            if required:
                raise
            if failure := await self.run_untuned(case, compares=False):
                raise _Refused(failure) from None
            self._found.notices.append(Notice(Kind.CASE_UNCOMPARED, case=case))
            return False
        if isinstance(outcome, Failure):
            raise _Refused(outcome)
        if outcome.needs_jiggling:
            await self._check_jiggled(case)
        self._found.cases += 1
        return True

    async def _check_extra(self, extra: Extra, case: str) -> Passed | None:
        """Make one further check, and raise if the candidate fails. Return None if the check settles nothing."""
        derived = extra in _DERIVED
        refutation = self._base.refuted.get((case, extra))
        if refutation and self._is_base(case):
            raise _Refused(naming_the_check(extra, refutation.failure))
        if (derived or extra is Extra.UNSEEN) and self._is_base(case):  # it would be compared with itself
            return None
        outcome = await self._extra(extra, self._candidate, case)
        if refutation and isinstance(outcome, Passed):  # it agrees with the baseline where that is wrong
            outcome = await self._confirmed(refutation, self._candidate, case) or outcome
        elif isinstance(outcome, Disagreement):
            outcome = await self._ask_the_reference(extra, outcome, case)
        elif isinstance(outcome, Failure) and extra not in _NO_EXCUSE and await self._base_fails(extra, case):
            if extra is Extra.EDGES:
                kind = Kind.BASELINE_STRAYS if self._is_base(case) else Kind.BOTH_STRAY
                self._found.notices.append(Notice(kind, check=extra.value, detail=outcome.detail))
            return None
        if isinstance(outcome, Passed):
            self._found.tests[extra.value] = None
            self._found.cases += derived
        elif outcome is not None:
            raise _Refused(naming_the_check(extra, outcome))
        return outcome

    async def _extra(self, extra: Extra, candidate: Candidate, case: str) -> Passed | Failure | Disagreement | None:
        limit_s = self._engine.hang_limit([candidate, self._base], case)
        return await self._engine.with_retry(
            self._worker, candidate, case, limit_s, lambda: self._worker.check_extra(extra, candidate, case, limit_s)
        )

    async def _base_fails(self, extra: Extra, case: str) -> bool:
        if self._is_base(case):
            return True
        built = self._base.builds[self._problem.cases.workload(case).label]
        return not isinstance(built, Failure) and isinstance(await self._extra(extra, self._base, case), Failure)

    async def _ask_the_reference(
        self, extra: Extra, disagreement: Disagreement, workload: str
    ) -> Passed | Failure | None:
        """Settle who is wrong where the candidate and the baseline differ on a derived case.

        If both are wrong on inputs within the range, the case breaks the kernel's assumptions, and None is returned.
        """
        failure = self._engine.naming_the_case(disagreement.failure, workload)
        if not (verdicts := disagreement.verdicts or await self._verdicts_on(disagreement.changes, workload)):
            return failure
        ours, theirs = verdicts
        if isinstance(ours, Failure):
            return failure if isinstance(theirs, Passed) or extra in OUT_OF_RANGE else None
        if isinstance(theirs, Failure):
            suspicion = Disagreement(self._engine.naming_the_case(theirs, workload), disagreement.changes)
            if (workload, extra) not in self._base.refuted and await self._confirmed(suspicion, self._base, workload):
                self._base.refuted[workload, extra] = suspicion
        elif self._problem.adopts:  # they differ in an output that the reference does not give
            return failure
        return replace(ours, tells_apart=True)

    async def _confirmed(self, fault: Disagreement, candidate: Candidate, workload: str) -> Failure | None:
        """Return the failure of a candidate that seems to have a fault on a derived case, unless it passes after all.

        It is checked in a fresh process, since another config may have damaged this one. Where only the runner holds
        the reference, that cannot be done, and the fault stands.
        """
        if not (case := self._changed_case(fault.changes, workload)):
            return fault.failure
        await self._worker.restart()
        limit_s = self._engine.hang_limit([candidate, self._base], workload)
        outcome = await self._worker.check(candidate, case, limit_s, adopt=self._problem.adopts)
        return self._engine.naming_the_case(outcome, workload) if isinstance(outcome, Failure) else None

    def _changed_case(self, changes: Mapping[str, Change], workload: str) -> str | None:
        """Return the name of a case with these changes to its inputs, if the reference gives outputs for it."""
        return self._problem.cases.changed(workload, changes) if self._problem.job.reference and changes else None

    async def _verdicts_on(self, changes: Mapping[str, Change], workload: str) -> list[Passed | Failure]:
        """Check the candidate and the baseline against the reference on other inputs, if it gives outputs for those."""
        problem, pair = self._problem, [self._candidate, self._base]
        if not (case := self._changed_case(changes, workload)):
            return []
        limit_s = self._engine.hang_limit(pair, workload)
        return [await self._worker.check(each, case, limit_s, adopt=problem.adopts) for each in pair]

    async def run_in_fresh_process(self, workload: str) -> Failure | None:
        """Run the candidate before any other, and first on other inputs, so that it can borrow and remember nothing."""
        if not self._traits.checking.validates or self._traits.hosting.in_process:
            return None
        worker, candidate = self._worker, self._candidate
        limit_s = self._engine.hang_limit([candidate, self._base], workload)

        async def check() -> Passed | Failure:
            await worker.restart()
            if isinstance(await worker.check_extra(Extra.OTHER_FIRST, candidate, workload, limit_s), Failure):
                await worker.restart()  # those inputs may break what the kernel assumes
            outcome = await worker.check(candidate, workload, limit_s, adopt=True)
            if isinstance(outcome, Passed) and self._problem.adopts and not self._is_base(workload):
                return await worker.check_against_adopted(self._base, workload, limit_s)
            return outcome

        if isinstance(outcome := await self._engine.with_retry(worker, candidate, workload, limit_s, check), Failure):
            return replace(outcome, detail=f"in {_FRESH}, after {Extra.OTHER_FIRST}, {outcome.detail}")
        self._found.tests[_FRESH] = None
        return None


def _outputs_differ(one: Passed | None, other: Passed | None) -> bool:
    """Return whether the right outputs of two cases clearly differ. If either was not measured, they may."""
    if not (one and other):
        return True
    for name, (rtol, values) in one.samples.items():
        ours, theirs = np.nan_to_num(values), np.nan_to_num(other.samples.get(name, (0, ()))[1])
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, 4 * rtol, 4 * rtol * np.abs(ours).mean()):
            return True
    return False


def naming_the_check(extra: Extra, failure: Failure) -> Failure:
    """Return the failure of a further check, with that check named."""
    if extra in OUT_OF_RANGE:
        return Failure(failure.status, f"with {_IN_FAILURES.get(extra, extra)}, {failure.detail} {_STATE_THE_RANGE}")
    if extra is Extra.JIGGLED:
        return Failure(failure.status, f"{_LARGE_ERRORS} But with {extra}, {failure.detail}")
    if extra is Extra.UNSEEN:
        return failure
    said = f"{'in' if extra is Extra.TIMED else 'with'} {extra}, {failure.detail}"
    if extra is Extra.EDGES and failure.status is Status.CRASHED:
        return Failure(Status.OUT_OF_BOUNDS, f"it reaches outside its arrays: {said}")
    return replace(failure, detail=said)


def failed_later(failure: Failure) -> Failure:
    """Return the failure of a check that the candidate had passed before."""
    status = Status.UNSTABLE if failure.status is Status.WRONG else failure.status
    detail = f"it passed its first check, but not a later one: {failure.detail}"
    return replace(failure, status=status, detail=detail, cause=None)
