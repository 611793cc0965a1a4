"""Judging a candidate by what two launches on poisoned memory leave behind."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from truetune.core.arguments import Array, Case, Role
from truetune.core.backend import Passed
from truetune.core.errors import InputError
from truetune.core.memory import Change, Limit, Memory, Probe, Region, Test
from truetune.core.trial import OVERDUE, CandidateError, Failure, Status
from truetune.verify import findings
from truetune.verify.buffer import PASSES, Buffer, Spec
from truetune.verify.changes import Input, inputs_among
from truetune.verify.comparison import Comparison, Difference
from truetune.verify.scales import measure_scales

TimedLaunch = Callable[[float], float]  # runs the candidate to its end within a limit, and returns its seconds

_DERIVED_SLACK = 4  # a derived case may be worse conditioned than the user's, and is there to show gross errors


def specs_of(case: Case) -> list[Spec]:
    def spec(array: Array) -> Spec:
        sharing = (
            [each for each in case.arrays if each.within and each.within[0] == array.name] if case.storages else []
        )
        stated = (case.ranges[each.name] for each in (array, *sharing) if each.name in case.ranges)
        return Spec(
            array.name,
            array.role,
            array.layout,
            array.data,
            array.expected if array.role.is_output else None,
            case.tolerances.get(array.name),
            mixed=any(each.layout.dtype != array.layout.dtype for each in sharing),
            views=tuple((each.name, each.within[1], each.layout.nbytes) for each in sharing if each.within),
            range=next(stated, None),
        )

    return [spec(array) for array in case.held if array.role is not Role.CONSTANT]


class Checker:
    """Owns the arrays that candidates run on. The arrays that it was made from are never written."""

    def __init__(
        self,
        memory: Memory,
        specs: Sequence[Spec],
        compare: Callable[[Any, Any], Any] | None = None,
        original: "Checker | None" = None,
    ) -> None:
        """`original` is the checker of the case that this one is derived from, whose addresses it shares."""
        self._memory, self._compare = memory, compare
        self.buffers: dict[str, Buffer] = {
            spec.name: Buffer(memory, spec, index, original.buffers[spec.name] if original else None)
            for index, spec in enumerate(specs)
        }
        self.outputs = [buffer for buffer in self.buffers.values() if buffer.role.is_output]
        self._read_only = [buffer for buffer in self.buffers.values() if buffer.role is Role.IN]
        self._changing = [buffer for buffer in self.buffers.values() if buffer.role is not Role.IN]
        self._comparison = Comparison(memory, compare, lenient=original is not None)
        self._is_scaled = False
        self.settle: Callable[[], object] = lambda: None  # runs once the outputs of a launch are no longer needed
        self.warnings: list[str] = []
        self._warn_of_constants()

    @functools.cached_property
    def inputs(self) -> list[Input]:
        return inputs_among(list(self.buffers.values()))

    def arrays(self, moved: Mapping[str, Region] | None = None) -> dict[str, Region]:
        """Return the memory of each argument: in the buffers, or in the `moved` copies of them."""
        regions = dict(moved or {name: each.data for name, each in self.buffers.items()})
        return regions | {
            view: regions[name].part(start, size)
            for name, buffer in self.buffers.items()
            for view, start, size in buffer.spec.views
        }

    def changed_among(self, names: Sequence[str]) -> list[str]:
        """Return the inputs that no longer hold their first values."""
        tallies = self._memory.scan([self.buffers[name].change_probe() for name in names])
        return [name for name, tally in zip(names, tallies, strict=True) if tally.count]

    def allow(self, rtol: float) -> None:
        """Loosen the float outputs that have no tolerance of their own to that of a kernel's coarsest arithmetic."""
        for buffer in self.outputs:
            if buffer.spec.tolerance is None and buffer.dtype.tolerance:
                buffer.rtol = max(buffer.dtype.tolerance, rtol)

    def restore(self) -> None:
        """Put back what a launch changes and the next one could read."""
        for buffer in self._changing:
            buffer.restore()

    def repair(self, thoroughly: bool = False) -> None:
        """Undo whatever a launch that went wrong may have written."""
        for buffer in self.buffers.values():
            buffer.repair(thoroughly)

    @contextmanager
    def derived(self, changes: Mapping[Input, Change]) -> Iterator["Checker"]:
        """Give the checker of a case with changed inputs at the same addresses. It must adopt its right outputs."""
        initial = {name: buffer.initial for name, buffer in self.buffers.items()}
        for each, change in changes.items():
            changed = initial[each.buffer.spec.name] = self._memory.allocate(each.values.size)
            self._memory.rewrite(changed, each.values, each.buffer.dtype, change)
        specs = [replace(each.spec, initial=initial[name], expected=None) for name, each in self.buffers.items()]
        try:
            checker = Checker(self._memory, specs, self._compare, self)
            checker.settle = self.settle
            for ours, theirs in zip(self.outputs, checker.outputs, strict=True):
                if ours.dtype.kind == "f":
                    theirs.has_own_atol = False
                    theirs.rtol = max(ours.rtol, min(_DERIVED_SLACK * max(ours.rtol, ours.dtype.tolerance), 0.25))
            yield checker
        except CandidateError as error:
            if not error.fatal:
                self.repair()
            raise
        self.repair()

    def check(self, launch: TimedLaunch, limit_s: float, adopt: bool = False, setup_s: float = 0) -> Passed | Failure:
        """A candidate times out if its first two launches take over `limit_s`. Later hiccups do not count."""
        if adopt and any(buffer.spec.expected is None for buffer in self.outputs):
            self._forget_scales()
        taken, was_scaled = list[float](), self._is_scaled

        def bounded() -> float:
            last_chance = len(taken) == 1 and taken[0] > limit_s
            taken.append(launch(limit_s if last_chance else 4 * limit_s + 1 if taken else limit_s + setup_s))
            if last_chance and taken[1] > limit_s:
                raise CandidateError(OVERDUE)
            return taken[-1]

        try:
            outcome = self._judge(bounded, adopt)
        except CandidateError as error:
            if error.fatal:
                raise
            outcome = error.failure
        self.settle()
        if isinstance(outcome, Failure):
            self.repair(thoroughly=outcome.status is Status.OUT_OF_BOUNDS)
            if not was_scaled:  # only a candidate that passes may set the scales for the others
                self._forget_scales()
        elif adopt:
            self._warn_of_constants()
        return outcome

    def _judge(self, launch: Callable[[], float], adopt: bool) -> Passed | Failure:
        seconds, wrong = self._two_passes(launch, adopt)
        if (wrong or self._compare) and (unwritten := self._unwritten()):
            return unwritten
        if wrong and self._measure_scales(launch):
            _, wrong = self._two_passes(launch, adopt)
        if wrong:
            return self._other_coverage() or self._diagnose(launch, wrong)
        return Passed(min(seconds), seconds[0], self._comparison.worst)

    def _two_passes(self, launch: Callable[[], float], adopt: bool) -> tuple[list[float], Difference | None]:
        self._comparison.worst, seconds, wrong = 0.0, [], None
        for pass_ in PASSES:
            if pass_:
                self._keep_outputs()
            seconds.append(self._run(launch, pass_))
            for buffer in self.outputs if adopt else ():
                buffer.adopt(pass_)
            if not (wrong or (pass_ and self._repeats_first_pass())):
                wrong = self._difference([(buffer, buffer.expected[pass_]) for buffer in self.outputs])
        return seconds, wrong

    def _repeats_first_pass(self) -> bool:
        """The same bits need no second judgement. On a CPU, comparing bits is several times the quicker."""
        if not self._memory.on_host or any(each.expected[0] is not each.expected[1] for each in self.outputs):
            return False
        probes = [Probe(Test.CHANGED, each.dtype, each.data, each.earlier) for each in self.outputs]
        return not any(tally.count for tally in self._memory.scan(probes))

    def _measure_scales(self, launch: Callable[[], float]) -> bool:
        """Measure the scales if they may yet change a verdict. Many kernels pass on relative error alone."""
        scaled = [each for each in self.outputs if each.dtype.kind == "f" and each.size and not each.has_own_atol]
        if self._is_scaled or not scaled or self._comparison.is_users:
            return False

        def run(change: Callable[[], None]) -> None:
            self._prepare(0)
            change()
            launch()

        self._is_scaled = True
        measure_scales(self.inputs, scaled, run)
        self.settle()
        self.repair()
        return True

    def _forget_scales(self) -> None:
        self._is_scaled = False
        for buffer in self.outputs:
            buffer.scale = Limit()

    def _prepare(self, pass_: int) -> None:
        self.settle()
        self._comparison.pass_ = pass_
        for buffer in self.buffers.values():
            buffer.prepare(pass_)

    def _run(self, launch: Callable[[], float], pass_: int) -> float:
        self._prepare(pass_)
        seconds, buffers = launch(), list(self.buffers.values())
        probes = [probe for buffer in buffers for probe in buffer.guard_probes(pass_)]
        tallies = self._memory.scan(probes + [buffer.change_probe() for buffer in self._read_only])
        for index, tally in enumerate(tallies):
            if tally.count and index < len(probes):
                raise CandidateError(findings.out_of_bounds(buffers[index // 2], bool(index % 2), tally))
            if tally.count:
                raise CandidateError(findings.modified_input(self._read_only[index - len(probes)], tally))
        return seconds

    def _keep_outputs(self) -> None:
        for buffer in self.outputs:
            self._memory.copy(buffer.earlier, buffer.data)

    def _difference(self, wanted: Sequence[tuple[Buffer, Region]]) -> Difference | None:
        return self._comparison.first_difference([(buffer, buffer.data, want) for buffer, want in wanted])

    def judge_at_once(self, timed_launch: Callable[[], object], launch: Callable[[], float]) -> Failure | None:
        """Judge what the outputs hold the moment that a timed launch ends, before any thread can finish its work."""
        self._prepare(0)
        timed_launch()
        self._keep_outputs()
        wrong = self._comparison.first_difference([(each, each.earlier, each.expected[0]) for each in self.outputs])
        if wrong and self._measure_scales(launch):
            return self.judge_at_once(timed_launch, launch)
        return Failure(Status.WRONG, wrong[1]) if wrong else None

    def blind_spots(self) -> list[str] | None:
        """Corrupt each output that the user's own tolerance or comparison judges, and say which would still pass."""
        judged = [buffer for buffer in self.outputs if buffer.size]
        if not judged:
            return None
        doubted = [each for each in judged if self._compare or each.spec.tolerance or each.rtol >= 1]
        return [spot for buffer in doubted if (spot := self._blind_spot(buffer))]

    def _blind_spot(self, buffer: Buffer) -> str:
        right, copy = buffer.expected[0], buffer.earlier
        half = buffer.size // buffer.layout.itemsize // 2 * buffer.layout.itemsize
        garbage = 1 if buffer.dtype.kind == "b" else 0x5A
        corruptions = {"all its values zero": (0, 0), "garbage in its second half": (half, garbage)}
        for corruption, (start, byte) in corruptions.items():
            self._memory.copy(copy, right)
            self._memory.fill(copy.part(start, buffer.size - start), byte)
            (changed,) = self._memory.scan([buffer.error_probe(copy, right)._replace(limit=Limit())])
            try:
                if changed.count and not self._comparison.first_difference([(buffer, copy, right)]):
                    return findings.blind(buffer.name, self._compare is not None, corruption)
            except InputError:  # a comparison that raises for garbage does not accept it
                continue
        return ""

    def _unwritten(self) -> Failure | None:
        whole = [buffer for buffer in self.outputs if buffer.role is Role.OUT and not buffer.spec.partial]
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
        for by_adopted in (False, True):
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
        for buffer in self.outputs:
            data, size = buffer.on_host, buffer.layout.itemsize
            if data is not None and len(data) > size:
                rows = data.reshape(-1, size)
                if (rows[:64] == rows[0]).all() and (rows == rows[0]).all():
                    self.warnings.append(findings.constant(buffer))
