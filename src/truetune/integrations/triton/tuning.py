"""Tuning one call: checked on copies wherever that can be done, and else timed as Triton would."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from random import SystemRandom
from typing import Any

import torch

from truetune.backends.triton.compilers import Compilers
from truetune.backends.triton.evidence import PROVES_NOTHING
from truetune.backends.triton.internals import interpreting
from truetune.backends.triton.live import DeviceLost, LiveKernel
from truetune.backends.triton.live_runner import Uncopied
from truetune.backends.triton.pace import Pace
from truetune.backends.triton.request import Request
from truetune.backends.triton.tables import followed
from truetune.core.errors import InputError
from truetune.core.record import Record
from truetune.core.result import Result
from truetune.core.trial import Status
from truetune.core.worker import Cluster
from truetune.core.workload import Workload
from truetune.devices.torch.devices import why_no_gate
from truetune.devices.torch.timer import synchronize
from truetune.engine.api import prepare
from truetune.engine.problem import Problem
from truetune.engine.reuse import find_stored, stored_key
from truetune.engine.run import run_job
from truetune.inputs.job import Job
from truetune.integrations.triton.choosing import Choice
from truetune.integrations.triton.outcome import Outcome, TuningError, listing
from truetune.store import Store
from truetune.store.calls import note_call
from truetune.workers.local import LocalCluster, usable_cores

NO_MEMORY = MemoryError, torch.OutOfMemoryError
_NEIGHBOURS = 3
_UNVERIFIED = "{} was tuned by time alone, so its pick is unverified: {}."
_SHORT = "there is too little free memory for copies of its tensors"


class Tuning:
    def __init__(self, choice: Choice, pace: Pace | None = None, cluster: Cluster | None = None) -> None:
        self._choice, self._pace, self._cluster = choice, pace or Pace(), cluster or LocalCluster()
        self._started, self._path = time.monotonic(), choice.settings.store_path.absolute()
        self._is_kept = choice.settings.store_path.name != ":memory:"
        self._warnings: list[str] = []
        self._compilers: Compilers | None = None

    def run(self, earlier: Any = None) -> Outcome:
        """`earlier` is the key's present pick. It stays, or else a stored one, if there is no memory for a check."""
        choice, request = self._choice, self._choice.request
        synchronize(request.device)  # an earlier fault must not be blamed on a config
        reason, is_short = "other processes take part in its launches", False
        try:
            if not request.in_step:
                return self._following_tables(request)
        except Uncopied as error:
            reason = str(error)
        except NO_MEMORY:
            reason, is_short = _SHORT, True
        gc.collect()  # the error's frames held the copies
        if is_short:
            config, what = choice.untuned() if earlier is None else (earlier, "")
            if not what:
                said = [f"{choice.name} runs a pick that is unverified for this call, as {_SHORT}."]
                return Outcome(config, warnings=said, lacked_memory=True)
        self._is_kept &= not is_short
        with suppress(*NO_MEMORY):
            outcome = self._attempt(
                replace(request, on_live_tensors=True, checks=replace(request.checks, isolate=False))
            )
            said = [*outcome.warnings, _UNVERIFIED.format(choice.name, reason)]
            return replace(outcome, warnings=said, lacked_memory=is_short, on_live_tensors=True)
        config, what = choice.untuned()
        said = [f"{choice.name} was not tuned, as {_SHORT}. It runs {what or 'its stored pick'}."]
        return Outcome(config, warnings=said, lacked_memory=True)

    def _following_tables(self, request: Request) -> Outcome:
        try:
            return self.checked(request)
        except Uncopied as error:
            if not (error.by_address and (call := followed(request.call)).tables):
                raise
        return self.checked(replace(request, call=call))

    def checked(self, request: Request) -> Outcome:
        """Tune on copies. Outputs that vary from one launch to the next cannot be checked, but can be timed."""
        outcome, checks = self._attempt(request), request.checks
        assert outcome.result
        unstable = [trial for trial in outcome.result.trials if trial.status is Status.UNSTABLE]
        undecided = outcome.result.best is None or (outcome.result.verified == "none" and not outcome.is_void)
        if not (unstable and undecided) or checks.reference or self._choice.settings.is_strict:
            return outcome
        everything = replace(checks, scratch=tuple(sorted({name for name, _ in request.call.pointers})))
        outcome = self._attempt(replace(request, checks=everything))
        reason = f"{unstable[0].detail.removesuffix('.')}. To have its other outputs checked, list that one in scratch="
        return replace(outcome, warnings=[*outcome.warnings, _UNVERIFIED.format(self._choice.name, reason)])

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
        choice, (problem, kernel) = self._choice, self._problem(request)
        if reason := why_no_gate(request.device):
            self._warnings.append(f"Configs are timed with torch's plain events, since {reason}")
        with self._store() as store:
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
        is_void, blanks = kernel.findings.evidence
        covers_the_like = not (is_void or blanks or request.call.tables)  # a table does not show its tensors' shapes
        if self._is_kept and covers_the_like and result.best is not None and result.verified != "none":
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
        kernel = LiveKernel(choice.name, request, choice.listed.space, self._pace)
        if request.checks.isolate:
            from truetune.integrations.triton.isolation import vetter

            kernel.vetter = vetter
        job = Job(kernel, workloads=[Workload(choice.workload)], reference=request.checks.reference)
        (problem,) = prepare(job, options, self._cluster)
        return problem, kernel

    def _result(self, problem: Problem, kernel: LiveKernel, store: Store, before: Record | None) -> Result:
        def discard() -> None:
            if stored := find_stored(problem, store):
                store.discard(stored)

        try:
            result = run_job(problem, store, self._cluster, self._started)
            if (
                before
                and before.pick
                and PROVES_NOTHING in before.pick.warnings
                and not kernel.findings.evidence.is_void
            ):
                discard()
                kernel.findings.will_time = True
                result = run_job(problem, store, self._cluster, self._started)
        except DeviceLost:
            raise TuningError(self._fault_message(problem, store)) from None
        except (Uncopied, *NO_MEMORY):
            if not (before and before.pick):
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
        return (
            f"{self._choice.name}: a config faulted, and this process can no longer use the device {listing(crashed)}\n"
            "The next run skips that config. To survive such faults, pass isolate=True."
        )


def _write(record: Record, problem: Problem, store: Store) -> None:
    with store.tuning(stored_key(problem, store), record.info) as stored, stored.together():
        stored.start_over(enumerate(record.trials))
        stored.add_rounds(record.rounds)
        if record.baseline:
            stored.set_baseline(record.baseline)
        if record.pick:
            stored.set_pick(record.pick)
