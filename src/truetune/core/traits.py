"""What the engine must know of a backend, one concern to a class. The defaults suit a compiled kernel."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Building:
    # A build that only warms a library's own cache may fail without failing the config.
    gives: Literal["code", "a warm cache", "nothing"] = "code"
    most: int | None = None  # builds at a time, where each takes memory on the device
    opens_gpu: bool = False  # such a builder is slow to exit, so it should exit while the search goes on
    cached: bool = True  # artifacts go in the build cache
    disturbs_timing: bool = False  # so building and measuring take turns
    beside_checks: bool = False  # even so, checks go on during builds, since their times are only rough
    whole_config: bool = False  # one builder takes all of a config's workloads, as a library may share code among them
    screens_for_free: bool = False  # a screened config does not count towards the budget
    instant: bool = False  # a build in the caller's process that costs nothing, and so needs no thread


@dataclass(frozen=True)
class Hosting:
    """Where builds and launches run."""

    in_process: bool = False  # builds run on threads, and launches in the caller's thread
    spare: bool = False  # a worker is slow to open the device, so keep a second one ready
    gpus: Literal[0, 1] = 0  # how many a measuring worker needs
    # Installed modules for the server to import before it forks a worker. None may open a device as it is imported.
    imports: tuple[str, ...] = ()


@dataclass(frozen=True)
class Checking:
    verifies: bool = True  # a check compares outputs
    validates: bool = False  # its runner makes the further checks of `Extra`, and runs candidates in its own process
    partial_writes: bool = False  # outputs need not be written whole, so no one config is trusted as the reference
    launch_options: tuple[str, ...] = ()  # parameters that the kernel's own code does not see
    returns: bool = False  # a compiled function may return a value, which is one more output


class Counts(NamedTuple):
    """The most samples that a candidate gets in a round of each kind."""

    first: int = 3
    second: int = 8
    final: int = 24
    confirm: int = 32


@dataclass(frozen=True)
class Sampling:
    counts: Counts = field(default_factory=Counts)
    batch: int = 16  # candidates in one race of the search
    beside_leader: bool = True  # times drift, so each round of the search times the best so far again
    costly: bool = False  # a sample is slow to take, so there are fewer finalists and repeats
    resolution: float = 0.005  # a gain below this share is no gain
    placements: int = 1  # how many places in memory the confirmation tries for code and data


@dataclass(frozen=True)
class Cutoff:
    """When a candidate's first launch is stopped as too slow to win."""

    allowance_s: float | None = 0.008  # added to the limit; None never stops one early
    over_default: float = 0  # it may always take this many times the default's
    setup_s: float = 0.0  # allowed for one-time set-up, when a failed first launch is tried again


@dataclass(frozen=True)
class Traits:
    building: Building = Building()
    hosting: Hosting = Hosting()
    checking: Checking = Checking()
    sampling: Sampling = field(default_factory=Sampling)
    cutoff: Cutoff = Cutoff()
