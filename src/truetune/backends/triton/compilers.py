"""Compiling the configs of a live call on all cores."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from truetune.backends.triton import internals
from truetune.backends.triton.compiling import AbsentDriver, innermost
from truetune.backends.triton.request import Request
from truetune.backends.triton.turns import Turns
from truetune.core.config import Config
from truetune.core.memory import Region
from truetune.devices.torch.memory import TorchMemory
from truetune.workers.forks import Forks, may_fork

_PROBES = 3  # if so many configs are in Triton's cache, the rest are taken to be
_FEWEST_FORKS = 4  # fewer compile as fast on threads


class Compilers:
    """`width` configs compile at once."""

    def __init__(self, request: Request, width: int) -> None:
        self._request, self._width = request, width
        self._stream = torch.get_device_module(request.device).current_stream()
        self._turns = Turns(width)
        self._forks: Forks | None = None
        self._probes = _PROBES if width >= _FEWEST_FORKS and not internals.always_compiles() else 0
        self._throwaway: dict[str, Region] | None = None
        self._copying, self._forking, self._launcher = threading.Lock(), threading.Lock(), threading.Lock()
        self._has_launcher = False

    def load(self, config: Config, describe: Callable[[Any], Any]) -> Any:
        """Compile and load a config, from any thread, and return what `describe` makes of the compiled kernel."""
        torch.get_device_module(self._request.device).set_device(self._request.device)
        if forks := self._forks_for(config):
            forks.run(config)
        with self._turns.take():
            compiled = self._compile(config)
            if self._has_launcher:
                internals.load(compiled)
                return describe(compiled)
        with self._launcher:  # the first load has a C compiler build the launcher that all will share
            internals.load(compiled)
            self._has_launcher = True
            return describe(compiled)

    def close(self) -> None:
        with self._forking:
            self._probes, self._throwaway = 0, None
            if self._forks:
                self._forks.close()
                self._forks = None

    def _compile(self, config: Config) -> Any:
        request, given = self._request, self._request.configs(config)
        if not given.pre_hook:
            return request.compile(given)
        # The hook may set a descriptor's block shape, which the build needs, or write to a tensor.
        with torch.get_device_module(request.device).stream(self._stream):
            with self._copying:
                regions = self._throwaway = self._throwaway or request.call.copies(TorchMemory(request.device))
            return request.compile(given, request.call.on(regions))

    def _forks_for(self, config: Config) -> Forks | None:
        """Fork at the first config that is not cached, which is before any thread of ours is in the compiler."""
        with self._forking:
            if self._probes and self._is_missing(config) and may_fork():
                self._probes, driver = 0, internals.active_driver()
                absent = AbsentDriver(driver.get_current_target(), driver.get_current_device())
                with suppress(OSError):
                    self._forks = Forks(lambda config: self._compile_without_device(config, absent), self._width)
            self._probes = max(0, self._probes - 1)
            return self._forks

    def _is_missing(self, config: Config) -> bool:
        return internals.lacks_in_cache(lambda: self._compile(config), innermost(self._request.kernel).__name__)

    def _compile_without_device(self, config: Config, driver: AbsentDriver) -> None:
        internals.use_driver(driver)
        self._request.compile(self._request.configs(config))
