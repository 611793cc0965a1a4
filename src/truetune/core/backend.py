"""What the loop needs from a kind of kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from truetune.core.arguments import Case
from truetune.core.config import Config
from truetune.core.trial import Failure
from truetune.core.workload import Workload


@dataclass(frozen=True)
class Device:
    """A processor that variants run on. Devices with the same `model` share a search and stored trials."""

    name: str
    arch: str = ""  # a CUDA device's compute capability, such as "9.0"
    driver: str = ""
    index: int = 0
    uuid: str = ""
    alias: str = ""  # its name in a cluster, where each worker sees only its own GPU, at index 0

    @property
    def model(self) -> tuple[str, str, str]:
        return self.name, self.arch, self.driver

    @property
    def label(self) -> str:
        return self.alias or str(self.index)


@dataclass(frozen=True)
class Artifact:
    """Built code, as bytes so that it can travel. Artifacts with the same `digest` behave alike."""

    digest: str
    code: bytes = b""
    usage: Mapping[str, int] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)  # for the backend alone; plain data


@dataclass(frozen=True)
class Runnable:
    """A config, built and ready to launch on one workload."""

    config: Config
    artifact: Artifact
    launch: Any = None
    twin: Artifact | None = None  # the same kernel with a deadline inside, for the first launch only


@dataclass(frozen=True)
class Passed:
    """A check that found nothing. `seconds` is a rough time for one launch, and `first_s` that of the first."""

    seconds: float
    first_s: float = 0.0
    error: float = 0.0  # the worst error seen, as a share of the tolerance
    also_ran: Sequence[str] = ()  # workloads that the same run measured, so that skipping them saves nothing


@dataclass(frozen=True)
class Traits:
    """How the loop must treat a backend."""

    exclusive: bool = False  # builds disturb the timing, so the two take turns
    in_process: bool = False  # builds run on threads and launches in the caller's thread
    instant: bool = False  # with `in_process`: builds cost nothing, so they need no threads
    cached: bool = True  # artifacts go in the build cache
    verifies: bool = True  # `check` compares outputs
    partial_writes: bool = False  # outputs need not be written whole, so no one config is trusted as the reference
    has_base: bool = False  # the default is the empty config, which lies outside the space
    spare: bool = False  # a worker is slow to start, so keep a second one warm
    depths: tuple[int, int, int, int] = (3, 8, 24, 32)  # samples in a heat, its second round, the final, the proof
    heat_size: int = 16
    steady: bool = False  # times do not drift, or a sample is dear: a heat's first round goes without the leader
    resolution: float = 0.005  # equal code can differ by this share, through where it lands in memory
    allowance_s: float | None = 0.008  # a first launch may cost this much extra; None never cuts a variant off early
    patience: float = 0  # a first launch may always take this many times the default's
    build_limit_s: float = 30.0  # the least time a build is given, unless the user sets a timeout
    gpus: int = 0  # how many a measuring worker needs: 0 or 1


class Runner(Protocol):
    """Lives where the device is, and owns one workload's buffers and the loaded code.

    Either method may raise `CandidateError`. A launch that may never end runs under `alarm`.
    """

    tick: float  # the timer's step, in seconds
    warnings: list[str]  # about the device or the data; the loop empties it

    def check(self, variant: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        """Launch a variant and judge it. With `adopt`, its outputs stand in for those that no reference gives."""

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        """Return the seconds of one launch of each entry, taken in this order. `limit_s` holds for each."""


class Backend(Protocol):
    """Holds no device handle, and is pickled to every worker unless it is `in_process`."""

    traits: Traits

    @property
    def warnings(self) -> Sequence[str]:
        """About the job, such as a parameter that the source never uses."""

    def fingerprint(self) -> str:
        """Return a hash of all that makes every stored trial stale, such as the source and the compiler.

        A backend whose hash varies with the workloads, or omits the source, also has `source_fingerprint()`.
        """

    def devices(self) -> list[Device]:
        """Return the devices of the calling machine that can run this kernel."""

    def launch(self, config: Config, workload: Workload) -> Any:
        """Return how a config is launched, as plain data with a stable `repr`."""

    def screen(self, config: Config, workload: Workload, device: Device, built: Artifact | None) -> Failure | None:
        """Refuse a config that is over a hard limit. Called before the build, and again with its artifact."""

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        """Return a key that is equal where, under one fingerprint, a build can be shared."""

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure: ...

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]: ...


@runtime_checkable
class Warms(Protocol):
    """A backend with work that a measuring worker can do before it has any variant."""

    def warm(self, device: Device) -> None: ...


@runtime_checkable
class Twins(Protocol):
    """A backend that can stop a kernel from inside."""

    def twin(self, variant: Runnable, device: Device) -> Artifact | None:
        """Build the variant's deadline twin, or return None if it cannot exit safely."""
