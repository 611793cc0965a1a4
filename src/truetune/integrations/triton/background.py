"""`background=True`: a tuning on a thread of its own.

It uses the device only in short turns, while one of the program's calls waits in `Background.lend`.
"""

import atexit
import contextvars
import functools
import inspect
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, TypeVar

import torch

from truetune.backends.triton.live_runner import Uncopied
from truetune.backends.triton.pace import THREAD_NAME, BorrowedTime
from truetune.backends.triton.request import Request
from truetune.capture.access import read_access
from truetune.capture.call import LiveCall
from truetune.capture.redirect import Redirection
from truetune.capture.tables import followed
from truetune.core.backend import Backend, Device
from truetune.core.worker import Worker
from truetune.devices.torch.devices import is_capturing
from truetune.devices.torch.instruments import build_instruments, load_instruments, measuring
from truetune.devices.torch.memory import TorchMemory
from truetune.devices.torch.modes import plain_torch, same_random_numbers
from truetune.integrations.programs.trials import thread
from truetune.integrations.triton.choosing import Choice
from truetune.integrations.triton.collector import rare_full_collections
from truetune.integrations.triton.outcome import Outcome
from truetune.integrations.triton.tuning import NO_MEMORY, Tuning
from truetune.integrations.triton.watch import Watch
from truetune.toolchain.triton.internals import interpreting, ir_of
from truetune.toolchain.triton.kernels import heuristics_of, innermost
from truetune.workers.inline import InlineWorker
from truetune.workers.local import LocalCluster

T = TypeVar("T")

_LENT_S = 0.01  # turns may begin for so long in one call
_DRAIN_S = 0.015  # a call waits so long for the work that is queued on the device, and then skips its turn
_MOST_SKIPPED = 64  # turns in a row. The next is given however much is queued
_EXIT_S = 1.0  # at exit, the longest wait for a thread to leave the compiler


class Background:
    """One key's tuning. A process runs one at a time, so that it holds one set of copies and one set of compilers."""

    running: ClassVar["Background | None"] = None
    starting: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, choice: Choice, running_now: Any, watch: Watch | None) -> None:
        """`running_now` is the `triton.Config` that serves meanwhile. `watch` is as for a `Tuning`."""
        self._pace, self._device = BorrowedTime(), choice.request.device
        self._skipped = 0
        self._outcome: Future[Outcome | None] = Future()
        self._stream = None if self._device.type == "cpu" else torch.get_device_module(self._device).current_stream()
        self._tuning: Tuning | None = None
        self._runs_users_code, self._has_grad = choice.request.runs_users_code, torch.is_grad_enabled()
        self._default_device = torch.get_default_device()
        try:
            choice.request = _detached(choice, running_now)
        except (Uncopied, *NO_MEMORY):
            self._outcome.set_result(None)
            return
        self._tuning = Tuning(choice, watch, pace=self._pace, cluster=_Cluster(self._pace))
        self._tuning.start_compilers(choice.request)
        self._pace.begin()
        Background.running = self
        context = contextvars.copy_context()  # it holds Triton's allocator
        threading.Thread(target=context.run, args=(self._work, choice.request), name=THREAD_NAME, daemon=True).start()

    @property
    def is_done(self) -> bool:
        return self._outcome.done()

    def outcome(self) -> Outcome | None:
        """Return None if the call cannot be tuned on copies. Raise what the tuning raised."""
        return self._outcome.result()

    def lend(self) -> None:
        """Give the tuning the device for a moment, if it is waiting for it."""
        if self._pace.waiting and not is_capturing(self._device) and measuring.acquire(blocking=False):
            try:
                if self._has_drained():
                    with same_random_numbers(self._device) if self._runs_users_code else nullcontext():
                        self._pace.lend(_LENT_S)
            finally:
                measuring.release()

    def _has_drained(self) -> bool:
        """Return whether the device's queue empties soon. If not, a turn would hold up the call for too long."""
        streams = {self._stream, torch.get_device_module(self._device).current_stream()} if self._stream else ()
        deadline = time.monotonic() + _DRAIN_S
        while self._skipped < _MOST_SKIPPED and not all(stream.query() for stream in streams):
            if time.monotonic() > deadline:
                self._skipped += 1
                return False
            time.sleep(2e-4)
        self._skipped = 0
        return True

    def _work(self, request: Request) -> None:
        assert self._tuning
        thread.is_in_a_trial = True
        try:
            with rare_full_collections(), ExitStack() as stack:
                if self._stream:
                    torch.get_device_module(self._device).set_device(self._device)
                    stack.enter_context(torch.get_device_module(self._device).stream(self._stream))
                if self._default_device.type != "cpu":
                    stack.enter_context(self._default_device)
                stack.enter_context(torch.set_grad_enabled(self._has_grad))
                with self._pace.compiling():
                    load_instruments(self._device)
                    build_instruments(self._device)
                self._outcome.set_result(self._tuning.checked(request))
        except (Uncopied, *NO_MEMORY):
            self._outcome.set_result(None)
        except Exception as error:
            self._outcome.set_exception(error.with_traceback(None))  # its frames hold the copies
        finally:
            self._tuning.stop_compilers()
            self._tuning = Background.running = None

    @classmethod
    def abandon(cls) -> None:
        """At exit: stop the compilers. The tuning's threads never get another turn."""
        if (running := cls.running) and (tuning := running._tuning):
            running._pace.stop(_EXIT_S)
            tuning.stop_compilers(at_once=True)

    @classmethod
    def forget(cls) -> None:
        """In a fork, which has none of the tuning's threads."""
        if running := cls.running:
            running._outcome = Future()
            running._outcome.set_result(None)
        cls.running, cls.starting = None, threading.Lock()


