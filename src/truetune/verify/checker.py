"""Judging a candidate by what two launches on poisoned memory leave behind."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from truetune.core.arguments import Role
from truetune.core.backend import Overwritten, Passed
from truetune.core.memory import LARGE, Change, Limit, Memory, Region
from truetune.core.notices import Kind, Notice
from truetune.core.trial import OVERDUE, CandidateError, Failure, Status
from truetune.verify import findings
from truetune.verify.buffer import PASSES, Buffer
from truetune.verify.changes import Input, inputs_among
from truetune.verify.chunks import Chunks, are_few, digest_of
from truetune.verify.comparison import Comparison, Difference
from truetune.verify.pool import Pool
from truetune.verify.scales import bytes_for_scales, measure_scales
from truetune.verify.spec import Spec
from truetune.verify.weaknesses import blind_spot, is_constant

TimedLaunch = Callable[[float], float]  # runs the candidate to its end within a limit, and returns its seconds

_DERIVED_SLACK = 4  # a derived case may be worse conditioned than the user's, and is there to show gross errors
_SPARE_SHARE = 0.5  # of the free memory, that one check's copies may take. The op itself may need the rest
_MOST_GROWTHS = 8  # of a case's pools. After that, launches evidently write other chunks each time


class Moved(Exception):
    """An array has taken a new place, so the ops must be made again, and the check repeated."""


class _Grown(Exception):
    """More of a pool is compared from now on, so the check starts again."""


@contextmanager
def afterwards_unless_fatal(action: Callable[[], None]) -> Iterator[None]:
    """Act when the block ends, unless it leaves the process unable to use the device."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, CandidateError) and error.fatal):
            action()
        raise
    action()


