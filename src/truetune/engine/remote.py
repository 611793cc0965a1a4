"""The loop's other half: the objects that live in workers."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

from truetune.cache import BuildCache
from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Backend, Device, Passed, Runnable, Runner, StopsItself
from truetune.core.config import Config
from truetune.core.trial import Failure
from truetune.core.workload import Workload


class Builder:
    def __init__(self, backend: Backend, device: Device) -> None:
        self._backend, self._device = backend, device
        self._cache: BuildCache | None = None

    def build(self, config: Config, workload: Workload, key: str) -> tuple[Artifact | Failure, float]:
        """Return the artifact, and the seconds spent compiling: none if it was in the cache."""
        if self._backend.traits.building.cached:
            self._cache = self._cache or BuildCache()
        if self._cache and (found := self._cache.get(key)):
            return found, 0.0
        outcome, seconds = self.compile(config, workload)
        if self._cache and isinstance(outcome, Artifact):
            self._cache.put(key, outcome)
        return outcome, seconds

    def compile(self, config: Config, workload: Workload) -> tuple[Artifact | Failure, float]:
        start = time.perf_counter()
        outcome = self._backend.build(config, workload, self._device)
        return outcome, time.perf_counter() - start

    def twin(self, variant: Runnable) -> Artifact | None:
        assert isinstance(self._backend, StopsItself)
        return self._backend.twin(variant, self._device)


class Station:
    """One device's benches, by workload label."""

    def __init__(self, backend: Backend, device: Device) -> None:
        self._backend, self._device = backend, device
        self._benches: dict[str, Runner] = {}
        self._open = ExitStack()

    def warm(self) -> None:
        self._backend.warm(self._device)

    def open(self, case: Case) -> float:
        bench = self._benches[case.workload.label] = self._open.enter_context(self._backend.open(self._device, case))
        return bench.tick

    def check(self, workload: str, variant: Runnable, limit_s: float, adopt: bool) -> Passed | Failure:
        return self._benches[workload].check(variant, limit_s, adopt)

    def time(self, workload: str, order: Sequence[Runnable], limit_s: float) -> tuple[list[float], list[str]]:
        """Return the samples, and the warnings that have come up since the last round."""
        bench = self._benches[workload]
        samples = bench.time(order, limit_s)
        warnings = list(bench.warnings)
        bench.warnings.clear()
        return samples, warnings

    def close(self) -> None:
        self._benches.clear()
        self._open.close()
