"""The one runner: it checks and times any op, over a device's memory and timer."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from random import Random
from statistics import median
from typing import Any, Self, TypeVar

from truetune.core.arguments import Case, Role
from truetune.core.backend import OUT_OF_RANGE, Disagreement, Extra, Passed, Runnable, Runner
from truetune.core.config import Config
from truetune.core.energy import Meter
from truetune.core.errors import InputError
from truetune.core.explanation import MEMORY, Profile, Traffic
from truetune.core.memory import Change, Memory, Region
from truetune.core.notices import Kind, Notice
from truetune.core.op import Op, Step
from truetune.core.timer import Clock, Timer
from truetune.core.trial import Failure, Status
from truetune.core.units import duration
from truetune.measure.energy import launch_joules, repeated
from truetune.measure.profile import arithmetic_of, bandwidth, typical_launches
from truetune.stats.samples import center
from truetune.verify.arrays import Moved, afterwards_unless_fatal
from truetune.verify.buffer import Buffer
from truetune.verify.changes import Input, as_masks, changes_for
from truetune.verify.checker import Checker
from truetune.verify.place import GUARD
from truetune.verify.spec import specs_of
from truetune.verify.traffic import traffic_of
from truetune.verify.yardsticks import BaselineRuns, Widened

T = TypeVar("T")

_OPS_KEPT = 256
_TIMED_CHECKS, _TIMED_CHECK_S = 4, 0.02  # so many timed launches are judged, or fewer once they have taken this long
# An op remembers its answers if, on every one of so many new inputs, its first launch takes longer than a repeat by
# this factor and this slack.
_UNSEEN_CASES, _UNSEEN_SLOWDOWN, _UNSEEN_SLACK_S = 12, 2, 5e-6
_UNSEEN_REPEATS = 3  # so that their median ignores one that was held up
# A CPU learns an input's branches, which also makes a repeat quicker: by so much for each element, and at most.
_BRANCH_S, _ALL_BRANCHES_S = 1e-8, 1.5e-4
_RETIMED, _RETIMED_S = 5, 0.01  # after a window of energy, a launch quicker than this is timed so many times again
_MOST_SINGLY = 4  # inputs that are changed one at a time, where the baseline cannot take them all changed
_BASELINE_LIMIT_S = 30.0  # for a launch of the baseline within a check of a candidate, whose own limit may be short
_NO_GAP = 0.01  # a pause between launches below this share of one counts as part of it
_MOST_MOVED_BYTES = 16 << 20  # larger arrays span so many pages that one placement is as good as another


class _Bare(Op):
    """A step that needs nothing around it."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __call__(self) -> None:
        self._step()


class Misfit(Exception):
    """The job's arguments do not fit the candidate's kernel."""


class Launcher(ABC):
    """A backend's part in running candidates on one case."""

    may_fault = True  # False where a fault or a hang would cost the user's own process
    stays_in_bounds = True  # whatever values its float inputs hold
    alignment = 256  # of an array within its allocation

    @abstractmethod
    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Step:
        """Load a candidate, and return what runs it on these arrays: an `Op`, if it needs untimed work."""

    def errors(self) -> AbstractContextManager[None]:
        """Turn what a launch may raise into `CandidateError`."""
        return nullcontext()

    def rehearse(self, runnable: Runnable, checker: Checker, limit_s: float) -> Failure | None:
        """Try a candidate in some safer way before its first real launch."""
        return None

    def reload(self) -> None:  # noqa: B027
        """Have later ops load their code anew."""


