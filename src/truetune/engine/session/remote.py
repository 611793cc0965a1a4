"""The objects that live in workers, and answer the engine's requests."""

import gc
import itertools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, TypeVar

from truetune.cases.on_gpu import usable_on
from truetune.cases.recipe import Made, Maker, Recipe, WorkersMaker
from truetune.cases.shelf import Report, Shelf
from truetune.core.arguments import Case, Role
from truetune.core.backend import Artifact, Backend, Device, Disagreement, Extra, Passed, Runnable, Runner, StopsItself
from truetune.core.config import Config
from truetune.core.energy import Meter
from truetune.core.errors import InputError
from truetune.core.explanation import Profile
from truetune.core.faults import lacks_memory
from truetune.core.memory import LARGE, Bytes, Region
from truetune.core.notices import Notice
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.worker import Retired
from truetune.core.workload import Workload
from truetune.engine.session.large_code import Parcel
from truetune.measure.energy import idle_watts
from truetune.toolchain.cache import BuildCache
from truetune.verify.chunks import size_of
from truetune.workers import pausing
from truetune.workers.blame import stop_if_machines_fault

T = TypeVar("T")

_OPEN_ALONE = 128 << 20  # bytes. A case this large is closed before another of its workload is made
_HANDOVER_S = 5.0  # how long a GPU may take to free the memory of a worker that has ended
_AMPLE = 4  # times the memory that a worker has taken. With so much free, its successor need not wait for it to end
_COPIES = 4  # the most copies of an array that the checker holds
_MOST_ARRAYS = 2048  # in all open cases. Each takes some of the memory mappings that a process may have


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
    notices: list[Notice]
    closed: list[str]  # the cases that were closed to make room


class Timed(NamedTuple):
    samples: list[float]
    timer: str
    tick: float


class _Open(NamedTuple):
    runner: Runner
    closing: ExitStack
    made: Made
    load: float  # the share of the worker's room that it takes


def _place(data: Bytes) -> int:
    return data.address if isinstance(data, Region) else id(data)