class Checker:
    """Owns the arrays that candidates run on. Those that it was made from hold their first values between launches."""

    def __init__(
        self,
        memory: Memory,
        specs: Sequence[Spec],
        compare: Callable[[Any, Any], Any] | None = None,
        original: "Checker | None" = None,
        changes: Mapping[str, Change] = {},
    ) -> None:
        """`original` is the checker of the case that this one is derived from, by `changes` to its inputs."""
        self._memory, self._compare, self._is_derived = memory, compare, original is not None
        originals = original.buffers if original else {}
        self.buffers: dict[str, Buffer] = {
            spec.name: Buffer(memory, spec, index, originals.get(spec.name), changes.get(spec.name))
            for index, spec in enumerate(specs)
        }
        self.outputs = [buffer for buffer in self.buffers.values() if buffer.role.is_output]
        self.passed = [buffer for buffer in self.buffers.values() if not buffer.spec.returned]  # to the kernel
        self._read_only = [buffer for buffer in self.buffers.values() if buffer.role is Role.IN]
        self._changing = [buffer for buffer in self.buffers.values() if buffer.role is not Role.IN]
        self._comparison = Comparison(memory, compare, lenient=self._is_derived)
        self._is_scaled = False
        self._growths = 0
        self._trusted: list[str] = []  # the outputs that the launches of the present check may write as they like
        self._digests: list[tuple[Region, str]] = []  # of the copies that judge a launch, which a stray write could hit
        self.settle: Callable[[], object] = lambda: None  # runs once the outputs of a launch are no longer needed
        self.notices: list[Notice] = []
        self._note_right_outputs([each for each in self.outputs if each.spec.expected is not None])

    @functools.cached_property
    def _inputs(self) -> list[Input]:
        return inputs_among(list(self.buffers.values()))

    def changeable_inputs(self) -> list[Input]:
        """Return the inputs that a derived case can give other values."""
        copied = self.copiable([each.buffer for each in self._inputs if not each.buffer.backup])
        return [each for each in self._inputs if each.buffer.backup or each.buffer in copied]

    def copiable(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        """Return those of some buffers for whose copies there is room, and name the others in a notice."""
        fitting = self._fitting(buffers)
        self.notices += [Notice(Kind.NO_ROOM_FOR_COPY, name=each.name) for each in buffers if each not in fitting]
        return fitting

    def _fitting(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        if all(each.spec.size < LARGE for each in buffers):
            return list(buffers)
        room, fitting = _SPARE_SHARE * self._memory.room(), []
        for buffer in sorted(buffers, key=lambda each: each.spec.size):
            room -= buffer.spec.size
            if buffer.spec.size < LARGE or (room >= 0 and not buffer.is_fixed):
                fitting.append(buffer)
        return fitting

    def _has_room(self, size: int) -> bool:
        return size < LARGE or size <= _SPARE_SHARE * self._memory.room()

    @contextmanager
    def backed_up(self, buffers: Sequence[Buffer]) -> Iterator[None]:
        """Inside the block, the pools among some buffers can be put back whatever happens to them, if copies fit."""
        with ExitStack() as stack:
            for buffer in self._fitting([each for each in buffers if each.pool and not each.pool.source]):
                stack.enter_context(buffer.backed_up())
            yield

    def arrays(self, moved: Mapping[str, Region] = {}) -> dict[str, Region]:
        """Return the memory of each argument: in its place, or in the `moved` copy of it."""
        regions = {each.spec.name: each.place.region for each in self.passed} | dict(moved)
        return regions | {
            view: regions[buffer.spec.name].part(start, size)
            for buffer in self.passed
            for view, start, size in buffer.spec.views
        }

    def receive(self, returned: Mapping[str, Region]) -> None:
        """Take the outputs that the latest launch made itself. They are judged where they lie."""
        for name, region in returned.items():
            self.buffers[name].place.region = region

    def collect(self) -> None:
        """End a series of launches."""
        for buffer in self.passed:
            buffer.collect()

    def changed_among(self, names: Sequence[str]) -> list[str]:
        """Return the inputs that no longer hold their first values."""
        self.collect()
        buffers = [self.buffers[name] for name in names]
        tallies = self._memory.scan([each.change_probe() for each in buffers])
        return [
            name
            for name, buffer, tally in zip(names, buffers, tallies, strict=True)
            if tally.count or (buffer.pool and len(buffer.pool.strays()))
        ]

    def allow(self, rtol: float) -> None:
        """Loosen the float outputs that have no tolerance of their own to that of a kernel's coarsest arithmetic."""
        for buffer in self.outputs:
            if buffer.spec.tolerance is None and buffer.dtype.tolerance:
                buffer.rtol = max(buffer.dtype.tolerance, rtol)

    def restore(self) -> None:
        """Put back what a launch changes and the next one could read."""
        for buffer in self._changing:
            buffer.restore()

    def repair(self, trusted: Collection[str] = ()) -> None:
        """Undo whatever a launch may have written. It was entitled to write all of the `trusted` arrays.

        Raises `Overwritten` if that cannot be done.
        """
        self._repair(self.passed, trusted)

    def _repair(self, buffers: Sequence[Buffer], trusted: Collection[str] = ()) -> None:
        lost = {each: strays for each in buffers if (strays := each.repair()) is not None}
        if not lost:
            return
        wrong = [
            each
            for each, strays in lost.items()
            if each.is_fixed or not (each.spec.name in trusted or are_few(strays, each.spec.size))
        ]
        blamed = wrong[0] if wrong else next(iter(lost))
        to_keep = {} if wrong else {each.spec.name: strays for each, strays in lost.items()}
        raise Overwritten(findings.strayed(blamed, lost[blamed]), to_keep)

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
            for ours, theirs in zip(self.outputs, checker.outputs, strict=True):
                if ours.dtype.kind == "f":
                    theirs.has_own_atol = False
                    theirs.rtol = max(ours.rtol, min(_DERIVED_SLACK * max(ours.rtol, ours.dtype.tolerance), 0.25))
            yield checker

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

        with self.backed_up(self.outputs if adopt else ()):
            outcome = self._outcome(bounded, adopt)
        self.settle()
        for buffer in self.outputs:
            buffer.let_go()
        if isinstance(outcome, Failure):
            self.repair()
            if outcome.status is Status.OUT_OF_BOUNDS and self._are_copies_damaged():
                raise CandidateError(outcome, fatal=True)
            if not was_scaled:  # only a candidate that passes may set the scales for the others
                self._forget_scales()
        elif adopt:
            self._note_right_outputs(self.outputs)
        return outcome

    def _outcome(self, launch: Callable[[], float], adopt: bool) -> Passed | Failure:
        self._trusted = [each.spec.name for each in self.outputs] if adopt else []
        while True:
            try:
                return self._judge(launch, adopt)
            except _Grown:
                continue
            except CandidateError as error:
                if error.fatal:
                    raise
                return error.failure

    def _judge(self, launch: Callable[[], float], adopt: bool) -> Passed | Failure:
        # Telling one kind of fault from another takes the outputs of two launches at once.
        can_keep = self._has_room(sum(each.size for each in self.outputs))
        seconds, wrong = self._two_passes(launch, adopt, can_keep)
        if can_keep and (wrong or self._compare) and (unwritten := self._unwritten()):
            return unwritten
        if wrong and self._measure_scales(launch):
            _, wrong = self._two_passes(launch, adopt, can_keep)
        if not wrong:
            return Passed(min(seconds), seconds[0], self._comparison.worst)
        if not can_keep:
            return Failure(Status.WRONG, wrong[1])
        return self._other_coverage() or self._diagnose(launch, wrong)

    def _two_passes(
        self, launch: Callable[[], float], adopt: bool, can_keep: bool
    ) -> tuple[list[float], Difference | None]:
        """If either is wrong and it `can_keep` them, the first pass's outputs end up in `earlier`."""

        def run(pass_: int) -> float:
            seconds = self._run(launch, pass_)
            for buffer in self.outputs if adopt else ():
                buffer.adopt(pass_)
            return seconds

        self._comparison.worst, seconds = 0.0, [run(0)]
        wrong, first_bits = self._difference([(each, each.expected[0]) for each in self.outputs]), self._bits()
        if is_kept := can_keep and bool(wrong or self._compare):
            self._keep_outputs()
        seconds.append(run(1))
        if not wrong and (first_bits is None or first_bits != self._bits()):
            wrong = self._difference([(each, each.expected[1]) for each in self.outputs])
        if wrong and can_keep and not is_kept:  # the first pass was right
            for buffer in self.outputs:
                self._memory.copy(buffer.earlier, buffer.expected[0])
        return seconds, wrong

    def _bits(self) -> list[str] | None:
        """Return the outputs' digests where a CPU holds them. The same bits then need no second, slower judgement."""
        if not self._memory.on_host or any(each.expected[0] is not each.expected[1] for each in self.outputs):
            return None
        return [digest_of(self._memory, each.data) for each in self.outputs]

    def _measure_scales(self, launch: Callable[[], float]) -> bool:
        """Measure the scales if they may yet change a verdict. Many kernels pass on relative error alone."""
        scaled = [each for each in self.outputs if each.dtype.kind == "f" and each.size and not each.has_own_atol]
        if self._is_scaled or not scaled or self._comparison.is_users:
            return False

        def run(change: Callable[[], None]) -> None:
            self._prepare(0)
            change()
            launch()
            self.collect()

        self._is_scaled = True
        inputs = self._inputs if self._has_room(bytes_for_scales(scaled)) else []
        with self.backed_up([each.buffer for each in inputs if each.is_float]):
            measure_scales([each for each in inputs if not each.buffer.pool or each.buffer.pool.source], scaled, run)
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
        seconds = launch()
        self.collect()
        guarded = [buffer for buffer in self.passed if buffer.place.guards]
        probes = [probe for buffer in guarded for probe in buffer.guard_probes(pass_)]
        tallies = self._memory.scan(probes + [buffer.change_probe() for buffer in self._read_only])
        for index, tally in enumerate(tallies):
            if tally.count and index < len(probes):
                raise CandidateError(findings.out_of_bounds(guarded[index // 2], bool(index % 2), tally))
            if tally.count:
                raise CandidateError(findings.modified_input(self._read_only[index - len(probes)], tally))
        for buffer in self.passed:
            # Digests read all of a large array. An input's are taken once in a check, and finalists take several.
            if buffer.pool and not (pass_ and buffer.role is Role.IN) and len(strays := buffer.pool.strays()):
                self._follow_strays(buffer, buffer.pool, strays)
        return seconds

    def _follow_strays(self, buffer: Buffer, pool: Pool, strays: Chunks) -> NoReturn:
        """Deal with a launch that changed chunks of a pool that are not compared."""
        is_few = are_few(np.union1d(pool.written.chunks, strays), buffer.spec.size) and self._growths < _MOST_GROWTHS
        if buffer.role is Role.IN or (self._is_derived and not is_few):
            raise CandidateError(findings.strayed(buffer, strays))
        if not pool.source:
            self.repair(self._trusted)
        self._growths += is_few
        self.settle()
        buffer.grow(strays, may_stay_a_pool=is_few)
        self._forget_scales()
        self.repair(self._trusted)
        raise _Grown if is_few else Moved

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
        for buffer in self.outputs:
            buffer.let_go()
        return Failure(Status.WRONG, wrong[1]) if wrong else None

    def blind_spots(self) -> list[Notice] | None:
        """Corrupt each output that the user's own tolerance or comparison judges, and say which would still pass."""
        judged = [buffer for buffer in self.outputs if buffer.size]
        if not judged:
            return None
        doubted = [each for each in judged if self._compare or each.spec.tolerance or each.rtol >= 1]
        return [spot for buffer in doubted if (spot := blind_spot(buffer, self._comparison))]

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

    def _note_right_outputs(self, outputs: Sequence[Buffer]) -> None:
        if self._is_derived:
            return
        self.notices += [Notice(Kind.CONSTANT_OUTPUT, name=each.name) for each in outputs if is_constant(each)]
        copies = [each.initial for each in self.passed if not (each.pool or each.spec.borrowed)]
        copies += [each.expected[0] for each in outputs if not each.spec.partial]
        self._digests = [(each, digest_of(self._memory, each)) for each in copies if each]

    def _are_copies_damaged(self) -> bool:
        return any(digest_of(self._memory, region) != digest for region, digest in self._digests)