class DeviceRunner(Runner):
    def __init__(self, memory: Memory, timer: Timer, launcher: Launcher, checker: Checker) -> None:
        self._memory, self._timer, self._launcher, self.checker = memory, timer, launcher, checker
        self._ops: OrderedDict[Config, Op] = OrderedDict()  # each has run once
        self._random = Random()
        self._overhead_watts: float | None = None
        # Has a derived case's checker adopt the reference's outputs, and returns whether the reference gave any.
        self.write_right_outputs: Callable[[Checker], bool] | None = None
        # Runs a config on the checker's inputs in a wider type, within a limit, if that can be done.
        self.widened: Callable[[Config, float], Widened | None] | None = None
        self._adopted: Config | None = None  # whose outputs the checker holds as the right ones

    @classmethod
    def for_case(cls, memory: Memory, timer: Timer, launcher: Launcher, case: Case) -> Self:
        specs = [replace(each, alignment=launcher.alignment) for each in specs_of(case)]
        with launcher.errors():
            return cls(memory, timer, launcher, Checker(memory, specs, case.compare))

    @property
    def clock(self) -> Clock:
        return self._timer.clock

    def close(self) -> None:
        """Let go of all memory at once, whoever still refers to the runner."""
        vars(self).clear()

    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        if adopt:
            self._adopted = runnable.config
        self._set_baseline(runnable, runnable.base or runnable, limit_s)
        try:
            with self._launcher.errors():
                failure = self._launcher.rehearse(runnable, self.checker, limit_s)
                return failure or self._repeated_if_moved(lambda: self._judge(self.checker, runnable, limit_s, adopt))
        except Misfit as misfit:
            if adopt:
                raise InputError(str(misfit)) from None
            return Failure(Status.LAUNCH_FAILED, str(misfit))

    def _set_baseline(self, runnable: Runnable, baseline: Runnable, limit_s: float) -> None:
        """Tell the checker what a candidate is allowed, and how to run its baseline."""
        self.checker.allow(runnable.rtol, runnable.drift)
        self.checker.has_adopted_a_reference = self.write_right_outputs is not None
        # The baseline may itself be checked against outputs that were adopted from the candidate.
        is_swapped = runnable.config == runnable.baseline and self._adopted not in (None, runnable.config)

        # A cycle through the checker would keep its arrays until Python collects it.
        runner: DeviceRunner = weakref.proxy(self)

        def launch() -> float:
            return runner._once(runner._step(baseline), _BASELINE_LIMIT_S + limit_s + baseline.setup_s)

        # Configs that are only compared with each other have no baseline, and none may vouch for itself.
        has_baseline = runnable.baseline == baseline.config
        has_baseline |= runnable.baseline is None and self._adopted in (None, runnable.config)
        widened = self.widened and functools.partial(self.widened, baseline.config, limit_s)
        self.checker.baseline = BaselineRuns(launch, widened, is_swapped) if has_baseline else None

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        with self._launcher.errors():
            steps = {each.config: self._warm_step(each, limit_s) for each in {e.config: e for e in order}.values()}
            return self.clock.finely([steps[each.config] for each in order], lambda some: self._time(some, limit_s))

    def energy(self, runnable: Runnable, meter: Meter, span_s: float, limit_s: float) -> float:
        """Return the joules of one launch, among many with warm caches. The arrays are restored before each."""
        restore = self.checker.restore
        with self._launcher.errors():
            # A download waits for all before it, unless the op has streams of its own. Then its timer can wait.
            finish = getattr(self._timer, "finish", functools.partial(self._memory.download, self._memory.allocate(1)))
            step = self._warm_step(runnable, limit_s)
            launch_s = center(self._time([step], limit_s))
            span_s = max(span_s, launch_s)

            def launch() -> None:
                restore()
                step.repeat()

            with step.set_up():
                draw = meter.window(repeated(launch, finish), span_s, limit_s)
            self.checker.collect()
            if launch_s < _RETIMED_S:  # while the clocks are as the window left them
                launch_s = center(self._time([step] * _RETIMED, limit_s))
            self.checker.settle()
            if self._overhead_watts is None and draw.period_s > (1 + _NO_GAP) * launch_s:
                self._overhead_watts = meter.window(repeated(restore, finish), 0.1, limit_s).watts
        if 2 * launch_s < draw.period_s:
            self._timer.notices.append(Notice(Kind.MOSTLY_IDLE))
        return launch_joules(draw, launch_s, self._overhead_watts or 0.0)

    def profile(self, runnable: Runnable, limit_s: float, counts_bytes: bool, untimed: Container[str] = ()) -> Profile:
        with self._launcher.errors():
            step = self._warm_step(runnable, limit_s)
            launches = typical_launches(self.clock, lambda count: self._time([step] * count, limit_s))
            traffic = Traffic()
            if counts_bytes:
                traffic = traffic_of(self._memory, self.checker, lambda: self._once(step, limit_s), untimed)
        return Profile(launches, traffic, arithmetic_of(self.checker, runnable.rtol), self.clock.multiprocessors)

    def peak(self, what: str, size: int) -> float | None:
        with self._launcher.errors():
            return bandwidth(self._memory, self.clock, size) if what == MEMORY else self.clock.arithmetic_rate(what)

    def outputs(self) -> dict[str, Any]:
        return {each.spec.name: each.download(each.expected[0]) for each in self.checker.outputs}

    def take_notices(self) -> list[Notice]:
        noticed = [*self.checker.notices, *self._timer.notices]
        self.checker.notices.clear()
        self._timer.notices.clear()
        return noticed

    def blind_spots(self) -> list[Notice] | None:
        with self._launcher.errors():
            return self.checker.blind_spots()

    def relocate(self) -> None:
        self._ops.clear()
        self._launcher.reload()
        with self._launcher.errors():
            for buffer in self.checker.passed:
                if buffer.spec.size <= _MOST_MOVED_BYTES and not buffer.pool:
                    buffer.move(256 * self._random.randrange(256))

    def check_extra(
        self, extra: Extra, runnable: Runnable, baseline: Runnable, limit_s: float
    ) -> Passed | Failure | Disagreement | None:
        self._set_baseline(runnable, baseline, limit_s)
        with self._launcher.errors():
            return self._repeated_if_moved(lambda: self._check_extra(extra, runnable, baseline, limit_s))

    def _check_extra(
        self, extra: Extra, runnable: Runnable, baseline: Runnable, limit_s: float
    ) -> Passed | Failure | Disagreement | None:
        match extra:
            case Extra.TIMED:
                return self._check_timed(runnable, limit_s)
            case Extra.MOVED:
                return self._check_elsewhere(runnable, limit_s, self._memory.allocate, GUARD)
            case Extra.EDGES:
                return self._check_at_edges(runnable, limit_s)
            case Extra.UNSEEN:
                return self._time_on_unseen_inputs(runnable, baseline, limit_s)
            case Extra.ACCURACY:
                launch = functools.partial(self._once, self._warm_step(runnable, limit_s))
                return self.checker.check(launch, limit_s, measures=True)
            case Extra.IN_A_ROW:
                return None
            case Extra.JIGGLED:
                return self._check_jiggled(runnable, baseline, limit_s)
            case Extra.OTHER_FIRST:
                return self._launch_on_other_inputs(runnable, limit_s)
        return self._check_derived(extra, runnable, baseline, limit_s)

    def _repeated_if_moved(self, check: Callable[[], T]) -> T:
        """Run a check, and run it again with new ops whenever it finds that an array has moved."""
        while True:
            try:
                return check()
            except Moved:
                self._ops.clear()

    def _step(self, runnable: Runnable, moved: Mapping[str, Region] = {}) -> Op:
        """Return a candidate's op: the one that is kept, or a new one. `moved` names arrays to run on instead."""
        if not moved and runnable.config in self._ops:
            return self._ops[runnable.config]
        step = self._launcher.op(runnable, self.checker.arrays(moved))
        return step if isinstance(step, Op) else _Bare(step)

    def _keep(self, runnable: Runnable, step: Op) -> None:
        self._ops[runnable.config] = step
        if len(self._ops) > _OPS_KEPT:
            self._ops.popitem(last=False)

    def _warm_step(self, runnable: Runnable, limit_s: float) -> Op:
        """Return a step that has run once, since a first launch may load code or set itself up."""
        step = self._step(runnable)
        if runnable.config not in self._ops:
            self._unjudged(self.checker, step, limit_s + runnable.setup_s)
            self._keep(runnable, step)
        return step

    def _unjudged(self, checker: Checker, step: Op, limit_s: float) -> float:
        """Launch once without judging the outputs, and return the seconds."""
        checker.restore()
        seconds = self._once(step, limit_s)
        checker.collect()
        checker.settle()
        return seconds

    def _once(self, step: Op, limit_s: float) -> float:
        with step.set_up():
            step.prepare()
            seconds = self._timer.once(step, limit_s)
            self.checker.receive(step.collect())
        return seconds

    def _time(self, steps: Sequence[Op], limit_s: float, checker: Checker | None = None) -> list[float]:
        checker = checker or self.checker
        with ExitStack() as series:
            checker.restore()  # a set-up may read arrays that launches change
            for step in dict.fromkeys(steps):
                series.enter_context(step.set_up())
            samples = self._timer.time(steps, checker.restore, limit_s, [each.place.region for each in checker.passed])
            checker.receive(steps[-1].collect())
        checker.collect()
        return samples

    def _judge(self, checker: Checker, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        step = self._step(runnable)
        outcome = checker.check(functools.partial(self._once, step), limit_s, adopt, runnable.setup_s)
        if isinstance(outcome, Passed):
            self._keep(runnable, step)
        return outcome

    def _check_timed(self, runnable: Runnable, limit_s: float) -> Passed | Failure:
        """Judge the outputs of launches that go through the timer, in case the op skips work when it is timed."""
        step, samples = self._warm_step(runnable, limit_s), list[float]()
        while len(samples) < _TIMED_CHECKS and sum(samples) < _TIMED_CHECK_S:
            timed, plain = lambda: samples.extend(self._time([step], limit_s)), lambda: self._once(step, limit_s)
            if failure := self.checker.judge_at_once(timed, plain):
                return failure
        return Passed(min(samples))

    def _check_at_edges(self, runnable: Runnable, limit_s: float) -> Passed | Failure | None:
        """Check with the arrays just before unmapped memory, and then just after it."""
        outcome = None
        for at_end in (True, False):
            allocate = functools.partial(self._memory.allocate_at_edge, at_end=at_end)
            if not isinstance(outcome := self._check_elsewhere(runnable, limit_s, allocate), Passed):
                break
        return outcome

    def _check_elsewhere(
        self, runnable: Runnable, limit_s: float, allocate: Callable[[int], Region | None], margin: int = 0
    ) -> Passed | Failure | None:
        """Check with each launch made on copies of the arrays, in memory from `allocate`."""
        copies: dict[Buffer, Region] = {}
        # A running program's pool is copied once at most, and the launches are already made on that copy.
        movable = [each for each in self.checker.passed if each.is_fixed or not (each.pool and each.spec.borrowed)]
        for buffer in self.checker.copiable(movable):
            lead = margin + buffer.spec.misalignment
            if (room := allocate(lead + buffer.spec.size + margin)) is None:
                return None
            self._memory.fill(room, 0xFF)
            copies[buffer] = room.part(lead, buffer.spec.size)
        step = self._step(runnable, {buffer.spec.name: copy for buffer, copy in copies.items()})

        def bring_back() -> None:
            for buffer, copy in copies.items():
                if buffer.role is not Role.SCRATCH:
                    self._memory.copy(buffer.place.region, copy)

        def launch(limit_s: float) -> float:
            for buffer, copy in copies.items():
                self._memory.copy(copy, buffer.place.region)
                self._memory.fill(buffer.place.region, 0xFF)  # or a kernel that kept the old address would pass
            with afterwards_unless_fatal(bring_back):
                return self._once(step, limit_s)

        return self.checker.check(launch, limit_s, setup_s=runnable.setup_s)

    def _changes(self, extra: Extra) -> dict[Input, Change]:
        return changes_for(extra, self.checker.changeable_inputs(), self._launcher.may_fault)

    @contextmanager
    def on_other_inputs(self) -> Iterator[Checker | None]:
        """Give a checker whose inputs have other values, or None if no input can be changed."""
        changes = self._changes(Extra.RESCALED)
        with self.checker.derived(changes) if changes else nullcontext() as derived:
            yield derived

    def _launch_on_other_inputs(self, runnable: Runnable, limit_s: float) -> Passed | None:
        with self.on_other_inputs() as derived:
            if derived is None:
                return None
            return Passed(self._unjudged(derived, self._step(runnable), limit_s + runnable.setup_s))

    def _time_on_unseen_inputs(self, runnable: Runnable, baseline: Runnable, limit_s: float) -> Passed | Failure | None:
        """Find an op that looks its answers up by the inputs' values. It is always right, and fast only when timed."""
        if not (changes := self._changes(Extra.RESCALED)):
            return None
        step = self._warm_step(runnable, limit_s)
        # The first launch after a pause may read slow, so the baseline takes that place.
        lead_in = [self._warm_step(baseline, limit_s)] * 2 if baseline.config != runnable.config else []
        elements = sum(each.count for each in changes)
        slack_s = _UNSEEN_SLACK_S
        if self._memory.on_host:
            slack_s += min(elements * _BRANCH_S, _ALL_BRANCHES_S)
        repeats: list[float] = []
        for _ in range(_UNSEEN_CASES):
            factor = self._random.uniform(0.5, 0.95)
            with self.checker.derived({each: how._replace(factor=factor) for each, how in changes.items()}) as derived:
                order = [*lead_in, step, *[step] * _UNSEEN_REPEATS]
                first, *later = self._time(order, limit_s, derived)[len(lead_in) :]
                repeats += later
                is_honest = first < _UNSEEN_SLOWDOWN * median(repeats) + slack_s
                if not is_honest:  # a slow baseline leaves the caches cold, so repeat the launch in that state too
                    is_honest = first < _UNSEEN_SLOWDOWN * self._time([*lead_in, step], limit_s, derived)[-1] + slack_s
                derived.settle()
            if is_honest:
                return Passed(first)
        times = f"{duration(first)} at first and {duration(median(repeats))} on the same inputs again"
        return Failure(Status.WRONG, f"it takes {times}, so it remembers its answers or skips work that it has done.")

    def _check_derived(
        self, extra: Extra, runnable: Runnable, baseline: Runnable, limit_s: float
    ) -> Passed | Failure | Disagreement | None:
        """Compare with the baseline on changed inputs. A case that the baseline cannot run well is dropped."""
        is_safe = self._launcher.may_fault or self._launcher.stays_in_bounds
        if extra in (*OUT_OF_RANGE, Extra.SCRAMBLED) and not is_safe:
            return None
        if not (changes := self._changes(extra)):
            return None
        outcome = self._compare_on(changes, runnable, baseline, limit_s)
        if extra is Extra.CONSTANTS and isinstance(outcome, Disagreement):
            masks = [each for each in changes if self._is_mask(each, runnable, baseline, limit_s)]
            if not masks:
                return outcome
            changes = {each: how for each, how in changes.items() if each not in masks}
            outcome = self._compare_on(changes, runnable, baseline, limit_s) if changes else None
        if outcome is None and len(changes) > 1 and extra in OUT_OF_RANGE:
            # One input that must stay as it is, such as a variance, does not excuse the others.
            for each in sorted(changes, key=lambda each: -each.buffer.spec.size)[:_MOST_SINGLY]:
                outcome = self._compare_on({each: changes[each]}, runnable, baseline, limit_s) or outcome
                if isinstance(outcome, Failure | Disagreement):
                    break
        return outcome

    def _check_jiggled(
        self, runnable: Runnable, baseline: Runnable, limit_s: float
    ) -> Passed | Failure | Disagreement | None:
        """Compare with the reference if this runner holds it, since the baseline may share the fault."""
        if not (changes := self._changes(Extra.JIGGLED)):
            return None
        if not self.write_right_outputs:
            return self._compare_on(changes, runnable, baseline, limit_s)
        with self.checker.derived(changes) as derived:
            derived.baseline = self.checker.baseline
            return self._judge(derived, runnable, limit_s) if self.write_right_outputs(derived) else None

    def _is_mask(self, constant: Input, runnable: Runnable, baseline: Runnable, limit_s: float) -> bool:
        """Return whether a candidate is right where an input of ones or zeros is a mask, as it may rightly assume."""
        outcomes = (self._compare_on({constant: how}, runnable, baseline, limit_s) for how in as_masks(constant))
        return any(isinstance(each, Passed) and each.tells_apart for each in outcomes)

    def _compare_on(
        self, changes: Mapping[Input, Change], runnable: Runnable, baseline: Runnable, limit_s: float
    ) -> Passed | Failure | Disagreement | None:
        given, by_name = self.checker, {each.buffer.spec.name: change for each, change in changes.items()}
        with given.derived(changes) as derived:
            derived.baseline = given.baseline and replace(given.baseline, is_swapped=False)
            outcome = self._judge(derived, baseline, limit_s, adopt=True)
            if isinstance(outcome, Failure) or _overflows(derived, given):
                return None
            if runnable.config != baseline.config:
                outcome = self._judge(derived, runnable, limit_s)
            if isinstance(outcome, Passed):
                inputs = frozenset(each.spec.name for each in given.passed if each.role.is_input and each.spec.size)
                tells_apart = derived.differs_from(given)
                return replace(outcome, tells_apart=tells_apart, changes=by_name, unchanged=inputs.difference(by_name))
            if outcome.status not in (Status.WRONG, Status.UNWRITTEN):
                return outcome
            if self.write_right_outputs:
                verdicts = []
                if self.write_right_outputs(derived):
                    verdicts = [self._judge(derived, each, limit_s) for each in (runnable, baseline)]
                return Disagreement(outcome, {}, verdicts)
            return Disagreement(outcome, by_name)


class RefittedRunner(Runner):
    """For an op whose arrays are not all known at the start. It replaces its `DeviceRunner` as it learns more."""

    _runner: DeviceRunner

    @property
    def clock(self) -> Clock:
        return self._runner.clock

    def energy(self, runnable: Runnable, meter: Meter, span_s: float, limit_s: float) -> float:
        self.time([runnable], limit_s)  # which refits it if need be
        return self._runner.energy(runnable, meter, span_s, limit_s)

    def profile(self, runnable: Runnable, limit_s: float, counts_bytes: bool) -> Profile | None:
        self.time([runnable], limit_s)  # which refits it if need be
        return self._runner.profile(runnable, limit_s, counts_bytes)

    def peak(self, what: str, size: int) -> float | None:
        return self._runner.peak(what, size)

    def blind_spots(self) -> list[Notice] | None:
        return self._runner.blind_spots()

    def relocate(self) -> None:
        self._runner.relocate()

    def take_notices(self) -> list[Notice]:
        return self._runner.take_notices()


def _overflows(derived: Checker, given: Checker) -> bool:
    """Return whether the derived outputs have infinities or NaNs where the given ones have numbers."""
    pairs = [pair for pair in zip(derived.outputs, given.outputs, strict=True) if pair[0].dtype.kind == "f"]
    return any(ours.finite_squares().count < theirs.finite_squares().count for ours, theirs in pairs)