class DeviceState:
    """One device's runners, by the name of their case. Requests come through `answer`.

    A job's first worker makes the cases before their shapes have settled the backend, and is given that afterwards.
    """

    def __init__(self, maker: Maker | None, host_bytes: int) -> None:
        self._shelf, self._host_bytes, self._is_bound = Shelf(maker, host_bytes), host_bytes, False
        self._open: dict[str, _Open] = {}
        self._closed: list[str] = []  # since the last reply
        self._room = 1.0  # the most that the open cases' loads may add up to. It falls when memory runs out
        self._code: dict[int, bytes] = {}  # the large binaries that have been sent
        self._received: dict[str, Any] = {}  # the inputs' bytes in the kept case that came last, by name

    def bind(self, backend: Backend, device: Device, pause: pausing.Pause | None = None) -> None:
        self._backend, self._device, self._pause, self._is_bound = backend, device, pause, True
        self._gpu = device.index if device.arch else None
        if self._shelf.maker and self._gpu is not None:
            self._shelf.maker.gpu = self._gpu

    def start_measuring(self, backend: Backend, device: Device, pause: pausing.Pause | None) -> None:
        self.bind(backend, device, pause)
        self.warm()

    def warm(self) -> None:
        if self._is_bound:
            pausing.own = self._pause
            self._backend.warm(self._device)

    def retire(self) -> NoReturn:
        """End this process, so that the next request gets a fresh one."""
        retired = Retired(Failure(Status.CRASHED, "it was retired."), fatal=True)
        if self._first_free_bytes and (free := self._backend.free_bytes(self._device)):
            taken = self._first_free_bytes - free + sum(each.made.case.nbytes for each in self._open.values())
            retired.leaves_room = free > _AMPLE * taken
        raise retired

    def answer(self, action: Callable[..., Any], name: str, parcel: Parcel) -> Reply:
        """Call one of the methods below on the case `name`. If memory runs out, close all cases and reply `NoRoom`."""
        arguments = parcel.opened(self._code)
        try:
            value = action(self, name, *arguments)
        except CandidateError as error:
            if error.fatal:
                stop_if_machines_fault(error.failure)
                raise
            value = error.failure
        except MemoryError:
            value = NoRoom(alone=self._open.keys() <= {name})
            self._room = self._load() / 2
        if isinstance(value, Failure | Disagreement):
            stop_if_machines_fault(value if isinstance(value, Failure) else value.failure)
        if isinstance(value, NoRoom):
            self.close()
            gc.collect()
        closed, self._closed = self._closed, []
        return Reply(value, self._open[name].runner.take_notices() if name in self._open else [], closed)

    def has_the_jobs_functions(self) -> bool:
        return isinstance(self._shelf.maker, WorkersMaker) and self._shelf.maker.arrived_whole()

    def report(self, name: str, recipe: Recipe, room: int, repeats: bool | None) -> Report:
        return self._making(recipe, lambda: self._shelf.report(name, recipe, room, repeats), 0.0)

    def open(self, name: str, recipe: Recipe, unsent: Collection[str] = ()) -> float:
        """Open a case, and return the timer's tick.

        If there is no room, the newest cases are closed. Cases are used in turn, so closing the oldest would close each
        just before its turn.

        The `unsent` inputs of a kept case have the same bytes as in the one before.
        """
        if kept := recipe.kept:
            kept = kept.with_data({each: self._received[each] for each in unsent})
            recipe, self._received = replace(recipe, kept=kept), kept.data
        made = self._making(recipe, lambda: self._shelf.take(name, recipe), _HANDOVER_S)
        case = usable_on(made.case, self._gpu)
        load = self._load_of(case)
        while self._open and self._load() + load > self._room:
            self._close(next(reversed(self._open)))
        with ExitStack() as closing:
            runner = closing.enter_context(self._backend.open(self._device, case))
            self._open[name] = _Open(runner, closing.pop_all(), made, load)
        return runner.clock.tick

    def _making(self, recipe: Recipe, make: Callable[[], T], patience_s: float) -> T:
        """Make room for a case, and make it. If memory is short with no case open, keep trying for `patience_s`."""
        for name in [name for name, each in self._open.items() if each.made.case.workload == recipe.workload]:
            if self._open[name].made.case.nbytes >= _OPEN_ALONE and self._unshared_bytes(name) >= _OPEN_ALONE:
                self._close(name)
        gives_up = time.monotonic() + patience_s
        for attempt in itertools.count():
            try:
                found = make()
                break
            except (InputError, MemoryError) as error:
                if not (self._is_bound and lacks_memory(error)):
                    raise
                if attempt and (self._open or time.monotonic() > gives_up):
                    raise MemoryError from None
            self._shelf.clear()
            gc.collect()  # a case that was closed may still hold its arrays
            time.sleep(0.1 if attempt else 0)
        for name in self._shelf.refilled({name: each.made for name, each in self._open.items()}):
            self._close(name)
        return found

    def _unshared_bytes(self, name: str) -> int:
        """Return how much of an open case would be freed with it."""
        case = self._open[name].made.case
        others = {
            _place(data) for key, each in self._open.items() if key != name for data in each.made.case.data.values()
        }
        return case.nbytes - sum(size_of(data) for data in case.data.values() if _place(data) in others)

    def _load_of(self, case: Case) -> float:
        """Return the share of the worker's room that a case takes: of device memory, host memory or mappings.

        An array that it shares with the newest open case counts for less.
        """
        latest = next(reversed(self._open.values()), None)
        held = set(map(_place, latest.made.case.data.values())) if latest else set()
        own = copies = 0
        for array in (*case.held, *case.returned):
            size, is_shared = array.layout.nbytes, array.data is not None and _place(array.data) in held
            is_read_in_place = size >= LARGE and array.role is Role.IN
            if not is_shared:
                own += size
                copies += size if is_read_in_place else _COPIES * size
            elif not is_read_in_place:
                copies += size
        if self._device_bytes:
            on_device = copies / self._device_bytes
            on_host = 0 if any(isinstance(each, Region) for each in case.data.values()) else 2 * own
        else:
            on_device, on_host = 0.0, copies
        return max(on_device, on_host / self._host_bytes, len(case.arrays) / _MOST_ARRAYS)

    def check(
        self, name: str, runnable: Runnable, base: Runnable | None, limit_s: float, adopt: bool
    ) -> Passed | Failure:
        return self._open[name].runner.check(replace(runnable, base=base), limit_s, adopt)

    def check_extra(self, name: str, extra: Extra, runnable: Runnable, baseline: Runnable, limit_s: float) -> Any:
        return self._open[name].runner.check_extra(extra, runnable, baseline, limit_s)

    def blind_spots(self, name: str) -> list[Notice] | None:
        return self._open[name].runner.blind_spots()

    def time(self, name: str, orders: Sequence[Sequence[Runnable]], limit_s: float, moving_s: float) -> Timed:
        """Time each order with code and data in new places, until moving them has cost `moving_s`."""
        runner, samples = self._open[name].runner, list[float]()
        for order in orders:
            start = time.perf_counter()
            if len(orders) > 1 and moving_s > 0:
                runner.relocate()
            taken = runner.time(order, limit_s)
            samples += taken
            moving_s -= time.perf_counter() - start - sum(taken)
        return Timed(samples, runner.clock.name, runner.clock.tick)

    def energy(self, name: str, runnable: Runnable, span_s: float, limit_s: float, moving: bool) -> float:
        runner = self._open[name].runner
        if moving:
            runner.relocate()
        return runner.energy(runnable, self._meter(), span_s, limit_s)

    def profile(self, name: str, runnable: Runnable, limit_s: float, counts_bytes: bool) -> Profile | None:
        return self._open[name].runner.profile(runnable, limit_s, counts_bytes)

    def peak(self, name: str, what: str, size: int) -> float | None:
        return self._open[name].runner.peak(what, size)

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
    def _first_free_bytes(self) -> int | None:
        """The device's free memory once the first case had been made."""
        return self._backend.free_bytes(self._device)

    @property
    def _device_bytes(self) -> int | None:
        free = self._first_free_bytes
        return free and free // 2  # the rest is for the copies that validation makes

    def _load(self) -> float:
        return sum(each.load for each in self._open.values())

    def _close(self, name: str) -> None:
        closed = self._open.pop(name)
        self._closed.append(name)
        self._shelf.forget(closed.made)
        closed.closing.close()

    def close(self) -> None:
        self._shelf.clear()
        while self._open:
            self._close(next(reversed(self._open)))
