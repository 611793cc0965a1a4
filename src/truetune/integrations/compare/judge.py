"""Judging one candidate after another, for as long as a program lives. None of the user's code runs in this process.

A `TunerProcess` keeps the old side and its cases, until a file changes that went into those. Between two verdicts it
starts the workers of the next one, so that they have opened the device by the time that they are needed.
"""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from truetune.backends.function.first_call import limited_unless_compiling
from truetune.backends.function.kernel import warm_without_a_job
from truetune.core.backend import Device
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError, Status
from truetune.core.workload import canonical
from truetune.engine.comparing import Comparisons
from truetune.engine.session.deadlines import DEFAULT_TIMEOUT_S
from truetune.engine.session.options import Options
from truetune.engine.session.session import open_session
from truetune.integrations.compare.forms import files_of, imports_for, open_task
from truetune.integrations.compare.judged import Judged, judge_each
from truetune.integrations.compare.task import CompareSetup, Task, named
from truetune.workers import reads, reserve
from truetune.workers.server import WorkerOptions
from truetune.workers.tuner import TunerProcess, TunerState, Waiting
from truetune.workers.users_file import read_modules_again

_WORKERS = 2  # that a verdict takes: one measures, and one checks in a fresh process


@dataclass(frozen=True)
class Question:
    """All that a verdict depends on, apart from the candidate."""

    setup: CompareSetup
    options: Options
    ray: str | None = None


class Answer(NamedTuple):
    judged: Judged
    files: reads.Used  # those that went into the verdict
    old_side: str | None  # its `Task.identity`, or None if it could not be loaded


class _Workers(NamedTuple):
    """What the latest verdict's workers needed."""

    imports: tuple[str, ...]
    device: Device


class Judge:
    def __init__(self) -> None:
        self._process: TunerProcess | None = None
        # What the process was opened for: the question, and the candidate if that is in a file of the old side.
        self._holds: tuple[Question, str | None] | None = None
        self._lasting: reads.Stamps = {}  # the files that went into what the process keeps
        self._workers: _Workers | None = None
        self._expects_another_old = False  # the candidate's file is among those, so its next save outdates them
        self._old = ""  # of the latest question
        self.generated: set[str] = set()  # what the sides wrote or loaded in the latest verdict, or since

    def judge(self, question: Question, new: str, waiting: Waiting) -> Answer:
        """Return an answer, also where bad input allows no verdict. If `waiting` raises, all work stops at once."""
        setup = question.setup
        try:
            path = named(new, setup.folder)[0]
            is_in_old = path in files_of(setup, [])
            process = self._process_for(question, new if is_in_old else None, imports_for(setup, [new]))
        except InputError as error:
            return Answer(Judged(new, error=str(error)), reads.Used({}, {}, {}), None)
        old_side = None
        try:
            judged, old_side, workers = process.call(waiting, _judge, question, new, is_in_old)
            self._workers = workers or self._workers
        except InputError as error:
            judged = Judged(new, error=str(error))
        except CandidateError as error:
            advice = " If it needs longer, raise the trial timeout." if error.failure.status is Status.TIMEOUT else ""
            judged = Judged(new, error=f"while {setup.old} was loaded, {error.failure.detail}{advice}")
        except BaseException:
            files = process.files_used()
            self.generated.update(files.written, files.loaded)
            self.close()
            raise
        files = process.files_used()
        self.generated = {*files.written, *files.loaded}
        self._lasting = reads.updated(files.lasting | self._lasting, files.written)
        files = files._replace(read=files.read | self._lasting, lasting=self._lasting)
        self._expects_another_old = str(path) in self._lasting
        if old_side is None:
            self.close()
        return Answer(judged, files, old_side)

    def get_ready(self) -> None:
        """Start the next verdict's workers. If the candidate's file went into the old side, start that anew too."""
        if not self._workers:
            return
        if self._expects_another_old:
            self.close()
        self._process = self._process or _new_process(self._workers.imports)
        self._process.start(_get_ready, self._workers)

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process, self._holds, self._lasting = None, None, {}

    def _process_for(self, question: Question, new_in_old: str | None, imports: list[str]) -> TunerProcess:
        """Keep the present process if it holds this old side, unchanged, or holds none and has the right imports."""
        wanted = question, new_in_old
        if question.setup.old != self._old:
            self._old, self._workers = question.setup.old, None
        if self._workers:  # `imports` is a guess, which may miss what a helper module imports
            imports = [*imports, *self._workers.imports]
        if self._holds:
            is_fit = self._holds == wanted
        else:
            is_fit = self._process is not None and self._process.has_frameworks == WorkerOptions(imports).has_frameworks
        if not is_fit or reads.changed(self._lasting):
            self.close()
        self._process = self._process or _new_process(imports)
        self._holds = wanted
        return self._process


def _new_process(imports: Sequence[str]) -> TunerProcess:
    return TunerProcess([*imports, __name__, "truetune.integrations.compare.python_files"], notes_reads=True)


class _Kept(NamedTuple):
    """What the tuner's process keeps from one verdict to the next."""

    task: Task
    comparisons: Comparisons
    old_side: str
    closing: ExitStack  # keeps the others open. It is never closed, since the process is killed at the end


def _judge(inside: TunerState, question: Question, new: str, is_in_old: bool) -> tuple[Judged, str, _Workers | None]:
    if not inside.kept:
        inside.kept = _opened(question, new, is_in_old)
    task, comparisons, old_side, _ = inside.kept
    read_modules_again()
    found: list[Judged] = []
    judge_each(task, comparisons, [new], question.setup.wants_traces, lambda _, judged: found.append(judged))
    workers = None
    problem = comparisons.latest
    if problem and not question.ray and not problem.devices[0].exclusive:
        workers = _Workers(problem.backend.traits.hosting.imports, problem.devices[0])
    return _plain(found[0]), old_side, workers


def _plain(judged: Judged) -> Judged:
    """Make the workloads' values plain data, since the process that receives them loads no user's code or framework."""
    if not (result := judged.result):
        return judged
    picks = [replace(each, workload=canonical(each.workload)) for each in result.picks]
    return replace(judged, result=replace(result, picks=picks, short_names={}))


def _opened(question: Question, new: str, is_in_old: bool) -> _Kept:
    """Open the old side. If the candidate is in one of its files, loading gets a candidate's time limit."""
    options, stack = question.options, ExitStack()
    limit = limited_unless_compiling(options.trial_timeout or DEFAULT_TIMEOUT_S) if is_in_old else nullcontext()
    with reads.lasting(), limit:
        task = stack.enter_context(open_task(question.setup, [new]))
        old_side = task.identity() if is_in_old else ""
    session = stack.enter_context(open_session(ray=question.ray))
    return _Kept(task, stack.enter_context(session.comparisons(options, repeats=not is_in_old)), old_side, stack)


def _get_ready(inside: TunerState, workers: _Workers) -> None:
    if inside.kept:
        inside.kept.comparisons.settle()
    imports = ["truetune.engine.session.remote", warm_without_a_job.__module__, *workers.imports]
    reserve.fill(_WORKERS, WorkerOptions(imports), partial(warm_without_a_job, workers.device))
