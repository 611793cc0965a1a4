"""Tuning one call, or checking a pick on it, on copies of its tensors."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from random import SystemRandom
from typing import Any

import torch

from truetune.backends.triton.compilers import Compilers
from truetune.backends.triton.live import DeviceLost, LiveKernel
from truetune.backends.triton.live_runner import Uncopied
from truetune.backends.triton.pace import Pace
from truetune.backends.triton.request import Request
from truetune.capture.blanks import WAS_BLANK, Blanks
from truetune.capture.tables import followed
from truetune.cases.job import Job
from truetune.core.errors import InputError
from truetune.core.record import Record
from truetune.core.result import Result
from truetune.core.trial import Status
from truetune.core.worker import Cluster
from truetune.core.workload import Workload
from truetune.devices.torch.devices import why_no_gate
from truetune.devices.torch.timer import synchronize
from truetune.engine.decide.spot_check import passes_spot_check
from truetune.engine.explore.reuse import find_stored, stored_key
from truetune.engine.run import run_job
from truetune.engine.session.engine import unstored_engine
from truetune.engine.session.prepare import prepare
from truetune.engine.session.problem import Problem
from truetune.integrations.triton.choosing import Choice
from truetune.integrations.triton.outcome import Outcome, TuningError, listing, report
from truetune.integrations.triton.watch import Watch
from truetune.store import Store
from truetune.store.calls import note_call
from truetune.toolchain.triton.internals import interpreting
from truetune.workers.local import LocalCluster, usable_cores

NO_MEMORY = MemoryError, torch.OutOfMemoryError
_NEIGHBOURS = 3
_MOST_UNTIMED = 16  # configs that are compared where a pick fails its spot check, and none may be timed
_UNVERIFIED = "{} was tuned by time alone, so its pick is unverified: {}."
_UNTUNED = "{} runs its first config, since none can be checked: {}. With strict=False, it is tuned by time alone."
_FAULTED = "a config faulted, and this process can no longer use the device"
_ISOLATE = "To survive such faults, pass isolate=True."
_SHORT = "there is too little free memory for copies of its tensors"


class Tuning:
    def __init__(
        self,
        choice: Choice,
        watch: Watch | None = None,
        may_time: bool = True,
        pace: Pace | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        """With a `watch`, its pick stays if it passes a spot check. Unless it `may_time`, configs are only checked."""
        self._choice, self._pace, self._cluster = choice, pace or Pace(), cluster or LocalCluster()
        self._pick: Any = watch.pick if watch else None
        self._refused = watch.refused if watch else frozenset()
        self._started, self._path = time.monotonic(), choice.settings.store_path.absolute()
        self._may_time, self._is_kept = may_time, may_time and choice.settings.store_path.name != ":memory:"
        self._warnings: list[str] = []
        self._compilers: Compilers | None = None

    def run(self) -> Outcome:
        request = self._choice.request
        synchronize(request.device)  # an earlier fault must not be blamed on a config
        reason, is_short = "other processes take part in its launches", False
        try:
            if not request.in_step:
                return self._following_tables(request)
        except Uncopied as error:
            reason = str(error)
        except NO_MEMORY:
            reason, is_short = _SHORT, True
        finally:
            self.stop_compilers()
        gc.collect()  # the error's frames held the copies
        return replace(self._unchecked(reason, is_short), is_unchecked=True, lacked_memory=is_short)

    def _unchecked(self, reason: str, is_short: bool) -> Outcome:
        """Run the first config or, for a user who has asked for that, pick by time alone as Triton does."""
        choice, request, is_lenient = self._choice, self._choice.request, self._choice.settings.is_lenient
        if is_lenient and (known := self._pick or (is_short and choice.own_pick())):
            return Outcome(
                known, warnings=[f"{choice.name} runs a pick that is unverified for this call, as {reason}."]
            )
        others_wait = is_short and choice.is_collective and not self._pick  # other ranks time their configs with us
        if self._may_time and (is_lenient or others_wait):
            self._is_kept &= not is_short
            with suppress(*NO_MEMORY):
                on_live = replace(request, on_live_tensors=True, checks=replace(request.checks, isolate=False))
                outcome = self._attempt(on_live)
                if is_lenient:
                    said = [*outcome.warnings, _UNVERIFIED.format(choice.name, reason)]
                    return replace(outcome, warnings=said, on_live_tensors=True)
        return Outcome(choice.first(), warnings=[_UNTUNED.format(choice.name, reason)])

    def _following_tables(self, request: Request) -> Outcome:
        try:
            return self.checked(request)
        except Uncopied as error:
            if not (error.by_address and (call := followed(request.call)).tables):
                raise
        return self.checked(replace(request, call=call))

    def checked(self, request: Request) -> Outcome:
        """Check or tune on copies. Outputs that vary from one launch to the next cannot be checked."""
        choice, checks = self._choice, request.checks
        if self._pick and (outcome := self._spot_checked(request)):
            return outcome
        outcome = self._attempt(request if self._may_time else replace(request, do_bench=_equal_times))
        result = outcome.result
        assert result
        finished = [trial for trial in result.trials if not trial.status.never_finished]
        unstable = [trial for trial in finished if trial.status is Status.UNSTABLE]
        vary = 2 * len(unstable) > len(finished) and (result.best is None or choice.settings.is_lenient)
        if not vary or checks.reference or choice.settings.is_strict:
            return outcome if self._may_time else self._untimed(outcome, result)
        reason = f"{unstable[0].detail.removesuffix('.')}. To have its other outputs checked, list that one in scratch="
        if not (choice.settings.is_lenient and self._may_time):
            said = [*outcome.warnings, _UNTUNED.format(choice.name, reason)]
            return replace(outcome, warnings=said, refused=None, is_unchecked=True)
        everything = replace(checks, scratch=tuple(sorted({name for name, _ in request.call.pointers})))
        outcome = self._attempt(replace(request, checks=everything))
        said = [*outcome.warnings, _UNVERIFIED.format(choice.name, reason)]
        return replace(outcome, warnings=said, is_unchecked=True)

    def _spot_checked(self, request: Request) -> Outcome | None:
        listed = self._choice.listed
        if (pick := listed.describe(self._pick)) not in listed.space:  # it was pruned for this call
            return None
        others = [each for each in map(listed.describe, self._choice.configs) if each not in self._refused]
        problem, kernel = self._problem(request)
        self.start_compilers(request, forks=False)
        kernel.compilers = self._compilers
        try:
            with unstored_engine(problem, self._cluster) as (engine, _):
                has_passed = engine.run(passes_spot_check(problem, engine, pick, others))
        except DeviceLost:
            raise TuningError(f"{self._choice.name}: {_FAULTED}. {_ISOLATE}") from None
        is_void, blanks = kernel.findings.blanks or Blanks()
        return Outcome(self._pick, is_void=is_void, blanks=blanks) if has_passed else None

    def _untimed(self, outcome: Outcome, result: Result) -> Outcome:
        """Keep the pick if the other configs bear it out. Their times say nothing, so there is no result to show."""
        report(result, self._choice.settings)
        passed = [trial.config for trial in result.trials if trial.status is Status.OK]
        config = self._pick if self._choice.listed.describe(self._pick) in passed else outcome.config
        return replace(outcome, config=config, result=None, timings={})

    def start_compilers(self, request: Request, forks: bool = True) -> None:
        """A fork holds up every thread. So a tuning in the background does this ahead, within the key's first call."""
        if interpreting() or self._compilers:
            return
        cores, listed, configs = usable_cores(), self._choice.listed, self._choice.configs
        width = min(max(1, cores - self._pace.in_background), listed.space.size or cores)
        self._compilers = Compilers(request, width, self._pace)
        probed = [*configs[:-3:-1], configs[0]]  # the first alone may be cached from an untuned launch
        self._compilers.start(map(listed.describe, probed if forks else ()))

    def stop_compilers(self, at_once: bool = False) -> None:
        compilers, self._compilers = self._compilers, None
        if compilers:
            compilers.close(at_once)

    def _attempt(self, request: Request) -> Outcome:
        choice = self._choice
        if reason := why_no_gate(request.device):
            self._warnings.append(f"Configs are timed with torch's plain events, since {reason}")
        with self._store() as store:
            problem, kernel = self._problem(request)
            before = stored.record() if (stored := find_stored(problem, store)) and choice.may_reuse else None
            is_new = not (before and before.pick and before.pick.best in choice.listed.space)
            kernel.findings.will_time = is_new
            is_quiet = self._pace.in_background or (request.in_step and request.hooked)
            try:
                self.start_compilers(request, forks=is_new and not is_quiet)
                kernel.compilers = self._compilers
                with self._working_store(problem, store, before) as working:
                    result = self._result(problem, kernel, working, before)
            finally:
                self.stop_compilers()
            key = stored_key(problem, store)
        finished = [trial.config for trial in result.trials if not trial.status.never_finished]
        pick = min(finished, key=choice.listed.space.position) if result.best is None else result.best
        is_void, blanks = kernel.findings.blanks or Blanks()
        covers_the_like = not (is_void or blanks or request.call.tables)  # a table does not show its tensors' shapes
        if self._is_kept and covers_the_like and result.best is not None and kernel.findings.blanks is not None:
            with suppress(InputError):
                note_call(self._path, choice.call_key, key, pick)
        outcome, seconds = choice.outcome(pick, result, kernel.findings.samples), time.monotonic() - self._started
        return replace(outcome, warnings=self._warnings, is_void=is_void, blanks=blanks, seconds=seconds)

    def _problem(self, request: Request) -> tuple[Problem, LiveKernel]:
        choice, options = self._choice, self._choice.settings.options
        asked = request.do_bench or request.in_step  # then every rank must search alike
        if choice.settings.space is None and options.strategy == "auto" and not (options.budget or options.time_limit):
            options = replace(options, strategy="exhaustive")
        seed = (0 if asked else SystemRandom().randrange(2**31)) if options.seed is None else options.seed
        options = replace(options, seed=seed, first=() if asked else choice.neighbours()[:_NEIGHBOURS])
        if not self._may_time:
            first = [each for each in [choice.listed.describe(self._pick)] if each in choice.listed.space]
            options = replace(options, strategy="exhaustive", budget=_MOST_UNTIMED, time_limit=None, first=first)
        kernel = LiveKernel(choice.name, request, choice.listed.space, self._pace)
        job = Job(kernel, workloads=[Workload(choice.workload)], reference=request.checks.reference)
        (problem,) = prepare(job, options, self._cluster)
        return problem, kernel

    def _result(self, problem: Problem, kernel: LiveKernel, store: Store, before: Record | None) -> Result:
        def discard() -> None:
            if stored := find_stored(problem, store):
                store.discard(stored)

        earlier = before.pick if before else None
        if earlier and earlier.best is None:  # its configs may agree on this call
            discard()
        try:
            result = run_job(problem, store, self._cluster, self._started)
            was_void = earlier and any(each.startswith(WAS_BLANK) for each in earlier.warnings)
            if was_void and not (kernel.findings.blanks or Blanks()).is_void:
                discard()
                kernel.findings.will_time = True
                result = run_job(problem, store, self._cluster, self._started)
        except DeviceLost:
            raise TuningError(self._fault_message(problem, store)) from None
        except (Uncopied, *NO_MEMORY):
            if not earlier:
                discard()
            raise
        if all(trial.status.never_finished for trial in result.trials):
            discard()  # the cause may lie outside the kernel, and be mended
            count = len(result.trials)
            raise TuningError(f"{self._choice.name}: none of its {count} configs can run {listing(result.trials)}")
        return result

    def _store(self) -> Store:
        try:
            return Store(self._path if self._is_kept else None)
        except InputError as error:
            self._warnings.append(f"{self._choice.name}: its pick will not be kept. {error}")
            self._is_kept = False
            return Store()

    @contextmanager
    def _working_store(self, problem: Problem, store: Store, before: Record | None) -> Iterator[Store]:
        """Tune in memory where the job must not be locked: other ranks time it with us, or calls may stop coming."""
        request = self._choice.request
        if not (request.do_bench or request.in_step or self._pace.in_background):
            yield store
            return
        with Store() as private:
            if before:
                _write(before, problem, private)
            try:
                yield private
            finally:
                if (stored := find_stored(problem, private)) and (record := stored.record()) != before:
                    _write(record, problem, store)

    def _fault_message(self, problem: Problem, store: Store) -> str:
        stored = find_stored(problem, store)
        crashed = [trial for trial in stored.record().trials if trial.status is Status.CRASHED] if stored else []
        return f"{self._choice.name}: {_FAULTED} {listing(crashed)}\nThe next run skips that config. {_ISOLATE}"


def _equal_times(launch: Any, quantiles: Any) -> float:
    return 1.0


def _write(record: Record, problem: Problem, store: Store) -> None:
    with store.tuning(stored_key(problem, store), record.info) as stored, stored.together():
        stored.start_over(enumerate(record.trials))
        stored.add_rounds(record.rounds)
        if record.baseline:
            stored.set_baseline(record.baseline)
        if record.pick:
            stored.set_pick(record.pick)
