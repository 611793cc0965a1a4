"""What the engine needs from a kind of kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import StrEnum
from types import MappingProxyType
from typing import Any, ClassVar

from truetune.core.accuracy import Accuracy
from truetune.core.arguments import Case
from truetune.core.config import Config
from truetune.core.energy import Meter
from truetune.core.errors import InputError
from truetune.core.explanation import Profile
from truetune.core.memory import Change
from truetune.core.notices import Notice
from truetune.core.timer import Clock
from truetune.core.traits import Traits
from truetune.core.trial import CandidateError, Failure
from truetune.core.workload import Workload


@dataclass(frozen=True)
class Device:
    """A processor that candidates run on. Devices with the same `model` share a search and stored trials."""

    name: str
    arch: str = ""  # a CUDA device's compute capability, such as "9.0"
    driver: str = ""
    index: int = 0
    uuid: str = ""
    alias: str = ""  # its name in a cluster, where each worker sees only its own GPU, at index 0
    exclusive: bool = False  # only one process at a time may use it
    limits: tuple[tuple[str, int], ...] = ()  # from the driver, for an architecture that `resources` does not know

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
    rounding: float = 0.0  # the relative error that its way of summing may cause, where the compiler shows that
    narrowing: float = 0.0  # likewise for its casts to narrower types, which count only in the baseline
    drift: float = 0.0  # the bias that its sums in half precision may have


NO_CODE = Artifact("")  # of an op that compiles its own code when it runs


@dataclass(frozen=True)
class Runnable:
    """A candidate as it is launched on one workload."""

    config: Config
    artifact: Artifact
    launch: Any = None
    twin: Artifact | None = None  # a build of the kernel that stops itself at a deadline, for the first launch only
    setup_s: float = 0.0  # what its first launch may spend on one-time set-up, on top of the limit
    rtol: float = 0.0  # the least relative tolerance of its float outputs, unless the user gave one
    baseline: Config | None = None  # the config whose types and precision it must keep; None if it is the baseline
    drift: float = 0.0  # the least bias that its float outputs are allowed
    base: Runnable | None = None  # the baseline, which a check may launch to measure the baseline's own error


@dataclass(frozen=True)
class Passed:
    """A check that found nothing. `seconds` is a rough time for one launch, and `first_s` that of the first."""

    seconds: float
    first_s: float = 0.0
    error: float = 0.0  # the worst error seen, as a share of the tolerance
    needs_jiggling: bool = False  # scales excused large errors, so only `Extra.JIGGLED` can tell those from a fault
    also_ran: Sequence[str] = ()  # workloads that the same run measured, so that skipping them saves nothing
    has_unreferenced_return: bool = False  # the function returns a value that is compared, and no reference gives it
    # On a derived case: whether the right outputs differed from the given case's, and which inputs did and did not.
    tells_apart: bool = False
    changes: Mapping[str, Change] = field(default_factory=dict)
    unchanged: frozenset[str] = frozenset()
    # Both are from `Extra.ACCURACY`, by output. A sample is the output's tolerance and a few of its right values.
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict)
    samples: Mapping[str, tuple[float, Sequence[float]]] = field(default_factory=dict)
    figures: Mapping[str, float] = field(default_factory=dict)  # what a problem's own check measured


class Extra(StrEnum):
    """A check that only candidates about to be picked or shipped pay for. The value names it in results."""

    OTHER_FIRST = "a first launch on other inputs"  # an answer that is remembered from it fails the next check
    TIMED = "the outputs of timed launches"
    MOVED = "new addresses"
    EDGES = "unmapped memory on both sides"
    RESCALED = "rescaled inputs"
    SHUFFLED = "shuffled inputs"
    SIGNS = "inputs of both signs"
    LARGER = "larger inputs"
    CONSTANTS = "other values for inputs of all ones or zeros"
    IN_A_ROW = "several calls in a row"  # only a function, which makes its own outputs, can fail it
    SCRAMBLED = "scrambled inputs"  # only where no other derived case has changed the outputs
    JIGGLED = "slightly moved inputs"  # on these, terms that cancel in the given case no longer hide a fault
    ACCURACY = "its errors measured"
    UNSEEN = "its time on new inputs"


OUT_OF_RANGE = Extra.SIGNS, Extra.LARGER, Extra.CONSTANTS  # the checks on values that the given inputs do not span


@dataclass(frozen=True)
class Disagreement:
    """A candidate's output differs from the baseline's on a derived case.

    A runner that can run the reference fills `verdicts`, for the candidate and then the baseline. Any other runner
    fills `changes`, so that the case can be made again with the reference's outputs.
    """

    failure: Failure
    changes: Mapping[str, Change]
    verdicts: Sequence[Passed | Failure] = ()


class Overwritten(CandidateError):
    """A launch changed a large array of which no copy was kept, so the case must be made again in a new process.

    `chunks` names, by array, the chunks to keep a copy of next time. If it is empty, the launch was simply wrong.
    """

    def __init__(self, failure: Failure, chunks: Mapping[str, Any]) -> None:
        super().__init__(failure, fatal=True)
        self.args, self.chunks = (failure, chunks), chunks


class Runner(ABC):
    """Checks and times candidates on one case, beside the device. Any method may raise `CandidateError`.

    Kernels all use `measure.runner.DeviceRunner`. Whole programs and recordings have runners of their own.
    """

    @property
    def clock(self) -> Clock:
        return Clock()

    @abstractmethod
    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        """Launch a candidate and judge it. With `adopt`, its outputs stand in for those that no reference gives."""

    @abstractmethod
    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        """Return the seconds of one launch of each entry, taken in this order. `limit_s` holds for each."""

    def check_extra(
        self, extra: Extra, runnable: Runnable, baseline: Runnable, limit_s: float
    ) -> Passed | Failure | Disagreement | None:
        """Run a further check. Return None if it cannot be made on this case."""
        return None

    def energy(self, runnable: Runnable, meter: Meter, span_s: float, limit_s: float) -> float:
        """Return the joules of one launch, from a window of about `span_s`. Asked only if the backend has a meter."""
        raise NotImplementedError

    def profile(self, runnable: Runnable, limit_s: float, counts_bytes: bool) -> Profile | None:
        """Return what a candidate launches and, if asked, moves. None if this kind of op cannot be looked into."""
        return None

    def peak(self, what: str, size: int) -> float | None:
        """Measure the device's rate for a type of arithmetic or, for `MEMORY`, its bandwidth within `size` bytes."""
        return None

    def outputs(self) -> dict[str, Any]:
        """Return the bytes of the outputs that were last adopted, by name."""
        raise InputError("this kind of kernel cannot give other kernels their right outputs.")

    def blind_spots(self) -> list[Notice] | None:
        """Say which outputs would pass the check even if corrupted. None means that nothing is compared."""
        return []

    def relocate(self) -> None:  # noqa: B027
        """Move the code and the data to new places in memory, where that can be done."""

    def take_notices(self) -> list[Notice]:
        """Return what has been noticed of the device or the data since the last call."""
        return []


