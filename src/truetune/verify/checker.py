"""Judging a candidate by what two launches on poisoned memory leave behind."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from truetune.core.arguments import GRADIENT, Role
from truetune.core.backend import Passed
from truetune.core.memory import Change, Limit, Memory, Probe, Region, Tally, Test
from truetune.core.notices import Kind, Notice
from truetune.core.trial import OVERDUE, CandidateError, Failure, Status
from truetune.verify import findings
from truetune.verify.arrays import Arrays, Grown, Moved, afterwards_unless_fatal
from truetune.verify.buffer import PASSES, POISON, Buffer
from truetune.verify.changes import Input
from truetune.verify.chunks import copy_of, digest_of
from truetune.verify.comparison import Comparison, Difference
from truetune.verify.samples import sample_of
from truetune.verify.scales import JIGGLES, MORE_JIGGLES, bytes_for_scales, may_be_off_by_chance, measure_scales
from truetune.verify.spec import Spec
from truetune.verify.weaknesses import blind_spot, is_constant
from truetune.verify.yardsticks import BaselineRuns, Yardsticks, can_have_yardstick, find_yardsticks

TimedLaunch = Callable[[float], float]  # runs the candidate to its end within a limit, and returns its seconds

_DERIVED_SLACK = 4  # a derived case may be worse conditioned than the user's, and is there to show gross errors
_MOST_DERIVED_RTOL = 0.25  # the slack widens no tolerance beyond this
_MOST_FOR_ACCURACY = 64 << 20  # bytes of a case whose baseline is widened only to report both sides' errors


class Checker(Arrays):
    """Checks launches on one case. It keeps the right outputs, and what it has learnt of their scales and errors."""

    def __init__(
        self,
        memory: Memory,
        specs: Sequence[Spec],
        compare: Callable[..., Any] | None = None,
        original: "Checker | None" = None,
        changes: Mapping[str, Change] = {},
    ) -> None:
        super().__init__(memory, specs, original, changes)
        self._compare = compare
        self._comparison = Comparison(memory, list(self.buffers.values()), compare, lenient=original is not None)
        self._jiggles = 0  # with which the scales were measured
        self._has_yardsticks = self._has_raised_bounds = False
        self._digests: list[tuple[Region, str]] = []  # of first and right values, which a stray write could damage
        self._wrong_pass = 0
        self.has_adopted_a_reference = False
        self.baseline: BaselineRuns | None = original.baseline if original else None  # of the candidate being checked
        self._note_right_outputs([each for each in self.outputs if each.spec.expected is not None])

    def allow(self, rtol: float, drift: float = 0.0) -> None:
        """Loosen the float outputs that have no tolerance of their own to that of a kernel's coarsest arithmetic."""
        for buffer in self.outputs:
            if buffer.spec.tolerance is None and buffer.dtype.tolerance:
                buffer.rtol, buffer.drift = max(buffer.dtype.tolerance, rtol), drift

    @contextmanager
    def derived(self, changes: Mapping[Input, Change]) -> Iterator["Checker"]:
        """Give the checker of a case with changed inputs at the same addresses. It must adopt its right outputs."""
        specs = [replace(each.spec, expected=None) for each in self.buffers.values()]
        with ExitStack() as stack:
            for each in changes:
                stack.enter_context(each.buffer.backed_up())
            by_name = {each.buffer.spec.name: change for each, change in changes.items()}
            touched = [e for e in self.passed if not (e.pool and e.role is Role.IN) or e.spec.name in by_name]
            stack.enter_context(afterwards_unless_fatal(lambda: self._repair(touched)))
            checker = Checker(self._memory, specs, self._compare, self, by_name)
            checker.settle = self.settle
            are_larger = any(change.factor > 1 for change in changes.values())
            for ours, theirs in zip(self.outputs, checker.outputs, strict=True):
                if ours.dtype.kind == "f" and (ours.rtol or ours.atol):  # an exact comparison stays exact
                    slack = min(_DERIVED_SLACK * max(ours.rtol, ours.dtype.tolerance), _MOST_DERIVED_RTOL)
                    theirs.has_own_atol = False
                    theirs.is_judged_by_its_largest = are_larger and ours.name.startswith(GRADIENT)
                    theirs.rtol = max(ours.rtol, slack)
            yield checker

    def differs_from(self, other: "Checker") -> bool:
        """Return whether this derived case's right outputs would be clearly wrong for the case that it came from."""
        for ours, theirs in zip(self.outputs, other.outputs, strict=True):
            if ours.size != theirs.size:
                return True
            squares = theirs.finite_squares() if theirs.dtype.kind == "f" else Tally(1, 0)
            limit = Limit(ours.rtol, theirs.atol + ours.rtol * math.sqrt(squares.value / max(squares.count, 1)))
            probe = theirs.error_probe(ours.expected[0], theirs.expected[0], theirs.untouched(0))
            if self._memory.scan([probe._replace(limit=limit)])[0].count:
                return True
        return False

    def check(
        self, launch: TimedLaunch, limit_s: float, adopt: bool = False, setup_s: float = 0, measures: bool = False
    ) -> Passed | Failure:
        """Launch a candidate and judge it. With `adopt`, its outputs become the right ones where no reference gave any.

        With `measures`, a candidate that passes also gets its accuracy measured.
        """
        if adopt and any(buffer.spec.expected is None for buffer in self.outputs):
            self._forget_scales()
            for buffer in self.outputs:
                buffer.exact = None  # it may be of another baseline
        for buffer in self.outputs:
            if adopt or buffer.unwritten == "in data":
                buffer.unwritten = None
        self._comparison.is_swapped = bool(self.baseline and self.baseline.is_swapped and not adopt)
        bounded, scaling = _with_time_limits(launch, limit_s, setup_s), (self._jiggles, self._has_raised_bounds)
        with self.backed_up(self.outputs if adopt else ()):
            outcome = self._outcome(bounded, adopt)
        if measures and isinstance(outcome, Passed):
            outcome = self._with_accuracy(outcome, bounded)
        self.settle()
        for buffer in self.outputs:
            buffer.let_go()
        if isinstance(outcome, Failure):
            self.repair()
            if outcome.status is Status.OUT_OF_BOUNDS and self._are_copies_damaged():
                raise CandidateError(outcome, fatal=True)
            if scaling != (self._jiggles, self._has_raised_bounds):  # one that fails may not set them for the others
                self._forget_scales()
        elif adopt:
            self._note_right_outputs(self.outputs)
        return outcome

    def _outcome(self, launch: Callable[[], float], adopt: bool) -> Passed | Failure:
        self._trusted = [each.spec.name for each in self.outputs] if adopt else []
        while True:
            try:
                return self._judge(launch, adopt)
            except Grown:
                self._forget_scales()
            except Moved:
                self._forget_scales()
                raise
            except CandidateError as error:
                if error.fatal:
                    raise
                return error.failure

    def _judge(self, launch: Callable[[], float], adopt: bool) -> Passed | Failure:
        # Telling one kind of fault from another needs room to keep the outputs of an earlier launch.
        can_keep = self.has_room(sum(each.size for each in self.outputs))
        seconds, wrong = self._two_passes(launch, adopt, can_keep)
        if can_keep and wrong and self._leave_out_unwritten(adopt):
            adopt = False
            _, wrong = self._two_passes(launch, adopt, can_keep)
        if can_keep and (wrong or self._compare) and (unwritten := self._unwritten()):
            return unwritten
        if wrong:
            wrong, has_recurred = self._judged_again(launch, adopt, can_keep, wrong)
            if wrong and not has_recurred:
                return findings.unstable(wrong[1])
        if not wrong:
            return Passed(min(seconds), seconds[0], self._comparison.worst, self._has_raised_bounds)
        if not can_keep:
            return self._refusal(wrong)
        return self._other_coverage() or self._diagnose(launch, wrong)

    def _judged_again(
        self, launch: Callable[[], float], adopt: bool, can_keep: bool, wrong: Difference
    ) -> tuple[Difference | None, bool]:
        """Judge a wrong output again after each step that makes its limits more exact.

        Return what is still wrong, and whether it was wrong in the latest launches. An intermittent fault may not show
        again, so the output that was wrong at first is kept, and must pass too.
        """
        buffer, pass_ = wrong[0], self._wrong_pass
        suspect = copy_of(self._memory, buffer.data if pass_ else buffer.earlier) if can_keep else None
        found: Difference | None = wrong
        has_recurred = True
        for refine in (self._measure_scales, self._find_yardsticks, self._measure_finely, self._raise_bounds):
            if not (found and refine(launch)):
                continue
            _, found = self._two_passes(launch, adopt, can_keep)
            has_recurred = found is not None
            if not has_recurred and suspect:
                self._comparison.pass_ = pass_
                found = self._comparison.first_difference([(buffer, suspect, buffer.expected[pass_])])
            elif not has_recurred and buffer.dtype.kind != "f":  # the wrong integers could not be kept
                found = wrong
        return found, has_recurred

    def _refusal(self, wrong: Difference) -> Failure:
        """Return the failure of an output that is steadily wrong, with the errors that it has now."""
        buffer, said = wrong
        if self._compare or buffer.layout.record is not None or self._original:
            return Failure(Status.WRONG, said)
        accuracy, explanation = self._comparison.accuracy(buffer, buffer.data, self._against(buffer), is_refused=True)
        return Failure(Status.WRONG, said + explanation, accuracy={buffer.name: accuracy})

    def _against(self, buffer: Buffer) -> str:
        return "the reference" if buffer.spec.expected is not None or self.has_adopted_a_reference else "the baseline"

    def _with_accuracy(self, passed: Passed, launch: Callable[[], float]) -> Passed:
        is_small = sum(each.spec.size for each in self.buffers.values()) <= _MOST_FOR_ACCURACY
        floats = [each for each in self.outputs if each.dtype.kind == "f"]
        if is_small and self.baseline and any(can_have_yardstick(each, self.baseline) for each in floats):
            self._measure_scales(launch)  # errors near zero mean nothing without them
            self._find_yardsticks(launch)
            self._run(launch, 0)
        judged = [each for each in self.outputs if each.size and each.layout.record is None]
        accuracy = {e.name: self._comparison.accuracy(e, e.data, self._against(e), is_refused=False)[0] for e in judged}
        samples = {e.name: (e.rtol, sample_of(self._memory, e.expected[0], e.dtype).tolist()[:256]) for e in judged}
        return replace(passed, accuracy=accuracy, samples=samples)

    def _leave_out_unwritten(self, adopt: bool) -> bool:
        """Find what the baseline returns without having written it. Return whether there is any such element."""
        if not (adopt or self._comparison.is_swapped):
            return False
        returned = [each for each in self.outputs if each.spec.returned and each.spec.expected is None]
        tallies = self._memory.scan([each.kept_probe() for each in returned])
        for buffer, tally in zip(returned, tallies, strict=True):
            if tally.count:
                buffer.unwritten = "in expected" if adopt else "in data"
                if adopt:
                    self._memory.copy(buffer.expected[0], buffer.data)
                self.notices.append(Notice(Kind.PARTLY_WRITTEN, count=tally.count, name=buffer.name))
        return any(tally.count for tally in tallies)

    def _two_passes(
        self, launch: Callable[[], float], adopt: bool, can_keep: bool
    ) -> tuple[list[float], Difference | None]:
        """Launch once on each poison, and return the seconds and the first difference.

        If there is a difference and `can_keep` is set, the first pass's outputs end up in each buffer's `earlier`.
        """

        def run(pass_: int) -> float:
            seconds = self._run(launch, pass_)
            if adopt:
                for buffer in self.outputs:
                    buffer.adopt(pass_)
            return seconds

        seconds = [run(0)]
        self._comparison.worst = 0.0
        wrong = self._difference([(each, each.expected[0]) for each in self.outputs])
        first_bits = self._bits()
        self._wrong_pass = 0 if wrong else 1
        is_kept = can_keep and bool(wrong or self._compare)
        if is_kept:
            self._keep_outputs()
        seconds.append(run(1))
        if not wrong and (first_bits is None or first_bits != self._bits()):
            wrong = self._difference([(each, each.expected[1]) for each in self.outputs])
        if wrong and can_keep and not is_kept:  # the first pass was right
            for buffer in self.outputs:
                self._memory.copy(buffer.earlier, buffer.expected[0])
        return seconds, wrong

    def _bits(self) -> list[str] | None:
        """Return the outputs' digests if they are on the host. A second pass with equal ones needs no comparing."""
        if not self._memory.on_host or any(each.expected[0] is not each.expected[1] for each in self.outputs):
            return None
        return [digest_of(self._memory, each.data) for each in self.outputs]

    def _measure_scales(self, launch: Callable[[], float], jiggles: int = JIGGLES) -> bool:
        """Measure the scales if they may yet change a verdict, and return whether that was done.

        This waits until an output is wrong, since many kernels pass on relative error alone.
        """
        scaled = [each for each in self.outputs if each.dtype.kind == "f" and each.size and not each.has_own_atol]
        if self._jiggles >= jiggles or not scaled or self._comparison.is_users:
            return False

        def run(change: Callable[[], None]) -> None:
            self._prepare(0)
            change()
            launch()
            self.collect()

        self._forget_scales()
        self._jiggles = jiggles
        inputs = self._inputs if self.has_room(bytes_for_scales(scaled)) else []
        with self.backed_up([each.buffer for each in inputs if each.is_float]):
            try:
                measure_scales([e for e in inputs if not e.buffer.pool or e.buffer.pool.source], scaled, run, jiggles)
            except CandidateError as error:  # a jiggle may break what it assumes, such as a positive definite matrix
                if error.fatal:
                    raise
                measure_scales([], scaled, run, jiggles)
            self.settle()
            self.repair()
        return True

    def _find_yardsticks(self, launch: Callable[[], float]) -> bool:
        """Measure the baseline's own errors, if they may yet change a verdict. Return whether that was tried."""
        if self._has_yardsticks or not self.baseline or self._compare:
            return False
        outputs = [each for each in self.outputs if can_have_yardstick(each, self.baseline)]
        if not outputs:
            return False
        self._has_yardsticks = True
        buffers = list(self.buffers.values())
        try:
            found = find_yardsticks(outputs, buffers, self.baseline, lambda: self._prepare(0), self.collect)
        except CandidateError as error:  # with a reference, the baseline need not be able to run this case
            if error.fatal:
                raise
            found = Yardsticks()
        self.settle()
        self.repair()
        is_lenient = self._original is not None
        found.floats = {buffer: replace(each, is_lenient=is_lenient) for buffer, each in found.floats.items()}
        self._comparison.yardsticks = found
        return True

    def _measure_finely(self, launch: Callable[[], float]) -> bool:
        """Measure the scales with more jiggles, if that may change a verdict. Return whether it was done."""
        if not (any(map(may_be_off_by_chance, self.outputs)) and self._measure_scales(launch, MORE_JIGGLES)):
            return False
        self._find_yardsticks(launch)
        return True

    def _raise_bounds(self, launch: Callable[[], float]) -> bool:
        """Let scales excuse more in the outputs that are mostly cancellation. Return whether there are any."""
        if not (outputs := [each for each in self.outputs if each.raised_bound > each.scale.highest]):
            return False
        for buffer in outputs:
            buffer.scale = buffer.scale._replace(highest=buffer.raised_bound)
        self._has_raised_bounds = True
        self._forget_yardsticks()
        self._find_yardsticks(launch)
        return True

    def _forget_yardsticks(self) -> None:
        """Errors are shares of the scales, so they must be measured again when those change."""
        self._has_yardsticks, self._comparison.yardsticks = False, Yardsticks()

    def _forget_scales(self) -> None:
        self._jiggles, self._has_raised_bounds = 0, False
        self._forget_yardsticks()
        for buffer in self.outputs:
            buffer.scale, buffer.raised_bound = Limit(), 0.0

    def _prepare(self, pass_: int) -> None:
        self._comparison.pass_ = pass_
        super()._prepare(pass_)

    def _keep_outputs(self) -> None:
        for buffer in self.outputs:
            self._memory.copy(buffer.earlier, buffer.data)

    def _difference(self, wanted: Sequence[tuple[Buffer, Region]]) -> Difference | None:
        return self._comparison.first_difference([(buffer, buffer.data, want) for buffer, want in wanted])

    def judge_at_once(self, timed_launch: Callable[[], object], launch: Callable[[], float]) -> Failure | None:
        """Judge what the outputs hold the moment that a timed launch ends, before any thread can finish its work."""
        self._comparison.is_swapped = False
        self._prepare(0)
        timed_launch()
        self._keep_outputs()
        wrong = self._comparison.first_difference([(each, each.earlier, each.expected[0]) for each in self.outputs])
        if wrong and (self._measure_scales(launch) or self._find_yardsticks(launch) or self._raise_bounds(launch)):
            return self.judge_at_once(timed_launch, launch)
        for buffer in self.outputs:
            buffer.let_go()
        return Failure(Status.WRONG, wrong[1]) if wrong else None

    def blind_spots(self) -> list[Notice] | None:
        """Corrupt each output that the user's own tolerance or comparison judges, and say which would still pass."""
        judged = [each for each in self.outputs if each.size and not (each.unwritten and _is_all_unwritten(each))]
        if not judged:
            return None
        doubted = [each for each in judged if self._compare or each.spec.tolerance or each.rtol >= 1]
        return [spot for buffer in doubted if (spot := blind_spot(buffer, self._comparison))]

    def _unwritten(self) -> Failure | None:
        """Recognise an output that must be written whole, and has elements that kept their poison in both passes."""
        whole = [
            buffer
            for buffer in self.outputs
            if buffer.role is Role.OUT and not buffer.spec.partial and not buffer.unwritten
        ]
        tallies = self._memory.scan([buffer.kept_probe() for buffer in whole])
        for buffer, tally in zip(whole, tallies, strict=True):
            if tally.count and buffer.layout.record is not None:
                tally = buffer.kept_records()
            if tally.count:
                return findings.unwritten(buffer, tally)
        return None

    def _other_coverage(self) -> Failure | None:
        """Recognise a candidate that differs from the adopted one only in how much of the outputs it writes."""
        if not all(buffer.spec.partial for buffer in self.outputs):
            return None
        sides = [
            (buffer, got, buffer.expected[pass_], buffer.before(pass_))
            for buffer in self.outputs
            for pass_, got in zip(PASSES, (buffer.earlier, buffer.data), strict=True)
        ]
        overall = self._memory.scan([buffer.error_probe(got, want) for buffer, got, want, _ in sides])
        side, tally = max(zip(sides, overall, strict=True), key=lambda each: each[1].count)
        if not tally.count:  # only the output as a whole is off
            return None
        for by_adopted in (False, True):
            # Skip what the candidate left unwritten, and in the second turn what the adopted config did.
            probes = [b.error_probe(got, want, (want if by_adopted else got, old)) for b, got, want, old in sides]
            if not any(each.count for each in self._memory.scan(probes)):
                return findings.covers_less(side[0], tally, by_adopted)
        return None

    def _diagnose(self, launch: Callable[[], float], wrong: Difference) -> Failure:
        """Tell a steady error from one that varies by itself, and from one that varies with the poison."""
        earlier = [(buffer, buffer.earlier) for buffer in self.outputs]
        comparable = [pair for pair in earlier if pair[0].expected[0] is pair[0].expected[1]]
        between_passes = self._difference(comparable)
        if not between_passes and len(comparable) == len(earlier):
            return self._refusal(wrong)
        self._run(launch, 0)
        if again := self._difference(earlier):
            return findings.unstable(again[1])
        self._run(launch, 1)
        if between_passes and not self._difference(comparable):
            return findings.unstable(between_passes[1])
        self._keep_outputs()
        self._run(launch, 1)
        if again := self._difference(earlier):
            return findings.unstable(again[1])
        return findings.reads_poison(between_passes[0], wrong[1]) if between_passes else self._refusal(wrong)

    def _note_right_outputs(self, outputs: Sequence[Buffer]) -> None:
        """Warn of right outputs that are constant, and take the digests that `_are_copies_damaged` compares."""
        if self._original:
            return
        self.notices += [Notice(Kind.CONSTANT_OUTPUT, name=each.name) for each in outputs if is_constant(each)]
        copies = [each.initial for each in self.passed if not (each.pool or each.spec.borrowed)]
        copies += [each.expected[0] for each in outputs if not each.spec.partial]
        self._digests = [(each, digest_of(self._memory, each)) for each in copies if each]

    def _are_copies_damaged(self) -> bool:
        return any(digest_of(self._memory, region) != digest for region, digest in self._digests)


def _with_time_limits(launch: TimedLaunch, limit_s: float, setup_s: float) -> Callable[[], float]:
    """Return a launch that times out if its first two runs both take over `limit_s`. Later hiccups do not count."""
    taken: list[float] = []

    def bounded() -> float:
        is_last_chance = len(taken) == 1 and taken[0] > limit_s
        if not taken:
            taken.append(launch(limit_s + setup_s))
        else:
            taken.append(launch(limit_s if is_last_chance else 4 * limit_s + 1))
        if is_last_chance and taken[1] > limit_s:
            raise CandidateError(OVERDUE)
        return taken[-1]

    return bounded


def _is_all_unwritten(buffer: Buffer) -> bool:
    return not buffer.memory.scan([Probe(Test.CHANGED, buffer.dtype, buffer.expected[0], POISON[1])])[0].count
