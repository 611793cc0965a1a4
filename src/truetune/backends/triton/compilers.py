"""Compiling the configs of a live call on all cores."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import torch

from truetune.backends.triton.compiling import AbsentDriver
from truetune.backends.triton.op import HookedLaunch
from truetune.backends.triton.pace import Pace
from truetune.backends.triton.request import Request
from truetune.backends.triton.slots import CompilerSlots
from truetune.capture.redirect import Redirection
from truetune.core.config import Config
from truetune.core.memory import Region
from truetune.devices.torch.memory import TorchMemory
from truetune.toolchain.triton import internals
from truetune.toolchain.triton.kernels import innermost
from truetune.workers.forks import Forks, may_fork

T = TypeVar("T")

_FEWEST_FORKS = 4  # fewer compile as fast on threads
_BACKGROUND_NICENESS = 10


class Compilers:
    """Compiles `width` configs at once. In the background only forks run at once, as threads would slow the caller."""

    def __init__(self, request: Request, width: int, pace: Pace) -> None:
        self._request, self.width, self._pace = request, width, pace
        self._stream = torch.get_device_module(request.device).current_stream()
        self._slots = CompilerSlots(1 if pace.in_background else width)
        self._forks: Forks | None = None
        self._may_fork = (width >= _FEWEST_FORKS or pace.in_background) and not internals.always_compiles()
        self._throwaway: dict[str, Region] | None = None  # copies of the tensors, for hooks to write to
        self._copying, self._launcher = threading.Lock(), threading.Lock()
        self._has_launcher = False

    def start(self, configs: Iterable[Config]) -> None:
        """Fork if any of these configs is not in Triton's cache. Call it before any thread enters the compiler."""
        internals.prepare_backend(innermost(self._request.kernel))
        if self._may_fork and may_fork() and any(map(self._is_missing, configs)):
            driver = internals.active_driver()
            absent = AbsentDriver(driver.get_current_target(), driver.get_current_device())
            with suppress(OSError):
                self._forks = Forks(lambda config: self._compile_without_device(config, absent), self.width)

    def load(self, config: Config, describe: Callable[[Any], T]) -> T:
        """Compile and load a config, from any thread, and return what `describe` makes of the compiled kernel."""
        torch.get_device_module(self._request.device).set_device(self._request.device)
        if forks := self._forks:
            forks.run(config)
        with self._slots.take():
            compiler = self._hooked(config)
            with self._pace.compiling():
                compiled = compiler.compile()
                if self._pace.in_background:
                    internals.build_launcher(compiled)
            if self._has_launcher:
                return describe(self._loaded(compiled))
        with self._launcher:  # the first load has a C compiler build the launcher that all will share
            self._loaded(compiled)
            self._has_launcher = True
            return describe(compiled)

    def close(self, at_once: bool = False) -> None:
        forks, self._forks, self._throwaway = self._forks, None, None
        if forks:
            forks.close(at_once)

    def _is_missing(self, config: Config) -> bool:
        return internals.lacks_in_cache(lambda: self._hooked(config).compile(), innermost(self._request.kernel))

    def _loaded(self, compiled: Any) -> Any:
        with self._pace.turn():
            internals.load(compiled)
        return compiled

    def _hooked(self, config: Config) -> HookedLaunch:
        """Run the config's hook. It may set a descriptor's block shape, which the build needs, or write to a tensor."""
        request, given = self._request, self._request.configs(config)
        if not given.pre_hook:
            return request.compiler(given)
        with self._pace.turn(), torch.get_device_module(request.device).stream(self._stream), self._copying:
            if self._throwaway is None:
                live, memory = request.call.in_place(), TorchMemory(request.device)
                self._throwaway = live if request.on_live_tensors else request.call.copies(memory, may_stay=live)
            compiler = request.compiler(given, request.call.on(self._throwaway))
            with Redirection(request.call, self._throwaway, set(), request.on_live_tensors):
                compiler.run_hooks()
        return compiler

    def _compile_without_device(self, config: Config, driver: AbsentDriver) -> None:
        if self._pace.in_background:
            os.setpriority(os.PRIO_PROCESS, 0, max(_BACKGROUND_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
        internals.use_driver(driver)
        self._request.compile(self._request.configs(config))