class Backend(ABC):
    """Builds configs and says how to run them. It is pickled to every worker, so it holds no device handle."""

    kind: ClassVar[str]  # part of the key of every stored job
    traits: Traits
    notices: Sequence[Notice] = ()  # about the job, such as a parameter that the source never uses
    short_names: Mapping[str, str] = MappingProxyType({})  # of parameters declared by `%RANGE%` lines

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a hash of all that makes every stored trial stale, such as the source and the compiler."""

    @abstractmethod
    def devices(self) -> list[Device]:
        """Return the devices of the calling machine that can run this kernel."""

    @abstractmethod
    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure: ...

    @abstractmethod
    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]: ...

    def source_fingerprint(self) -> str | None:
        """Return a hash of the source alone, or None if `fingerprint` covers nothing else."""
        return None

    def toolchain(self) -> str:
        """Return a hash of the compiler alone, so that a change to it can be told from one to the source."""
        return ""

    def default(self, of_space: Config | None) -> Config | None:
        """Return the config to beat, which may lie outside the space."""
        return of_space

    def launch(self, config: Config, workload: Workload) -> Any:
        """Return how a config is launched, as data that `keys.digest` takes."""
        return None

    def set_up_by(self) -> Sequence[str]:
        """Return the parameters that change a launch's arguments but not its binary.

        Configs that differ in such a parameter never share samples.
        """
        return ()

    def screen(self, config: Config, workload: Workload, device: Device, built: Artifact | None) -> Failure | None:
        """Refuse a config that is over a hard limit. Called before the build, and again with its artifact."""
        return None

    def usage(self, built: Artifact, launch: Any, device: Device) -> Mapping[str, int]:
        """Return the compiler's figures, with any that follow from them and the launch."""
        return built.usage

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        """Return a key that is equal where, under one fingerprint, a build can be shared."""
        return config.key

    def build_limit_s(self, trial_timeout: float | None) -> float:
        """Return the least time that a build is given."""
        return 30.0 if trial_timeout is None else max(trial_timeout, 5.0)

    def warm(self, device: Device) -> None:  # noqa: B027
        """Do what a measuring worker can before it has any candidate."""

    def meter(self, device: Device) -> Meter | None:
        """Return the device's energy counter, if it has one that this backend's runners can use."""
        return None

    def free_bytes(self, device: Device) -> int | None:
        """Return the memory that is free for cases, if that is the device's own rather than the host's."""
        return None


class StopsItself(Backend):
    """A backend whose kernels can be given a deadline inside, which is cheaper than killing the worker."""

    @abstractmethod
    def twin(self, runnable: Runnable, device: Device) -> Artifact | None:
        """Build the candidate with a deadline inside, or return None if the kernel cannot exit early safely."""
