"""Timing a program's kernels as it runs. The handler of each launch gives it a `Tag`, by which times are added up."""

import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from truetune.core.timer import Launch

if TYPE_CHECKING:
    from truetune.devices.cuda.activity import Recorder

_RECENT = 512  # single times that are kept for each key
_LAST_WAIT_S = 2.0  # for the device, at exit. A kernel that hangs must not keep the program from ending


class Tag(NamedTuple):
    """A launch's time is added to those under `key`. The other fields find the launch among the device's records."""

    key: Hashable
    name: str
    grid: tuple[int, ...]
    threads: int = 0
    shared_bytes: int = 0

    @staticmethod
    def of(key: Hashable, compiled: Any, grid: tuple[int, ...]) -> "Tag":
        """`compiled` is None under the interpreter."""
        if compiled is None:
            return Tag(key, "", grid)
        facts = compiled.metadata
        return Tag(key, compiled.name, (grid[0] * facts.num_ctas, *grid[1:]), 32 * facts.num_warps, facts.shared)


@dataclass
class Durations:
    count: int = 0
    seconds: float = 0.0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT))  # only those whose key is certain

    def add(self, seconds: float, is_sure: bool = True) -> None:
        self.count += 1
        self.seconds += seconds
        if is_sure:
            self.recent.append(seconds)


def _is_on_gpu() -> bool:
    return bool(torch.cuda.is_initialized())


def _is_capturing() -> bool:
    return _is_on_gpu() and bool(torch.cuda.is_current_stream_capturing())


class LaunchClock:
    """Times only the launches that it is given: by events on a GPU, and by the wall clock on Triton's interpreter."""

    def __init__(self) -> None:
        self.times: dict[Hashable, Durations] = defaultdict(Durations)  # by the key of a tag
        self._events: deque[tuple[Hashable, Any, Any]] = deque()
        self._lock = threading.RLock()

    def timed(self, tag: Tag, launch: Callable[[], Any]) -> Any:
        if not (tag.name and _is_on_gpu()):
            started = time.perf_counter()
            returned = launch()
            self.times[tag.key].add(time.perf_counter() - started)
            return returned
        if _is_capturing():
            return launch()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        returned = launch()
        end.record()
        self._events.append((tag.key, start, end))
        self._read_events()  # here, since a query from the journal's thread would break a graph's capture
        return returned

    def _read_events(self) -> None:
        with self._lock:
            while self._events and self._events[0][2].query():
                key, start, end = self._events.popleft()
                self.times[key].add(start.elapsed_time(end) / 1e3)

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """Leave out what the device does during a block."""
        yield

    def collect(self) -> None:
        """Add the times of the launches that have finished. Any thread may call this, at any time."""

    def close(self) -> None:
        deadline = time.monotonic() + _LAST_WAIT_S
        with suppress(RuntimeError):  # a kernel has faulted
            while _is_on_gpu() and not torch.cuda.current_stream().query() and time.monotonic() < deadline:
                time.sleep(0.005)
            self._read_events()

    def summary(self) -> dict[str, Any]:
        """`others` has the count and seconds of each kernel that had no tag, or is None if those cannot be seen."""
        return {"others": None}


class _RecordedClock(LaunchClock):
    """Reads the device's own record of every kernel, so it also sees other libraries' kernels and graphs' replays.

    A record shows only a kernel's name and launch sizes. Records of one name and grid are matched to tags in order.
    """

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder
        self._others: dict[str, Durations] = defaultdict(Durations)  # of the kernels that had no tag, by name
        self._awaited: dict[Hashable, deque[Tag]] = defaultdict(deque)  # the tags without a record, by name and grid
        self._in_graphs: dict[Hashable, dict[Tag, None]] = {}  # the tags that a replay may stand for, by the same
        self._taken: list[Launch] = []  # the records that the next `collect` adds
        self._ignoring = 0  # how many blocks of `ignoring` are open
        self._turn = 0  # shares out the replays that fit several keys
        recorder.start()

    def timed(self, tag: Tag, launch: Callable[[], Any]) -> Any:
        returned, place = launch(), (tag.name, tag.grid)
        if _is_capturing() or place in self._in_graphs:
            self._in_graphs.setdefault(place, {})[tag] = None
        if not (_is_capturing() or 0 in tag.grid):
            self._awaited[place].append(tag)
        return returned

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        if _is_capturing() or not _is_on_gpu():
            yield
            return
        torch.cuda.current_stream().synchronize()
        with self._lock:
            self._settle()
            self._ignoring += 1
        try:
            yield
        finally:
            with suppress(RuntimeError):  # the block has raised the same
                torch.cuda.current_stream().synchronize()
            with self._lock:
                self._recorder.take()
                self._ignoring -= 1

    def collect(self) -> None:
        """Each record is held back until the next call, since it can arrive before `timed` has noted its tag."""
        with self._lock:
            ready = self._taken
            self._taken = [] if self._ignoring else self._recorder.take()
            for record in sorted(ready, key=lambda each: each.correlation):
                self._add(record)

    def _settle(self) -> None:
        """Add all records, including those that `collect` holds back."""
        self.collect()
        self.collect()

    def _add(self, record: Launch) -> None:
        place, seconds = (record.name, record.grid), (record.end_ns - record.start_ns) / 1e9
        tag = self._awaited[place].popleft() if self._awaited.get(place) else None
        if place in self._in_graphs:  # replays come in between, so the order says nothing
            tags = list(self._in_graphs[place]) + ([tag] if tag else [])
            tags = [each for each in tags if each.threads == record.block[0]] or tags
            tags = [each for each in tags if each.shared_bytes == record.shared_bytes] or tags
            keys = list(dict.fromkeys(each.key for each in tags))
            self._turn += 1
            self.times[keys[self._turn % len(keys)]].add(seconds, is_sure=len(keys) == 1)
        elif tag:
            self.times[tag.key].add(seconds)
        else:
            self._others[record.name].add(seconds, is_sure=False)

    def close(self) -> None:
        super().close()
        with self._lock:
            self._settle()
            self._recorder.stop()

    def summary(self) -> dict[str, Any]:
        with self._lock:
            return {"others": {name: [each.count, each.seconds] for name, each in self._others.items()}}


def new_clock() -> LaunchClock:
    found = None
    if torch.version.cuda:
        with suppress(ImportError):  # the `cuda` extra is not installed
            from truetune.devices.cuda.activity import recorder

            found = recorder()
    return _RecordedClock(found) if found and not _is_interpreting() else LaunchClock()


def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
