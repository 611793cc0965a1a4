"""Judging a variant by what two launches on poisoned memory leave behind."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from truetune.core.arguments import Case, Role
from truetune.core.backend import Passed
from truetune.core.memory import Memory, Region
from truetune.core.trial import CandidateError, Failure, Status
from truetune.verify import findings, records
from truetune.verify.buffer import PASSES, Buffer, Spec
from truetune.verify.tolerance import objection
from truetune.verify.values import as_array

TimedLaunch = Callable[[float], float]  # runs the variant to its end within a limit, and returns its seconds
_Difference = tuple[Buffer, str]


class Checker:
    """Owns the arrays that variants run on. The arrays it was made from are never written."""

    def __init__(self, memory: Memory, specs: Sequence[Spec], compare: Callable[[Any, Any], Any] | None = None) -> None:
        self._memory, self._compare = memory, compare
        self.buffers = {spec.name: Buffer(memory, spec, index) for index, spec in enumerate(specs)}
        self._inputs = [buffer for buffer in self.buffers.values() if buffer.role is Role.IN]
        self._outputs = [buffer for buffer in self.buffers.values() if buffer.role.is_output]
        self._changing = [buffer for buffer in self.buffers.values() if buffer.role in (Role.IN_OUT, Role.SCRATCH)]
        self._worst, self._pass = 0.0, 0
        self.settle: Callable[[], object] = lambda: None  # runs once the outputs of a launch are no longer needed
        self.warnings: list[str] = []
        self._warn_of_constants()

    @classmethod
    def for_case(cls, memory: Memory, case: Case) -> Self:
        specs = [
            Spec(array.name, array.role, array.layout, array.data, array.expected, case.tolerances.get(array.name))
            for array in case.arrays
            if array.role is not Role.CONSTANT
        ]
        return cls(memory, specs, case.compare)

    def allow(self, rtol: float) -> None:
        """Loosen the float outputs that have no tolerance of their own to that of a kernel's coarsest arithmetic."""
        for buffer in self._outputs:
            loosened = max(buffer.dtype.tolerance, rtol)
            if buffer.spec.tolerance is None and buffer.dtype.kind == "f" and loosened != buffer.rtol:
                buffer.rtol, buffer.atol = loosened, buffer.atol * loosened / buffer.rtol

    def restore(self) -> None:
        """Put back what a launch changes and the next one reads."""
        for buffer in self._changing:
            buffer.restore()

    def repair(self, thoroughly: bool = False) -> None:
        """Undo whatever a launch that went wrong may have written."""
        for buffer in self.buffers.values():
            buffer.repair(thoroughly)

    def check(self, launch: TimedLaunch, limit_s: float, adopt: bool = False) -> Passed | Failure:
        """`limit_s` is for the first launch. A variant that kept to it is not cut off for a later hiccup."""
        limits = iter([limit_s])
        try:
            outcome = self._judge(lambda: launch(next(limits, 4 * limit_s + 1)), adopt)
        except CandidateError as error:
            if error.fatal:
                raise
            outcome = error.failure
        self.settle()
        if isinstance(outcome, Failure):
            self.repair(thoroughly=outcome.status is Status.OUT_OF_BOUNDS)
        elif adopt:
            self._warn_of_constants()
        return outcome

    def _judge(self, launch: Callable[[], float], adopt: bool) -> Passed | Failure:
        self._worst, seconds, wrong = 0.0, [], None
        for pass_ in PASSES:
            if pass_:
                self._keep_outputs()
            seconds.append(self._run(launch, pass_))
            for buffer in self._outputs if adopt else ():
                buffer.adopt(pass_)
            found = self._difference([(buffer, buffer.expected[pass_]) for buffer in self._outputs])
            wrong = wrong or found
        if (wrong or self._compare) and (unwritten := self._unwritten()):
            return unwritten
        if wrong:
            return self._other_coverage() or self._diagnose(launch, wrong)
        return Passed(min(seconds), seconds[0], self._worst)

    def _run(self, launch: Callable[[], float], pass_: int) -> float:
        self.settle()
        self._pass = pass_
        buffers = list(self.buffers.values())
        for buffer in buffers:
            buffer.prepare(pass_)
        seconds = launch()
        probes = [probe for buffer in buffers for probe in buffer.guard_probes(pass_)]
        tallies = self._memory.scan(probes + [buffer.change_probe() for buffer in self._inputs])
        for index, tally in enumerate(tallies):
            if tally.count and index < len(probes):
                raise CandidateError(findings.out_of_bounds(buffers[index // 2], bool(index % 2), tally))
            if tally.count:
                raise CandidateError(findings.modified_input(self._inputs[index - len(probes)], tally))
        return seconds

    def _keep_outputs(self) -> None:
        for buffer in self._outputs:
            self._memory.copy(buffer.earlier, buffer.data)

    def _difference(self, wanted: Sequence[tuple[Buffer, Region]]) -> _Difference | None:
        """Describe the first output that does not hold what is wanted."""
        if self._compare:
            return next(((b, said) for b, want in wanted if (said := self._objection(self._compare, b, want))), None)
        tallies = self._memory.scan([buffer.error_probe(buffer.data, want) for buffer, want in wanted])
        for (buffer, want), tally in zip(wanted, tallies, strict=True):
            if not tally.count:
                self._worst = max(self._worst, tally.value)
            elif buffer.layout.record is not None:
                if said := self._field_difference(buffer, want):
                    return buffer, said
            elif not buffer.splits_same_total(want, self._pass):
                return buffer, findings.difference(buffer, tally, buffer.data, want)
        return None

    def _field_difference(self, buffer: Buffer, want: Region) -> str:
        sides = self._memory.download(buffer.data), self._memory.download(want)
        for field, got, right, share in records.errors(buffer.layout.record, *sides, buffer.spec.tolerance):
            if (share > 1).any():
                return findings.field_difference(buffer, field, got, right, share > 1)
            self._worst = max(self._worst, float(share.max()))
        return ""

    def _objection(self, compare: Callable[[Any, Any], Any], buffer: Buffer, want: Region) -> str | None:
        actual, expected = (as_array(self._memory.download(side), buffer.layout) for side in (buffer.data, want))
        return objection(compare, actual, expected, buffer.name)

    def _unwritten(self) -> Failure | None:
        whole = [buffer for buffer in self._outputs if buffer.role is Role.OUT and not buffer.spec.partial]
        tallies = self._memory.scan([buffer.kept_probe() for buffer in whole])
        for buffer, tally in zip(whole, tallies, strict=True):
            if tally.count and buffer.layout.record is not None:
                tally = buffer.kept_records()
            if tally.count:
                return findings.unwritten(buffer, tally)
        return None

    def _other_coverage(self) -> Failure | None:
        """Recognise a variant that differs from the adopted one only in how much of the outputs it writes."""
        if not all(buffer.spec.partial for buffer in self._outputs):
            return None
        sides = [
            (buffer, got, buffer.expected[pass_], buffer.before(pass_))
            for buffer in self._outputs
            for pass_, got in zip(PASSES, (buffer.earlier, buffer.data), strict=True)
        ]
        overall = self._memory.scan([buffer.error_probe(got, want) for buffer, got, want, _ in sides])
        side, tally = max(zip(sides, overall, strict=True), key=lambda each: each[1].count)
        for by_adopted in (False, True):
            probes = [b.error_probe(got, want, (want if by_adopted else got, old)) for b, got, want, old in sides]
            if not any(each.count for each in self._memory.scan(probes)):
                return findings.covers_less(side[0], tally, by_adopted)
        return None

    def _diagnose(self, launch: Callable[[], float], wrong: _Difference) -> Failure:
        """Tell a steady error from one that varies by itself, and from one that varies with the poison."""
        earlier = [(buffer, buffer.earlier) for buffer in self._outputs]
        comparable = [pair for pair in earlier if pair[0].expected[0] is pair[0].expected[1]]
        between_passes = self._difference(comparable)
        if not between_passes and len(comparable) == len(earlier):
            return Failure(Status.WRONG, wrong[1])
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
        return findings.reads_poison(between_passes[0], wrong[1]) if between_passes else Failure(Status.WRONG, wrong[1])

    def _warn_of_constants(self) -> None:
        for buffer in self._outputs:
            data, size = buffer.on_host, buffer.layout.itemsize
            if data is not None and len(data) > size:
                rows = data.reshape(-1, size)
                if (rows[:64] == rows[0]).all() and (rows == rows[0]).all():
                    self.warnings.append(findings.constant(buffer))
