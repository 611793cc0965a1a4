"""What measuring needs from a device's timer."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple, Protocol, TypeVar

from truetune.core.memory import Region
from truetune.core.notices import Notice
from truetune.core.op import Step

S = TypeVar("S", bound=Step)

HOST_CLOCK, EVENTS, AVERAGED_EVENTS, CUPTI = "clock", "events", "averaged events", "cupti"  # what `Result.timer` says


class Launch(NamedTuple):
    """A kernel that ran, by its symbol. A copy or a fill is named `memcpy` or `memset`, and has an empty grid."""

    name: str
    start_ns: int
    end_ns: int
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    registers: int = 0
    shared_bytes: int = 0
    local_bytes: int | None = None  # for each thread: its spills and local arrays. None if that is not known
    stream: int = 0
    correlation: int = 0  # rises with the order in which the host made the launches


class Clock:
    """The clock that a timer reads. A GPU's can do more, and its `name` and `tick` follow the method in use."""

    multiprocessors = 0

    def __init__(self, name: str = HOST_CLOCK, tick: float = 0.0) -> None:
        self.name, self.tick = name, tick  # the tick is its step, in seconds

    def finely(self, launches: Sequence[S], time: Callable[[Sequence[S]], list[float]]) -> list[float]:
        """Return the seconds of each launch at the finest resolution available. That may call `time` more than once."""
        return time(launches)

    def launches_during(self, time: Callable[[], object]) -> list[list[Launch]] | None:
        """Return what the device ran for each sample that `time` takes, or None if that cannot be seen."""
        return None

    def seconds_of(self, work: Callable[[], object], wait: Callable[[], object]) -> float:
        """Return how long the device takes over work of our own, which may run twice. `wait` waits for it."""
        start = perf_counter()
        work()
        wait()
        return perf_counter() - start

    def arithmetic_rate(self, arithmetic: str) -> float | None:
        """Measure how many operations on this type the device can do in a second, if that can be measured."""
        return None


class Timer(Protocol):
    notices: list[Notice]  # of what may have spoilt its readings

    @property
    def clock(self) -> Clock: ...

    def once(self, launch: Step, limit_s: float) -> float:
        """Run a launch to its end, and return a rough time."""

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        """Return the seconds of each launch. Each must have run once already.

        `core.op.make_ready` runs before each. A timer of cold launches sees that no cache holds any of `data`.
        """
