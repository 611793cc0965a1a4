"""Tuning one call, or checking a pick on it, on copies of its tensors."""

import gc
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from random import SystemRandom
from typing import Any

import torch

from truetune.backends.triton.compilers import Compilers
from truetune.backends.triton.launcher import TensorChanged
from truetune.backends.triton.live import DeviceLost, LiveKernel
from truetune.backends.triton.live_runner import Uncopied
from truetune.backends.triton.pace import Pace
from truetune.backends.triton.request import Request
from truetune.capture.blanks import Blanks
from truetune.capture.tables import followed
from truetune.cases.job import Job
from truetune.core.errors import InputError
from truetune.core.notices import Kind, Notice
from truetune.core.result import Result
from truetune.core.trial import Status
from truetune.core.worker import Cluster
from truetune.core.workload import Workload
from truetune.devices.torch.devices import why_no_gate
from truetune.devices.torch.timer import synchronize
from truetune.engine.session.problem import Problem
from truetune.engine.session.session import Session, open_session
from truetune.integrations.triton.choosing import Choice
from truetune.integrations.triton.outcome import Outcome, TuningError, listing, report
from truetune.integrations.triton.watch import Watch
from truetune.store import Store
from truetune.store.calls import note_call
from truetune.toolchain.triton.internals import interpreting
from truetune.workers.local import usable_cores