atexit.register(Background.abandon)
os.register_at_fork(after_in_child=Background.forget)


def _detached(choice: Choice, running_now: Any) -> Request:
    """Return the request with nothing in it that the caller may change later: copied tensors, and grids as numbers."""
    request, call = choice.request, choice.request.call
    with plain_torch(request.device):
        if call.uncopied():
            raise Uncopied("some of its tensors cannot be copied", by_address=False)
        call = followed(call) if _may_use_addresses(request, running_now) else call
        call = call.snapshot(TorchMemory(request.device))
        filled: set[str] = set()
        with Redirection(call, call.in_place(), filled, may_write_live=True):
            grids = {choice.listed.describe(each): _grid(request.kernel, call, each) for each in choice.configs}
        if filled:
            raise Uncopied("its grid function writes to a tensor", by_address=False)
    return replace(request, call=call, grids=grids)


def _may_use_addresses(request: Request, config: Any) -> bool:
    if interpreting() or config.pre_hook:
        return True
    access = read_access(ir_of(request.compile(config)), request.call.passed)
    return bool(access.loaded or access.hides_code)


def _grid(kernel: Any, call: LiveCall, config: Any) -> Any:
    """Return a config's grid, as Triton would work it out. On an error, return a function that raises it in a trial."""
    named = call.named() | config.all_kwargs()
    if not callable(grid := named["grid"]):
        return grid
    parameters = inspect.signature(innermost(kernel).fn).parameters
    try:
        for name, rule in heuristics_of(kernel):
            named[name] = rule(dict(named))
        return grid({name: named.get(name, each.default) for name, each in parameters.items()})
    except Exception as error:
        return functools.partial(_raise, error)


def _raise(error: Exception, arguments: Any) -> NoReturn:
    raise error


class _Cluster(LocalCluster):
    """Builds on threads of this process, and measures only during turns."""

    def __init__(self, pace: BorrowedTime) -> None:
        super().__init__()
        self._pace = pace

    def builders(self, backend: Backend, state: Any, device: Device, count: int | None) -> Worker:
        usual = super().builders(backend, state, device, count)
        return usual if backend.traits.building.instant else _Builders(state, usual.size)

    def measurer(self, backend: Backend, state: Any, device: Device) -> Worker:
        return _Measurer(state, self._pace)


class _Measurer(InlineWorker):
    def __init__(self, state: Any, pace: BorrowedTime) -> None:
        super().__init__(state)
        self._pace = pace

    def submit(self, function: Callable[..., T], *arguments: Any, limit_s: float | None = None) -> Future[T]:
        with self._pace.turn():
            return super().submit(function, *arguments)

    def close(self) -> None:
        with self._pace.turn():
            super().close()


class _Builders(InlineWorker):
    """Runs each build on a daemon thread. Python would wait at exit for the threads of a pool."""

    def submit(self, function: Callable[..., T], *arguments: Any, limit_s: float | None = None) -> Future[T]:
        future: Future[T] = Future()

        def build() -> None:
            try:
                future.set_result(function(self._state, *arguments))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=build, name=THREAD_NAME, daemon=True).start()
        return future
