"""The objects that live in workers, and answer the engine's requests."""

import gc
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Backend, Device, Disagreement, Extra, Passed, Runnable, Runner, StopsItself
from truetune.core.config import Config
from truetune.core.energy import Meter
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.worker import Retired
from truetune.core.workload import Workload
from truetune.engine.session.large_code import Parcel
from truetune.measure.energy import idle_watts
from truetune.toolchain.cache import BuildCache
from truetune.workers.blame import stop_if_machines_fault

_COPIES = 4  # of an array that the checker holds, at most
_MOST_ARRAYS = 2048  # each takes some of the memory mappings that a process may have


class Builder:
    def __init__(self, backend: Backend, device: Device, cached: bool = True) -> None:
        self._backend, self._device, self._cached = backend, device, cached and backend.traits.building.cached
        self._cache: BuildCache | None = None

    def build(self, config: Config, wanted: Mapping[str, Workload]) -> tuple[dict[str, Artifact | Failure], float]:
        """Return the artifacts by their keys, and the seconds spent compiling: none for those in the cache."""
        built = {key: self._build(config, workload, key) for key, workload in wanted.items()}
        return {key: outcome for key, (outcome, _) in built.items()}, sum(seconds for _, seconds in built.values())

    def _build(self, config: Config, workload: Workload, key: str) -> tuple[Artifact | Failure, float]:
        if self._cached:
            self._cache = self._cache or BuildCache()
        if self._cache and (found := self._cache.get(key)):
            return found, 0.0
        start = time.perf_counter()
        outcome = self._backend.build(config, workload, self._device)
        if isinstance(outcome, Failure):
            stop_if_machines_fault(outcome)
        elif self._cache:
            self._cache.put(key, outcome)
        return outcome, time.perf_counter() - start

    def twin(self, runnable: Runnable) -> Artifact | None:
        assert isinstance(self._backend, StopsItself)
        return self._backend.twin(runnable, self._device)


class NoRoom(NamedTuple):
    """Memory ran out, and every case was closed. `alone` means that no other had been open."""

    alone: bool


class Reply(NamedTuple):
    value: Any
    warnings: list[str]
    closed: list[str]  # the cases that were closed to make room


class _Open(NamedTuple):
    runner: Runner
    closing: ExitStack
    load: float  # the share of the worker's room that it takes


class DeviceState:
    """One device's runners, by the name of their case. Requests come through `answer`."""

    def __init__(self, backend: Backend, device: Device, host_bytes: int) -> None:
        self._backend, self._device, self._host_bytes = backend, device, host_bytes
        self._open: dict[str, _Open] = {}
        self._closed: list[str] = []
        self._room = 1.0
        self._code: dict[int, bytes] = {}
        self._last: dict[str, Any] = {}  # the inputs' bytes in the case that was opened last, by name

    def warm(self) -> None:
        self._backend.warm(self._device)

    def retire(self) -> NoReturn:
        """End this process, so that the next request gets a fresh one."""
        raise Retired(Failure(Status.CRASHED, "it was retired."), fatal=True)

    def answer(self, action: Callable[..., Any], name: str, parcel: Parcel) -> Reply:
        arguments = parcel.opened(self._code)
        try:
            value = action(self, name, *arguments)
        except CandidateError as error:
            if error.fatal:
                stop_if_machines_fault(error.failure)
                raise
            value = error.failure
        except MemoryError:
            value, self._room = NoRoom(self._open.keys() <= {name}), self._load() / 2
        if isinstance(value, Failure | Disagreement):
            stop_if_machines_fault(value if isinstance(value, Failure) else value.failure)
        if isinstance(value, NoRoom):
            self.close()
            gc.collect()
        closed, self._closed = self._closed, []
        return Reply(value, self._open[name].runner.take_warnings() if name in self._open else [], closed)

    def open(self, name: str, case: Case, unsent: Collection[str] = ()) -> float:
        """Cases are used in turn, so the newest makes way. Closing the oldest would close each just before its turn.

        The `unsent` inputs have the same bytes as in the case before.
        """
        shared = {each: self._last[each] for each in unsent}
        case, shared_bytes = case.with_data(shared), sum(each.nbytes for each in shared.values())
        self._last, own_bytes = case.data, case.nbytes - shared_bytes
        copies = _COPIES * own_bytes + shared_bytes
        on_device = copies / self._device_bytes if self._device_bytes else 0.0
        on_host = (2 * own_bytes if self._device_bytes else copies) / self._host_bytes
        load = max(on_device, on_host, len(case.arrays) / _MOST_ARRAYS)
        while self._open and self._load() + load > self._room:
            self._close_newest()
        with ExitStack() as closing:
            runner = closing.enter_context(self._backend.open(self._device, case))
            self._open[name] = _Open(runner, closing.pop_all(), load)
        return runner.tick

    def check(self, name: str, runnable: Runnable, limit_s: float, adopt: bool) -> Passed | Failure:
        return self._open[name].runner.check(runnable, limit_s, adopt)

    def check_extra(self, name: str, extra: Extra, runnable: Runnable, baseline: Runnable, limit_s: float) -> Any:
        return self._open[name].runner.check_extra(extra, runnable, baseline, limit_s)

    def blind_spots(self, name: str) -> list[str] | None:
        return self._open[name].runner.blind_spots()

    def time(self, name: str, orders: Sequence[Sequence[Runnable]], limit_s: float, moving_s: float) -> list[float]:
        """Time each order with code and data in new places, until moving them has cost `moving_s`."""
        runner, samples = self._open[name].runner, list[float]()
        for order in orders:
            start = time.perf_counter()
            if len(orders) > 1 and moving_s > 0:
                runner.relocate()
            samples += (taken := runner.time(order, limit_s))
            moving_s -= time.perf_counter() - start - sum(taken)
        return samples

    def energy(self, name: str, runnable: Runnable, span_s: float, limit_s: float, moving: bool) -> float:
        runner = self._open[name].runner
        if moving:
            runner.relocate()
        return runner.energy(runnable, self._meter(), span_s, limit_s)

    def idle_watts(self) -> float:
        return idle_watts(self._meter())

    def require_meter(self) -> None:
        self._meter()

    def _meter(self) -> Meter:
        if (meter := self._backend.meter(self._device)) is None:
            raise InputError(
                f"{self._device.name} has no energy counter that truetune can read for this kind of kernel. Tuning for "
                "energy needs an NVIDIA GPU, from Volta on, and a CUDA, Triton, OpenCL or function job. Tune for time."
            )
        return meter

    @cached_property
    def _device_bytes(self) -> int | None:
        free = self._backend.free_bytes(self._device)
        return free and free // 2  # the rest is for the copies that validation makes

    def _load(self) -> float:
        return sum(each.load for each in self._open.values())

    def _close_newest(self) -> None:
        name, newest = self._open.popitem()
        self._closed.append(name)
        newest.closing.close()

    def close(self) -> None:
        while self._open:
            self._close_newest()