NO_MEMORY = MemoryError, torch.OutOfMemoryError
_NEIGHBOURS = 3  # picks of the nearest keys, which are tried first
_MOST_UNTIMED = 16  # configs that are compared where a pick fails its spot check, and none may be timed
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
        self._choice, self._pace, self._cluster = choice, pace or Pace(), cluster
        self._pick: Any = watch.pick if watch else None
        self._refused = watch.refused if watch else frozenset()
        self._started, self._path = time.monotonic(), choice.settings.store_path.absolute()
        self._may_time = may_time
        self._is_kept = may_time and choice.settings.store_path.name != ":memory:"  # in the store
        self._notices: list[Notice] = []
        self._compilers: Compilers | None = None

    def run(self) -> Outcome:
        """Check or tune within the call. If that cannot be done on copies, the outcome is unchecked."""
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
        if is_lenient:
            known = self._pick or (choice.own_pick() if is_short else None)
            if known:
                return Outcome(known, notices=[Notice(Kind.RUNS_UNVERIFIED, kernel=choice.name, reason=reason)])
        others_wait = is_short and choice.is_collective and not self._pick  # other ranks time their configs with us
        if self._may_time and (is_lenient or others_wait):
            self._is_kept &= not is_short
            with suppress(*NO_MEMORY):
                on_live = replace(request, on_live_tensors=True, checks=replace(request.checks, isolate=False))
                outcome = self._attempt(on_live)
                if is_lenient:
                    said = [*outcome.notices, Notice(Kind.TUNED_UNVERIFIED, kernel=choice.name, reason=reason)]
                    return replace(outcome, notices=said, on_live_tensors=True)
        return Outcome(choice.first(), notices=[Notice(Kind.UNTUNED, kernel=choice.name, reason=reason)])

    def _following_tables(self, request: Request) -> Outcome:
        """If the kernel reaches tensors through tables of addresses, try again with copies of those tensors too."""
        try:
            return self.checked(request)
        except Uncopied as error:
            if not (error.by_address and (call := followed(request.call)).tables):
                raise
        return self.checked(replace(request, call=call))

    def checked(self, request: Request) -> Outcome:
        """Check or tune on copies."""
        try:
            return (self._pick and self._spot_checked(request)) or self._compared(request)
        except TensorChanged as error:
            harm = " In the background that is a copy, so yours is unchanged." if self._pace.in_background else ""
            raise TuningError(f"{self._choice.name}: {error}{harm} Remove or mend that config.") from None

    def _compared(self, request: Request) -> Outcome:
        """Try the configs against each other. If most vary from launch to launch, the outcome is unchecked."""
        choice, checks = self._choice, request.checks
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
            said = [*outcome.notices, Notice(Kind.UNTUNED, kernel=choice.name, reason=reason)]
            return replace(outcome, notices=said, refused=None, is_unchecked=True)
        everything = replace(checks, scratch=tuple(sorted({name for name, _ in request.call.pointers})))
        outcome = self._attempt(replace(request, checks=everything))
        said = [*outcome.notices, Notice(Kind.TUNED_UNVERIFIED, kernel=choice.name, reason=reason)]
        return replace(outcome, notices=said, is_unchecked=True)

    def _spot_checked(self, request: Request) -> Outcome | None:
        """Check the key's pick on this call, untimed. Return None unless it passes."""
        listed = self._choice.listed
        if (pick := listed.describe(self._pick)) not in listed.space:  # it was pruned for this call
            return None
        others = [each for each in map(listed.describe, self._choice.configs) if each not in self._refused]
        kernel = self._kernel(request)
        self.start_compilers(request, forks=False)
        kernel.compilers = self._compilers
        try:
            with open_session(cluster=self._cluster) as session, self._prepared(session, kernel) as (problem,):
                has_passed = session.spot_check(problem, pick, others)
        except DeviceLost:
            raise TuningError(f"{self._choice.name}: {_FAULTED}. {_ISOLATE}") from None
        return _with_blanks(Outcome(self._pick), kernel.findings.blanks) if has_passed else None

    def _untimed(self, outcome: Outcome, result: Result) -> Outcome:
        """Keep the pick if it agreed with the other configs. Nothing was timed, so there is no result to show."""
        report(result, self._choice.settings)
        passed = [trial.config for trial in result.trials if trial.status is Status.OK]
        config = self._pick if self._choice.listed.describe(self._pick) in passed else outcome.config
        return replace(outcome, config=config, result=None, timings={})

    def start_compilers(self, request: Request, forks: bool = True) -> None:
        """Forking stalls every thread, so a tuning in the background calls this ahead, during the key's first call."""
        if interpreting() or self._compilers:
            return
        cores, listed, configs = usable_cores(), self._choice.listed, self._choice.configs
        free = cores - 1 if self._pace.in_background else cores  # the program keeps one
        self._compilers = Compilers(request, min(max(1, free), listed.space.size or cores), self._pace)
        probed = [*reversed(configs[-2:]), configs[0]]  # the first alone may be cached from an untuned launch
        self._compilers.start(map(listed.describe, probed if forks else ()))

    def stop_compilers(self, at_once: bool = False) -> None:
        compilers, self._compilers = self._compilers, None
        if compilers:
            compilers.close(at_once)

    def _attempt(self, request: Request) -> Outcome:
        choice, kernel = self._choice, self._kernel(request)
        if reason := why_no_gate(request.device):
            self._notices.append(Notice(Kind.PLAIN_EVENTS, reason=reason))
        with self._store() as store:
            session = Session(store, self._cluster)
            with self._prepared(session, kernel) as (problem,):
                try:
                    result = self._result(session, problem, kernel)
                finally:
                    self.stop_compilers()
                key = session.key(problem)
        finished = [trial.config for trial in result.trials if not trial.status.never_finished]
        pick = min(finished, key=choice.listed.space.position) if result.best is None else result.best
        blanks = kernel.findings.blanks
        # Later calls with this call's key may skip the check, unless it had blank inputs. Nor may they if it had a
        # table of addresses, since the key lacks the shapes of the tensors in that.
        holds = blanks is not None and not (blanks.is_void or blanks.values or request.call.tables)
        if self._is_kept and holds and result.best is not None:
            with suppress(InputError):
                note_call(self._path, choice.call_key, key, pick)
        outcome = choice.outcome(pick, result, kernel.findings.samples)
        seconds = time.monotonic() - self._started
        return _with_blanks(replace(outcome, notices=self._notices, seconds=seconds), blanks)

    def _kernel(self, request: Request) -> LiveKernel:
        return LiveKernel(self._choice.name, request, self._choice.listed.space, self._pace)

    def _prepared(self, session: Session, kernel: LiveKernel) -> AbstractContextManager[list[Problem]]:
        choice, options, request = self._choice, self._choice.settings.options, kernel.request
        if choice.settings.space is None and options.strategy == "auto" and not (options.budget or options.time_limit):
            options = replace(options, strategy="exhaustive")
        if request.is_timed_alike:
            options = replace(options, seed=options.seed or 0)
        else:
            seed = SystemRandom().randrange(2**31) if options.seed is None else options.seed
            options = replace(options, seed=seed, first=choice.neighbours()[:_NEIGHBOURS])
        if not self._may_time:
            first = [each for each in [choice.listed.describe(self._pick)] if each in choice.listed.space]
            options = replace(options, strategy="exhaustive", budget=_MOST_UNTIMED, time_limit=None, first=first)
        job = Job(kernel, workloads=[Workload(choice.workload)], reference=request.checks.reference)
        return session.prepared(job, options)

    def _result(self, session: Session, problem: Problem, kernel: LiveKernel) -> Result:
        """Tune, or check the stored pick again. A tuning that ends with nothing to go on from is not kept."""
        choice, request, findings = self._choice, kernel.request, kernel.findings
        stored = session.stored(problem) if choice.may_reuse else None
        earlier = stored.pick if stored else None
        findings.will_time = not (earlier and earlier.best in choice.listed.space)
        may_fork = not (self._pace.in_background or (request.in_step and request.hooked))
        self.start_compilers(request, forks=findings.will_time and may_fork)
        kernel.compilers = self._compilers
        were_split = earlier is not None and earlier.best is None  # its configs may agree on this call
        was_void = earlier is not None and any(each.kind is Kind.VOID_CALL for each in earlier.notices)
        try:
            result = self._tune(session, problem, request, afresh=were_split or not choice.may_reuse)
            if was_void and not (findings.blanks and findings.blanks.is_void):
                findings.will_time = True
                result = self._tune(session, problem, request, afresh=True)
        except DeviceLost:
            trials = stored.trials if (stored := session.stored(problem)) else ()
            crashed = listing([trial for trial in trials if trial.status is Status.CRASHED])
            raise TuningError(
                f"{choice.name}: {_FAULTED} {crashed}\nThe next run skips that config. {_ISOLATE}"
            ) from None
        except (Uncopied, *NO_MEMORY):
            if not earlier:
                session.discard(problem)
            raise
        if all(trial.status.never_finished for trial in result.trials):
            session.discard(problem)  # the cause may lie outside the kernel, and be mended
            count = len(result.trials)
            raise TuningError(f"{choice.name}: none of its {count} configs can run {listing(result.trials)}")
        return result

    def _tune(self, session: Session, problem: Problem, request: Request, afresh: bool) -> Result:
        """The job is not locked where other ranks may time it with us, or where calls may stop coming."""
        if request.is_timed_alike or self._pace.in_background:
            return session.tune_unlocked(problem, self._started, afresh)
        if afresh:
            session.discard(problem)
        return session.tune_prepared(problem, self._started)

    def _store(self) -> Store:
        try:
            return Store(self._path if self._is_kept else None)
        except InputError as error:
            self._notices.append(Notice(Kind.STORE_UNWRITABLE, kernel=self._choice.name, error=str(error)))
            self._is_kept = False
            return Store()


def _with_blanks(outcome: Outcome, blanks: Blanks | None) -> Outcome:
    return replace(outcome, is_void=blanks.is_void, blanks=blanks.values) if blanks else outcome


def _equal_times(launch: Any, quantiles: Any) -> float:
    """A `do_bench` that launches nothing, for when configs may be checked but not timed."""
    return 1.0
