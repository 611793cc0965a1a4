"""Passing each launch of a Triton kernel in this process to the task's handler: a `Recording` or a `Serving`.

This is loaded at the start of every process of a program, so it imports little until a kernel is launched. It uses a
few private names of torch's. Those of Inductor are in the module `inductor`.
"""

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from truetune.core.imports import when_imported
from truetune.integrations.programs import trials
from truetune.integrations.programs.task import AsWritten, ProgramTask

if TYPE_CHECKING:
    from truetune.integrations.programs.journal import Journal

_INTERNALS = "truetune.toolchain.triton.internals"


class Handler(Protocol):
    def launch(self, function: Any, args: Any, kwargs: dict[str, Any], grid: Any, as_written: AsWritten) -> Any: ...


class _Process:
    """A task in one process. Its journal and its handler start when they are first needed."""

    def __init__(self, task: ProgramTask) -> None:
        self.task, self._lock = task, threading.RLock()
        self.handler: Handler | None = None
        self.journal: Journal | None = None
        self._has_failed = False

    def start_journal(self) -> None:
        with self._starting():
            from truetune.integrations.programs.journal import Journal

            self.journal = self.journal or Journal(self.task)
            if self.journal.clock:
                trials.untimed = self.journal.clock.ignoring

    def started_handler(self) -> Handler | None:
        if self._has_failed:
            return None
        self.start_journal()
        with self._starting():
            if self.journal and not self.handler:
                from truetune.integrations.programs.recording import Recording
                from truetune.integrations.programs.serving import Serving

                self.handler = (Recording if self.task.captures else Serving)(self.task, self.journal)
        return self.handler

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except Exception as error:  # the program must go on, with truetune or without
            if not self._has_failed:
                print(f"warning: truetune leaves process {os.getpid()} as it is: {error}", file=sys.stderr)
            self._has_failed = True


_process: _Process | None = None


def follow_environment() -> None:
    if task := ProgramTask.of_this_process():
        follow(task)


def follow(task: ProgramTask | None) -> None:
    """Take on a task, or with None leave all launches alone. The journal of any earlier task is then complete."""
    global _process
    earlier, _process = _process, _Process(task) if task else None
    if earlier and earlier.journal:
        earlier.journal.close()
    _patch()


def handler() -> Handler | None:
    return (_process.handler or _process.started_handler()) if _process else None


@functools.cache
def _patch() -> None:
    when_imported(_INTERNALS, _patch_triton)  # if that module imports Triton, it is incomplete until later
    when_imported("triton", _import_internals)
    when_imported("torch", lambda torch: torch.cuda._lazy_call(_start_timing))
    when_imported("torch._inductor.runtime.triton_heuristics", _patch_inductor)
    os.register_at_fork(after_in_child=_begin_anew)


def _begin_anew() -> None:
    """Give a fork a journal and a handler of its own."""
    global _process
    _process = _Process(_process.task) if _process else None
    trials.untimed = nullcontext


def _start_timing() -> None:
    """Called as torch opens the GPU, so that other libraries' kernels count from the first."""
    if _process and (_process.task.captures or _process.task.measures):
        _process.start_journal()


def _import_internals(_: ModuleType) -> None:
    import_module(_INTERNALS)


def _patch_triton(internals: ModuleType) -> None:
    try:
        internals.require()
    except Exception as error:
        print(f"warning: truetune leaves this program's kernels as they are: {error}", file=sys.stderr)
        return
    internals.wrap_launches(_routed_to_handler)
    internals.wrap_timing(trials.trials())


def _routed_to_handler(original: AsWritten) -> AsWritten:
    def run(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup or not (found := handler()):
            return original(function, *args, grid=grid, warmup=warmup, **kwargs)
        return found.launch(function, args, kwargs, grid, original)

    when_imported("torch._dynamo", lambda _: _hide_from_dynamo(run))
    return run


def _hide_from_dynamo(function: Any) -> None:
    """After a graph break, `torch.compile` would otherwise try to compile our own code."""
    with suppress(ImportError):
        from torch._dynamo.eval_frame import set_code_exec_strategy
        from torch._dynamo.types import FrameAction, FrameExecStrategy

        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def _patch_inductor(runtime: ModuleType) -> None:
    from truetune.integrations.programs.inductor import route_launches

    with suppress(AttributeError):  # a later torch has moved these, and its launches are left alone
        route_launches(runtime, handler)
        tuner = runtime.CachingAutotuner
        tuner.benchmark_all_configs = trials.trials()(tuner.benchmark_all_configs)
